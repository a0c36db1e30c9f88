"""A job on a node without a token downloads from a gated Hub, with the head node's."""

import contextlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.trial_specs import TrialSpecBuilder
from orchestrator.ledger.state import Trial
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight.inputs import Inputs
from tests.orchestrator.support import configured
from trials.records import Ended
from trials.spec import Assignment
from trials.worker import fork_server
from trials.worker.process import Launcher

TOKEN = "the-heads-t0ken"
SCRIPT = """
from huggingface_hub import constants, get_token, hf_hub_download
from tests.trials.training.support import parts

def build(settings):
    constants.HF_HUB_OFFLINE = False
    model = settings["model"]
    path = hf_hub_download("org/gated", "config.json", endpoint=model["hub"], cache_dir=model["cache"])
    print("downloaded", open(path).read(), "with", get_token())
    return parts()
"""


class GatedHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
        self.send_response(200 if is_allowed else 401)
        found = {"X-Repo-Commit": "a" * 40, "ETag": '"1"'} if is_allowed else {"X-Error-Code": "GatedRepo"}
        for name, value in (found | {"Content-Length": "2"}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")


@pytest.mark.slow
def test_the_heads_token_reaches_a_job_and_no_log(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "only-the-heads")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "missing"))
    with contextlib.ExitStack() as stack:
        stack.enter_context(fork_server.opened())  # It stands for the node, and keeps that missing file.
        hub = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), GatedHub))
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        stack.callback(hub.shutdown)
        (tmp_path / "token").write_text(f"{TOKEN}\n")  # as `hf auth login` leaves it
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))

        (tmp_path / "gated.py").write_text(SCRIPT)
        model = {"hub": f"http://127.0.0.1:{hub.server_port}", "cache": str(tmp_path / "cache")}
        metric = {"name": "loss", "goal": "minimize"}
        loaded = configured(
            tmp_path, {}, task="gated:build", model=model, training={"max_steps": 1}, metric=metric
        )
        store = ArtifactStore(SweepFolder.create(loaded.config.output_dir, "x"), None, 1, print)
        store.open()
        tier = SimpleNamespace(limit_bytes=None, cpus=1, gpus=0)
        builder = TrialSpecBuilder(loaded, Inputs(loaded, store.inputs), store, None, [tier], None, {})
        spec = builder.spec(Trial("001", {}))

        def ended(spec):
            records = []
            with contextlib.closing(Launcher().launch(Assignment("train", spec))) as process:
                while not (records and isinstance(records[-1], Ended)):
                    records += process.next_records(1)
            return records[-1]

        assert "GatedRepoError" in ended(replace(spec, hub_token=None)).cause
        assert ended(spec) == Ended("completed")
    assert "downloaded {} with ***" in spec.log_file.read_text()
    assert TOKEN not in repr(spec) and "only-the-heads" not in spec.secrets.texts
