import pytest

from orchestrator.cluster.loss_verdicts import LossVerdicts

TASK = "train:build"
SETTINGS = {
    "loss": "triplet",
    "mode": 1,
    "weight": 0.5,
    "max_seq_length": 32,
    "training": {"learning_rate": 0.1},
}


@pytest.mark.parametrize(
    ("change", "statuses"),
    [
        (
            {"training": {"learning_rate": 0.2, "batch_size": 4}, "weight": 0.1, "max_seq_length": 512},
            ["exact", "unsplittable"],
        ),
        ({"mode": 2}, ["unsplittable"]),
        ({"weight": 0.0}, []),
        ({"loss": "cosine"}, []),
    ],
)
def test_a_verdict_goes_only_to_trials_with_the_same_loss(change, statuses):
    for status in ("exact", "unsplittable"):
        verdicts = LossVerdicts()
        verdicts.add(TASK, SETTINGS, {"status": status})
        assert verdicts.known(TASK, SETTINGS | change) == ({"status": status} if status in statuses else None)
