"""Changes a sweep's space, and keeps the results."""

import shutil

from tests.end_to_end.support import Records
from tests.orchestrator.tracking.support import add_empty_store


def test_a_reused_winner_is_checked_and_tested_without_the_earlier_sweep(project, tmp_path_factory):
    add_empty_store(project.folder, tmp_path_factory)
    project.write_scripted({"training.learning_rate": [0.3]}, recovery={})
    first = project.start("sweep", "--json").ends_with(0).summary
    project.write_scripted({"training.learning_rate": [0.001, 0.3]}, search={"reuse": True}, recovery={})
    run = project.start("sweep", "--json")
    run.wait_for(lambda: "Reused " in run.err, "the reuse")
    shutil.rmtree(first["directory"])
    second = run.ends_with(0).summary
    reused, new = second["trials"]
    assert "Reused 1 earlier trial." in run.err and new["reused_from"] is None
    assert "trial 001: starts" not in run.err and "trial 002: starts" in run.err
    same = ("trial_id", "params", "score", "test_metrics")
    assert [second["best"][key] for key in same] == [first["best"][key] for key in same]
    records, (original,) = Records(second), first["trials"]
    assert first["directory"].endswith(records.of(reused).data.tags["reused_from"].removesuffix("/001"))
    assert records.history(reused, "eval_recall_at_10") == records.history(original, "eval_recall_at_10")
