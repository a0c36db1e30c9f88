import json
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import orchestrator
from orchestrator import ConfigError, SweepError, load_sweep, run_sweep
from orchestrator.api import process
from orchestrator.report.notebook import live_html
from tests.orchestrator.support import Play, collapse, configured, training
from tests.support import STORED

HOSTILE = "<script>alert(1)</script>\x1b"


@pytest.fixture
def play(tmp_path):
    loaded = configured(tmp_path, {"rank": [1, 2], "model.text": [HOSTILE]})
    return Play(loaded).run(lambda trial: training([0.2, 0.6]) if trial.params["rank"] == 2 else collapse())


def test_importing_the_package_imports_nothing_else():
    program = "import sys; old = set(sys.modules); import orchestrator; print(*set(sys.modules) - old)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["orchestrator"]
    assert Path(orchestrator.__file__).with_name("py.typed").exists()


def test_a_sweep_has_its_winner_trials_and_curves(play):
    sweep = load_sweep(play.loaded.path)
    assert (sweep.best.score, sweep.best.params["rank"]) == (0.6, 2)
    assert (sweep.best.model_dir, sweep.best.test_metrics) == (play.folder.model("002"), {"quality": 0.5})
    assert [trial.scores for trial in sweep.trials] == [[], [(100, 0.2), (200, 0.6)]]
    assert sweep.curves().to_numpy().tolist() == [["002", "score", 100, 0.2], ["002", "score", 200, 0.6]]
    assert pickle.loads(pickle.dumps(sweep)) == sweep


def test_the_data_frame_has_the_summarys_fields_and_the_swept_keys(play):
    sweep = load_sweep(play.loaded.path)
    frame = sweep.to_pandas()
    assert set(frame) == sweep.summary["trials"][0].keys() - {"params"} | {"params.rank", "model.text"}
    assert frame["params.rank"].tolist() == [1, 2] and frame["rank"].fillna(0).tolist() == [0, 1]
    assert frame.loc[frame["score"].idxmax(), "trial_id"] == "002"


def test_users_text_stays_text(play):
    sweep = load_sweep(play.loaded.path)
    for html in (sweep._repr_html_(), live_html(play.state)):
        assert "&lt;script&gt;alert(1)&lt;/script&gt;\\x1b" in html and "<script" not in html
    assert "\x1b" not in str(sweep)


def test_a_sweep_is_found_by_its_id_or_its_folder(play):
    path, later = play.loaded.path, Play(play.loaded)
    assert load_sweep(path).directory == later.folder.path
    assert load_sweep(path).to_pandas().empty and load_sweep(path).curves().empty
    for found in (load_sweep(path, play.folder.id), load_sweep(path, play.folder.path.name)):
        assert found == load_sweep(play.folder.path) and found.id == play.folder.id
    with pytest.raises(ConfigError, match=f"there is no sweep '1999' in .* The latest: {later.folder.id}"):
        load_sweep(path, "1999")
    with pytest.raises(ConfigError, match=r"there is no sweep in .*other yet"):
        load_sweep(path, overrides={"name": "other"})


@pytest.mark.parametrize("ledger", sorted(STORED.rglob("ledger.jsonl")), ids=lambda path: path.parent.name)
def test_a_released_sweep_opens(ledger, tmp_path):
    shutil.copytree(ledger.parents[1], tmp_path / "x")
    sweep, stored = load_sweep({"name": "x", "output_dir": tmp_path}), ledger.with_name("summary.json")
    assert sweep.best.score == json.loads(stored.read_text())["best"]["score"]
    assert sweep.best.score in sweep.curves()["value"].tolist() and len(sweep.to_pandas()) == len(
        sweep.trials
    )


@pytest.fixture
def ending(play, monkeypatch):
    """Has a small program take the place of the sweep's process, and end as the test says."""

    def end(then="", **answer):
        line = json.dumps({"folder": str(play.folder.path)} | answer) + "\n"
        program = f"import os, signal, sys, time; os.write(int(sys.argv[2]), {line.encode()}); {then}"
        monkeypatch.setattr(process, "_PROGRAM", program)
        monkeypatch.setattr(process, "POLL_SECONDS", 0.01)
        return run_sweep(play.loaded.path)

    return end


def test_each_exit_status_has_its_result(ending):
    assert ending(status=0) == ending(status=3)
    with pytest.raises(ConfigError, match="why"):
        ending(status=2, message="why")
    for status in (1, 75, 143):
        with pytest.raises(SweepError, match="why") as raised:
            ending(status=status, message="why")
        assert pickle.loads(pickle.dumps(raised.value)).sweep.best.score == 0.6
    with pytest.raises(SweepError, match="the sweep's process was killed by signal 9"):
        ending("os.kill(os.getpid(), 9)")


def test_an_exception_from_the_callers_handler_waits_for_an_orderly_end(ending, capsys):
    def time_out(number, frame):
        raise TimeoutError

    save = "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.1), sys.exit('saved')))"
    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            ending(f"{save}; time.sleep(0.2); os.kill(os.getppid(), signal.SIGUSR1); time.sleep(60)")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert "saved\n" in capsys.readouterr().err


def test_a_sweeps_own_code_cannot_start_a_sweep(ending, capsys):
    with pytest.raises(SweepError):
        ending("import orchestrator; orchestrator.run_sweep({})")
    assert 'Put that under if __name__ == "__main__"' in capsys.readouterr().err
