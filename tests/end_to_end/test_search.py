"""Runs a dry run, and then population-based training that starts from what the dry run has measured."""

import pytest

from tests.end_to_end.support import Records

RATES = [0.001, 0.3]


@pytest.fixture(scope="module")
def plan(shared_project):
    shared_project.write_scripted(
        {"behaviour": ["collapses", "splits"], "training.learning_rate": RATES},
        training={"batch_size": 16, "num_train_epochs": 3, "optim": "sgd", "lr_scheduler_type": "constant"},
        memory={"min_batch_size": 4},
        scheduler="pbt",
        resources={"max_concurrent": 1},
        recovery={},
    )
    return shared_project.start("plan", "--json").ends_with(0)


@pytest.fixture(scope="module")
def summary(shared_project, plan):
    return shared_project.start("sweep", "--json").ends_with(0).summary


def test_the_plan_says_what_fits_and_leaves_only_the_memory_cache(shared_project, plan):
    collapses, splits = plan.summary["settings"]
    assert (collapses["outcome"], collapses["settled_batch_size"]) == ("collapses", 2)
    assert (splits["outcome"], splits["batch_size"], splits["settled_batch_size"]) == ("splits", 16, 5)
    assert splits["examples_per_second"] > 0 < splits["peak_memory_mb"]
    assert (plan.summary["trials"], plan.summary["expected_seconds"]) == (
        4,
        pytest.approx(2 * splits["seconds"]),
    )
    assert "4 trials, 1 at once: about" in plan.err
    left = [path.name for path in (shared_project.folder / "sweeps").rglob("[!.]*") if path.is_file()]
    assert left == ["memory-book.json"]


def test_only_the_first_trial_of_a_setting_runs_out_of_memory(summary):
    measured, pruned, first, second = summary["trials"]
    assert (measured["outcome"], pruned["outcome"]) == ("collapsed", "collapsed")
    assert "as trial 001 measured" in pruned["reason"] and "as trial" not in measured["reason"]
    assert (first["settled_batch_size"], second["settled_batch_size"], second["oom_count"]) == (5, 5, 0)


def test_the_weak_trial_goes_on_from_the_strong_one_and_mlflow_has_it_as_a_metric(summary):
    weak, strong = summary["trials"][2:]
    records = Records(summary)
    quality, leaders = (dict(records.history(each, "eval_recall_at_10")) for each in (weak, strong))
    assert quality[153] < quality[306] == pytest.approx(leaders[153], abs=0.005)
    assert records.of(weak).data.params["training.learning_rate"] == "0.001"
    assert records.history(weak, "donor")[0] == (153, 4)
    assert [trial["examples_seen"] for trial in (weak, strong)] == [459, 459]
    assert len(records.children) == 4
