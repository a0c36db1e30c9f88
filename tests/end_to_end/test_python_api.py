"""One sweep of a closure is interrupted, and then finished by a thread of another program."""

import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import orchestrator
from tests.end_to_end.support import LEAN_RAY, wait_for
from tests.orchestrator.notifying.support import opened_inbox
from tests.orchestrator.tracking.support import add_empty_store

LIBRARY = """
def parts(on_step):
    import torch
    from transformers import TrainerCallback

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": ((super().forward(x)[:, 0] - labels) ** 2).mean()}

    class Callback(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            on_step(state.global_step)

    rows = [{"x": x, "labels": x.sum()} for x in torch.randn(80, 4)]
    return dict(model=Model(4, 1), train_dataset=rows[:64], eval_dataset=rows[64:], callbacks=[Callback()])
"""


@pytest.fixture(scope="module")
def inbox():
    with opened_inbox() as inbox:
        yield inbox


@pytest.fixture(scope="module")
def seen(shared_project, inbox, tmp_path_factory):
    project, seen = shared_project, SimpleNamespace()
    (project.root / "library").mkdir()
    (project.root / "library" / "library.py").write_text(LIBRARY)
    for folder in (project.root, project.root / "library"):
        (folder / "trials.py").write_text("raise SystemExit('the look-alike was run')")
    caller = Path(shutil.copy(Path(__file__).with_name("api_caller.py"), project.root / "library"))
    seen.place = {"name": "build", "output_dir": add_empty_store(project.folder, tmp_path_factory) / "sweeps"}
    is_held = (project.signs / "held").exists

    def start(mode, seed):
        command = [sys.executable, "-P", caller, mode, project.signs, inbox.url]
        return project.start_program(command, cold=True, PYTHONHASHSEED=seed, **LEAN_RAY)

    seen.first = first = start("interrupted", "1")
    first.wait_for(is_held, "the second trial")
    seen.running = orchestrator.load_sweep(seen.place)
    first.press_ctrl_c()
    first.ends_with(0)
    (project.signs / "go").touch()
    seen.second = start("threads", "2").ends_with(0)
    return seen


def test_a_running_sweep_can_be_read(seen):
    assert seen.running.status == "running"
    assert [trial.outcome for trial in seen.running.trials] == ["completed", None]


def test_ctrl_c_reaches_the_caller_whose_ray_and_surroundings_are_intact(seen):
    assert json.loads(seen.first.out) == {
        "is_same": True,
        "answer": "KEPT",
        "reason": "interrupted by SIGINT",
    }
    assert "trial 001: completed" in seen.first.err and "Traceback" not in seen.first.err
    assert "Resume:  run the sweep again with resume=True" in seen.first.err


def test_a_thread_of_another_process_resumes_to_the_undisturbed_result(seen):
    found = seen.second.summary
    assert found["is_same"] and found["imported"] == []
    assert found["summary"]["directory"] == str(seen.running.directory)
    assert "trial 002: it goes on from its checkpoint" in seen.second.err
    undisturbed, resumed = found["scores"]
    assert len(undisturbed) == 8 and resumed == undisturbed


def test_the_interruption_and_the_end_are_each_told_once(seen, inbox):
    interrupted, ended = inbox.messages
    assert (interrupted["type"], ended["type"]) == ("warning", "success")
    assert "Resume: run the sweep again with resume=True" in interrupted["message"]
    assert ended["title"] == "Sweep build completed: 2 completed"
    assert f"MLflow: python -m orchestrator ui {seen.running.directory}/config.yaml" in ended["message"]


def test_the_function_is_the_same_code_and_may_read_a_key_on_another_path(seen):
    assert seen.second.summary["summary"]["best"]["caveats"] == []
    ledger = (seen.running.directory / "ledger.jsonl").read_text()
    assert '"named": ["never"]' in ledger


def test_a_bad_config_raises_config_error_beside_a_running_sweep(seen):
    assert seen.second.summary["error"] == [True, "missing.yaml: no such file"]


def test_the_caller_never_runs_again_and_nothing_is_left(seen, shared_project):
    assert (shared_project.signs / "runs").read_text().split() == ["interrupted", "threads"]
    wait_for(lambda: not shared_project.processes(), "the sweep's processes to end")
    assert not list(seen.running.directory.rglob("*.pickle"))


def test_a_dicts_sweep_has_a_config_for_the_commands(seen):
    config = seen.running.directory / "config.yaml"
    assert f"python -m orchestrator report {config}" in seen.second.err
    assert orchestrator.load_sweep(config).status == "completed"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_callers_death_sends_the_sweep_sigterm(project):
    os.mkfifo(project.config)  # The sweep's process waits in reading it, before it starts anything.
    program = "import orchestrator, sys; orchestrator.run_sweep(sys.argv[1])"
    caller = project.start_program([sys.executable, "-c", program, project.config], cold=True)
    with project.config.open("w"):
        (child,) = psutil.Process(caller.process.pid).children()
        with Path(f"/proc/{child.pid}/fd/{child.cmdline()[-1]}").open() as answers:
            caller.process.kill()
            wait_for(lambda: not project.processes(), "the sweep's process to end")
            assert json.load(answers) == {"status": 143, "message": "Interrupted."}
