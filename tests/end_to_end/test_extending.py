"""Extends the product as the architecture page does, in a copy of the source, and with a user's sampler."""

import json
import re
import shutil
import sys
from pathlib import Path

from tests.end_to_end.support import REPOSITORY

EXAMPLE = re.compile(
    r"```python\n# (?P<path>\S+)\n(?P<code>.*?)```\s+"
    r"Add \w+ line to `(?P<registry>\w+)` in `(?P<place>\S+)`:\s+```python\n(?P<line>.*?)```",
    re.DOTALL,
)


def extended_copy(folder):
    for package in ("orchestrator", "trials"):
        shutil.copytree(REPOSITORY / package, folder / package)
    examples = list(EXAMPLE.finditer((REPOSITORY / "docs" / "architecture.md").read_text()))
    assert [each["registry"] for each in examples] == ["_TASKS", "SAMPLERS", "SCHEDULERS"]
    for each in examples:
        (folder / each["path"]).write_text(each["code"])
        place, opening = folder / each["place"], f"{each['registry']} = {{\n"
        place.write_text(place.read_text().replace(opening, opening + each["line"]))
    return folder


def test_the_pages_task_sampler_and_scheduler_work_in_every_command(project):
    project.environment["PYTHONPATH"] = str(extended_copy(project.root / "source"))
    pairs = [(f"item {number}", ("yes", "no")[number % 2]) for number in range(300)]
    rows = [{"premise": premise, "hypothesis": answer, "label": answer} for premise, answer in pairs]
    (project.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    project.write(
        task="entailment",
        model={"name": "google/bert_uncased_L-2_H-128_A-2", "lora": {}},
        data={"files": "rows.jsonl"},
        training={"num_train_epochs": 8, "batch_size": 16},
        parameters={"training.learning_rate": {"min": 1e-3, "max": 2e-3}, "training.seed": [1, 2, 3]},
        search={"method": "hill-climbing", "max_trials": 2},
        scheduler="plateau",
        resources={"max_concurrent": 1},
    )

    # `retrain` runs the sweep that `status` then shows.
    decided = project.start("retrain", "--json").ends_with(0).summary
    assert (decided["decision"], decided["version"]) == ("promoted", 1)
    sweep = project.start("status", "--json").ends_with(0).summary
    assert (sweep["metric"]["name"], sweep["best"]["test_metrics"]["matthews"]) == ("matthews", 1)
    first, second = sweep["trials"]
    assert len(first["params"].items() & second["params"].items()) == 1
    assert all("the scheduler stopped it" in trial["reason"] for trial in sweep["trials"])
    # Each stop has waited for the trial's adapter, and both kept adapters are merged.
    assert len(list(Path(sweep["directory"]).glob("trials/*/model/model.safetensors"))) == 2

    output = project.folder / "predicted.jsonl"
    files = (sweep["best"]["model_dir"], project.folder / "rows.jsonl")
    command = [sys.executable, "-m", "orchestrator", "predict", *files, "--output", output]
    project.start_program(list(map(str, command)), cold=True).ends_with(0)
    predicted = [json.loads(line)["relation"] for line in output.read_text().splitlines()]
    assert predicted == [answer for _, answer in pairs]


FAILING_SAMPLER = """
import optuna

class Sampler(optuna.samplers.RandomSampler):
    def sample_independent(self, study, trial, name, distribution):
        if trial.number == 1:
            raise ValueError("out of ideas")
        return super().sample_independent(study, trial, name, distribution)
"""


def test_a_sampler_that_fails_leaves_a_summary_and_its_traceback(project):
    (project.folder / "failing.py").write_text(FAILING_SAMPLER)
    search = {"method": "failing:Sampler", "max_trials": 2}
    project.write_scripted({"twin": [1, 2]}, search=search, resources={"max_concurrent": 1})
    run = project.start("sweep", "--json").ends_with(1)
    assert (run.summary["status"], run.summary["best"]["trial_id"]) == ("interrupted", "001")
    assert "search.method: failing:Sampler raised ValueError: out of ideas" in run.summary["reason"]
    assert "--resume" in run.err and "Traceback" not in run.err
    assert 'failing.py", line 7' in Path(run.summary["directory"], "driver.log").read_text()
