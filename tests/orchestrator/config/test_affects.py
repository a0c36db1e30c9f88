import pytest

from orchestrator.config.schema.catalog import Catalog
from trials.spec import Affects

BOTH = Affects.RESULTS | Affects.MEMORY


@pytest.mark.parametrize(
    ("task", "key", "expected"),
    [
        ("seq2seq", "data.max_length", BOTH),
        ("seq2seq", "model.generation.num_beams", BOTH),
        ("seq2seq", "model.lora.alpha", Affects.RESULTS),
        ("seq2seq", "training.lr_scheduler_kwargs.power", Affects.RESULTS),
        ("seq2seq", "data.files.train", Affects.MEMORY),
        ("seq2seq", "parameters.training.seed.values", Affects.RESULTS),
        ("seq2seq", "resources.workers", Affects.RETRAINING),
        ("seq2seq", "retrain.keep_sweeps", Affects.NOTHING),
        ("dual-encoder", "training.margin", Affects.RESULTS),
        ("script:build", "hidden.size", BOTH),
        # No fingerprint covers what a script makes of these.
        ("script:build", "model.name", BOTH),
        ("script:build", "data.encoding", BOTH),
    ],
)
def test_a_key_affects_what_it_or_its_section_declares(task, key, expected):
    assert Catalog(task).affects(key) == expected


def test_finalists_count_their_seeds_from_the_trainers_default():
    from transformers import TrainingArguments

    from orchestrator.search.trial_generator import TRAINER_SEED

    assert TrainingArguments.seed == TRAINER_SEED
