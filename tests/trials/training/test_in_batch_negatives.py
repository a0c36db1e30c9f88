"""A trial with in-batch negatives fails where one row fits, and does not train on a loss of zero."""

from dataclasses import replace

import pytest

from tests.trials.training.support import make_spec, run
from trials.records import Measured


@pytest.fixture
def build(base_model):
    import sentence_transformers as library
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    texts = ["a " * (8 + length) for length in range(8)]
    rows = Dataset.from_dict({"anchor": texts, "positive": texts[::-1]})

    def build(settings):
        model = library.SentenceTransformer(str(base_model("bert")), device="cpu")
        args = library.SentenceTransformerTrainingArguments(per_device_train_batch_size=4, num_train_epochs=1)
        trainer = {
            "trainer_class": library.SentenceTransformerTrainer,
            "loss": MultipleNegativesRankingLoss(model),
        }
        return {"model": model, "args": args, "train_dataset": rows, "eval_dataset": rows} | trainer

    return build


def test_it_is_refused_by_its_own_check_or_by_an_earlier_trials(tmp_path, build):
    ample = run(make_spec(tmp_path / "ample", build))
    verdict = ample.of(Measured)[-1].verdict
    assert verdict["status"] == "unsplittable"
    spec = make_spec(tmp_path / "short", build)
    for known in (None, verdict):
        memory = replace(spec.memory, max_micro_batch=1, verdict=known)
        ran = run(replace(spec, memory=memory), expect="failed")
        assert "cannot be split exactly" in ran.ended.reason
        assert ran.scores == []
