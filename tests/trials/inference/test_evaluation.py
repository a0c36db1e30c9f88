import pytest

from tests.trials.inference.support import injected_ooms
from tests.trials.tasks.support import make_rows, make_spec, make_trainer, save_model, scores
from trials.batching import BatchCollapsed


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trial")
    generation = "model.generation={num_beams: 4, suppress_tokens: [0]}"
    model = save_model("t5", folder / "base")
    return make_spec(folder, "seq2seq", model, generation, validation=make_rows("seq2seq", 6, 1))


def test_a_trial_scores_the_same_where_one_rows_beams_do_not_fit(spec):
    wanted, trainer = scores(make_trainer(spec), "seq2seq"), make_trainer(spec)
    with injected_ooms(trainer.model, lambda rows, _: rows <= 2) as sizes:
        assert scores(trainer, "seq2seq") == pytest.approx(wanted)
    assert wanted["chrf"] > 0
    assert trainer.oom_count == sum(rows < 0 for rows in sizes)


def test_a_trial_collapses_where_one_beam_does_not_fit(spec):
    trainer = make_trainer(spec)
    # Only generation decodes one token at a time.
    with (
        injected_ooms(trainer.model, lambda _, tokens: tokens > 1),
        pytest.raises(BatchCollapsed, match="evaluation"),
    ):
        trainer.evaluate()
