"""The example in configs/own_trainer, and its page."""

import difflib
import json
import random
import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file

from orchestrator.config.loader import load_config
from tests.trials.training.support import flat, run, scored_on_test
from trials.records import Ended, Evaluated, Progress, Started
from trials.spec import MemorySpec, TrialSpec
from trials.training import jobs

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "configs" / "own_trainer"
LIMIT = 1_900_000
PAGE = (ROOT / "docs" / "custom-trainer.md").read_text()


@pytest.fixture
def data(tmp_path, monkeypatch):
    folder, rng = tmp_path / "tatoeba_de_en", random.Random(0)
    folder.mkdir()
    for name in ("train", "validation", "test"):
        sentences = [rng.sample(range(40), rng.randint(2, 24)) for _ in range(40)]
        rows = [
            {side: " ".join(f"{side}{word}" for word in each) for side in ("de", "en")} for each in sentences
        ]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        monkeypatch.setenv(f"{name.upper()}_FILE", str(folder / f"{name}.jsonl"))
    for name, value in {"DATA_DIR": tmp_path, "WIDTH": 8, "BATCH_SIZE": 16, "EPOCHS": 2}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


def test_under_20_lines_are_added_or_removed_and_the_page_shows_them():
    versions = ((EXAMPLE / name).read_text().splitlines() for name in ("train_script.py", "train_sweep.py"))
    diff = list(difflib.unified_diff(*versions))[2:]
    changed = [line for line in diff if line[0] in "+-" and line[1:].strip()]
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
    runpy.run_path(str(EXAMPLE / "train_script.py"), run_name="__main__")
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


def test_the_unmodified_script_is_refused_or_shrinks_to_a_plain_run(data, tmp_path, monkeypatch, capsys):
    loaded = load_config(EXAMPLE / "script.yaml")
    settings = loaded.settings({"script.env.LEARNING_RATE": 0.02, "script.env.MARGIN": 0})
    folders, memory = (str(tmp_path / "trial"), str(EXAMPLE)), MemorySpec(limit_bytes=LIMIT)
    spec = TrialSpec(loaded.config.task, settings, None, "loss", "minimize", *folders, memory)
    monkeypatch.setenv("BATCH_SIZE", "40")
    records = []
    refused = jobs.train(spec, records.append)
    assert refused.outcome == "failed"
    assert "cannot be split exactly" in refused.reason
    assert not any(isinstance(each, Evaluated) for each in records)

    spec, records = replace(spec, memory=replace(memory, on_oom=loaded.config.memory.on_oom)), []
    assert jobs.train(spec, records.append) == Ended("completed")
    asked, shrunk = (each.batch_size for each in records if isinstance(each, Started))
    last, tested = [each for each in records if isinstance(each, Progress)][-1], scored_on_test(spec)
    assert 1 < last.settled_batch_size == shrunk < asked
    first, second = (each.score for each in records if isinstance(each, Evaluated))
    assert second < first  # So the saved weights are the last, as the plain run's are.

    for name, value in {"LEARNING_RATE": 0.02, "MARGIN": 0, "BATCH_SIZE": shrunk}.items():
        monkeypatch.setenv(name, str(value))
    runpy.run_path(str(EXAMPLE / "train_script.py"), run_name="__main__")
    printed = capsys.readouterr().out.splitlines()[-1]
    plain = tmp_path / "out" / f"checkpoint-{last.optimizer_steps}"
    ours, stocks = (flat(load_file(each / "model.safetensors")) for each in (spec.model_dir, plain))
    assert ours.equal(stocks)
    assert tested.keys() == {"loss", "accuracy", "recall@10"}
    assert [name for name, value in tested.items() if f"'test_{name}': {value}," not in printed] == []
