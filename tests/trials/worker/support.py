"""Runs jobs through a `Launcher`, with a script that notes what its process sees."""

import contextlib
import json

from trials.records import Ended
from trials.spec import Assignment, Settings, TrialSpec
from trials.storage import Storage
from trials.worker.input_staging import INPUTS, MARKER

SCRIPT = """
import json, os, sys
from tests.trials.training.support import parts

def build(settings):
    names = ("CUDA_VISIBLE_DEVICES", "PYTORCH_NVML_BASED_CUDA_CHECK")
    seen = {name: os.environ.get(name) for name in names} | {"is_forked": "pytest" in sys.modules}
    with open("seen.json", "w") as file:
        json.dump(seen, file)
    return parts()
"""


def run_job(launcher, folder, environment, gpus=1):
    """Returns what the script saw, the job's records and its log."""
    (folder / INPUTS).mkdir(parents=True)
    (folder / INPUTS / MARKER).touch()
    (folder / "script.py").write_text(SCRIPT)
    settings = Settings({"model": {}, "data": {}, "training": {"max_steps": 1}})
    places = {"directory": str(folder / "trial"), "code_folder": str(folder), "storage": Storage(folder)}
    spec = TrialSpec("script:build", settings, None, "loss", "minimize", gpus=gpus, **places)
    records = []
    with contextlib.closing(launcher.launch(Assignment("train", spec, environment=environment))) as process:
        while not (records and isinstance(records[-1], Ended)):
            records += process.next_records(1)
    assert records[-1] == Ended("completed"), spec.log_file.read_text()
    return json.loads((folder / "seen.json").read_text()), records, spec.log_file.read_text()
