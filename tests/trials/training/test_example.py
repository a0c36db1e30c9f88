"""The example in configs/own_trainer, and its page."""

import json
import random
import re
import runpy
from pathlib import Path

import pytest
from safetensors.torch import load_file

from orchestrator.config.loader import load_config
from tests.trials.training.support import flat, run, scored_on_test
from trials.spec import MemorySpec, TrialSpec

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "configs" / "own_trainer"
DIFF = (EXAMPLE / "script_to_sweep.diff").read_text()
PAGE = (ROOT / "docs" / "custom-trainer.md").read_text()


def plain_script():
    """What `patch --reverse` makes of the sweep's version."""
    text = (EXAMPLE / "train_sweep.py").read_text().splitlines(keepends=True)
    for start, hunk in reversed(re.findall(r"^@@ \S+ \+(\d+).*\n((?:[ +-].*\n)+)", DIFF, re.MULTILINE)):
        lines = hunk.splitlines(keepends=True)
        before, after = ([line[1:] for line in lines if line[0] != other] for other in "+-")
        place = slice(int(start) - 1, int(start) - 1 + len(after))
        assert text[place] == after
        text[place] = before
    return "".join(text)


@pytest.fixture
def data(tmp_path, monkeypatch):
    folder, rng = tmp_path / "tatoeba_de_en", random.Random(0)
    folder.mkdir()
    for name in ("train", "validation", "test"):
        sentences = [rng.sample(range(40), rng.randint(2, 7)) for _ in range(40)]
        rows = [
            {side: " ".join(f"{side}{word}" for word in each) for side in ("de", "en")} for each in sentences
        ]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        monkeypatch.setenv(f"{name.upper()}_FILE", str(folder / f"{name}.jsonl"))
    for name, value in {"DATA_DIR": tmp_path, "WIDTH": 8, "BATCH_SIZE": 16, "EPOCHS": 2}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


def test_under_20_lines_are_added_or_removed_and_the_page_shows_them():
    changed = [line for line in DIFF.splitlines()[2:] if line[0] in "+-" and line[1:].strip()]
    assert len(changed) < 20
    assert [line for line in changed if line not in PAGE.splitlines()] == []


def test_the_pages_first_example_runs(tmp_path):
    for language, name in (("python", "my_module.py"), ("yaml", "sweep.yaml")):
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1])
    loaded = load_config(tmp_path / "sweep.yaml")
    settings = loaded.settings({"width": 8, "training.learning_rate": 0.1})
    folders = str(tmp_path / "trial"), str(tmp_path)
    ran = run(TrialSpec(loaded.config.task, settings, None, "loss", "minimize", *folders))
    assert (ran.notices, ran.scores[-1] < ran.scores[0]) == ("", True)


def test_the_script_and_its_trial_give_the_same_weights_and_scores(data, tmp_path, capsys):
    (tmp_path / "train_script.py").write_text(plain_script())
    runpy.run_path(str(tmp_path / "train_script.py"), run_name="__main__")
    printed = capsys.readouterr().out.splitlines()[-1]
    loaded = load_config(EXAMPLE / "sweep.yaml")
    settings = loaded.settings({"training.learning_rate": 0.03, "margin": 0.2})

    def trial(name, memory):
        folders = str(tmp_path / name), str(EXAMPLE)
        return run(TrialSpec(loaded.config.task, settings, None, "loss", "minimize", *folders, memory))

    whole = trial("whole", MemorySpec())
    assert whole.saved.equal(flat(load_file(tmp_path / "out" / "checkpoint-6" / "model.safetensors")))
    assert whole.notices == ""
    for name, value in scored_on_test(whole.spec).items():
        assert f"'test_{name}': {value}," in printed

    split = trial("split", MemorySpec(max_micro_batch=5))  # with other dropout masks
    assert (split.last.settled_batch_size, split.last.exactness) == (5, "exact")
