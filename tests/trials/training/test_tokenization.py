import pytest

from tests.trials.tasks.support import make_spec
from trials.tasks.text_classification import TextClassification
from trials.training.setup.components import built_in_components


@pytest.fixture
def tokenised(tmp_path, base_model, monkeypatch):
    """A trial's training rows, and how many rows it had to tokenise. The trials share their splits."""
    encode, counts = TextClassification.encode, []

    def counted(task, rows):
        counts.append(len(rows["text"]))
        return encode(task, rows)

    def tokenised(*overrides):
        counts.clear()
        spec = make_spec(tmp_path, "text-classification", base_model("bert"), *overrides)
        parts = built_in_components(spec, for_test=False)
        return parts.keywords["train_dataset"], sum(counts)

    monkeypatch.setattr(TextClassification, "encode", counted)
    return tokenised


def test_each_distinct_setting_is_tokenised_once(tokenised):
    assert tokenised()[1] == 39 + 21
    assert tokenised("training.learning_rate=0.3", "model.config.hidden_dropout_prob=0.2")[1] == 0
    shorter, count = tokenised("data.max_length=6")
    assert (max(map(len, shorter["input_ids"])), count) == (6, 39 + 21)
    assert tokenised("data.max_length=6")[1] == 0


def test_a_larger_sample_holds_the_smaller_one_and_shares_its_validation_rows(tokenised):
    (few, _), (more, count) = tokenised("data.max_rows=5"), tokenised("data.max_rows=20")
    assert (len(few), len(more), count) == (5, 20, 20)
    assert all(row in list(more) for row in few)
