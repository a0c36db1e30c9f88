"""DPO's reference is the base model, is run once, and gives metrics that compare trials."""

import math
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch

from tests.trials.tasks.support import (
    LORA,
    make_spec,
    make_trainer,
    notices,
    run,
    save_as,
    scores,
    scoring_spec,
)
from trials import records
from trials.errors import SettingError
from trials.scoring.per_example import per_example_stats
from trials.spec import BASE_MODEL, Settings
from trials.tasks.metrics.preferences import PAIR_METRICS, pair_statistics
from trials.tasks.preference import Preference
from trials.tasks.trainers.preference import PreferenceTrainer
from trials.training import jobs
from trials.training.callbacks.best_model import read_score_file, save_best
from trials.training.merging import merge_saved
from trials.training.saving.verification import LOW_PRECISION, Reference, verify
from trials.training.setup.components import built_in_components


@pytest.fixture
def computed(monkeypatch):
    """Lists the number of rows of each run of the reference."""
    sizes, stock = [], PreferenceTrainer._log_probs
    monkeypatch.setattr(
        PreferenceTrainer, "_log_probs", lambda *given: sizes.append(len(given[-1])) or stock(*given)
    )
    return sizes


def changed(spec, name, section, **values):
    settings = Settings({**spec.settings, section: spec.settings[section] | values})
    return replace(spec, settings=settings, directory=str(Path(spec.directory, name)))


def test_the_metrics_of_three_pairs():
    own = [[-2, -6, 2, 2], [-9, -2, 3, 1], [-4, -4, 4, 2]]
    rows = pair_statistics(own, [[-3, -4], [-8, -2], [-4, -4]], beta=0.5)
    assert {name: metric.score(rows) for name, metric in PAIR_METRICS.items()} == pytest.approx(
        {
            "accuracy": 1.5 / 3,
            "margin": 2 / 3,
            "likelihood_accuracy": 2 / 3,
            "chosen_loss": 15 / 9,
            "loss": numpy.log([1 + math.exp(-1.5), 1 + math.exp(0.5), 2]).mean(),
        }
    )
    assert math.isnan(PAIR_METRICS["accuracy"].score(pair_statistics([[math.nan, 0, 1, 1]], [[0, 0]], 1)))


def test_the_reference_runs_once_for_all_trials_and_the_winners_check(spec_for, computed):
    spec = spec_for("preference", LORA, "training.max_steps=2")
    run(jobs.train, spec)
    other = changed(spec, "other", "training", beta=0.5, learning_rate=1.0, batch_size=4)
    run(jobs.train, other := changed(other, "whole", "model", lora=None))
    assert isinstance(run(jobs.test, other)[-1], records.Tested)
    assert computed == [39, 21]
    make_trainer(changed(spec, "bf16", "training", bf16=True)).evaluate()
    assert computed == [39, 21, 21]


def test_a_plan_neither_runs_nor_stores_the_reference(spec_for, computed):
    spec, sent = spec_for("preference", "training.max_steps=2"), []
    jobs.train(spec, sent.append, is_dry_run=True)
    assert any(isinstance(each, records.Timed) for each in sent)
    assert computed == list(Path(spec.splits.directory).glob("reference-*")) == []


def test_rounding_that_varies_by_shape_does_not_forbid_splitting_in_bf16(spec_for):
    """It stands in for a GPU's rounding, which adds up over the tokens of a long reply."""
    spec = spec_for("preference", "training.bf16=true", "training.beta=0.9", "training.max_steps=1")
    exact = (trainer := make_trainer(spec)).token_scores

    def rounded(*given):
        found = exact(*given)
        draws = torch.Generator().manual_seed(found.log_probs.numel())
        noise = 0.2 * torch.randn(found.log_probs.shape, generator=draws) * found.label_mask
        return replace(found, log_probs=found.log_probs + noise)

    trainer.token_scores = rounded
    trainer.train()
    assert (trainer.exactness, trainer.beta) == ("exact", 0.9)


@pytest.mark.parametrize(("error", "verdict"), [(0.005, records.Caveat), (0.05, records.Rejected)])
def test_a_small_loss_that_bf16_has_rounded_rejects_no_winner(trained, error, verdict):
    trial = trained("preference")
    fields = read_score_file(trial.spec)["reference"]
    fields |= {"metrics": {"eval_chosen_loss": 0.05}, "tolerance": LOW_PRECISION, "position": {}}
    fields["predictions"] = list(trial.trainer.sampled_predictions)
    found = verify(trial.trainer, lambda: {"eval_chosen_loss": 0.05 + error}, Reference(**fields), trial.spec)
    assert isinstance(found, verdict)


def test_a_trained_model_is_never_its_own_reference(trained, tmp_path, computed):
    """On another node, the winner's check finds nothing stored."""
    trial = trained("preference")
    for split in Path(trial.spec.splits.directory).glob("[tv]*[nt].arrow"):
        (tmp_path / split.name).write_bytes(split.read_bytes())
    spec = replace(trial.spec, splits=replace(trial.spec.splits, directory=str(tmp_path)))
    computed.clear()
    (tested,) = run(jobs.test, spec)
    assert computed == [21]
    assert tested.metrics == pytest.approx(trial.validated, rel=1e-4, abs=1e-6)
    assert abs(trial.validated["margin"]) > 1e-3


def test_the_reference_is_the_same_under_little_memory(spec_for):
    spec, found = spec_for("preference", "training.max_steps=1"), []
    for max_rows in (None, 1):
        for stored in Path(spec.splits.directory).glob("reference-*"):
            stored.unlink()
        (trainer := make_trainer(spec, max_rows)).train()
        found.append(list(trainer.train_dataset["ref_chosen_logps"]))
    assert found[0] == pytest.approx(found[1], rel=1e-5)


def test_beta_changes_the_loss_and_not_the_objective(trained):
    trial = trained("preference")
    trainer = make_trainer(changed(trial.spec, "beta", "training", beta=0.9))
    trainer.model.load_state_dict(trial.trainer.model.state_dict())
    found = scores(trainer, "preference")
    assert trial.spec.metric == "accuracy" and trainer.beta == 0.9
    assert found.pop("loss") != pytest.approx(trial.validated["loss"], rel=1e-4)
    assert found == pytest.approx({name: trial.validated[name] for name in found})
    with pytest.raises(SettingError, match="cannot rank trials"):
        Preference.check_objective("loss", ["training.beta"])


def test_the_untrained_model_ties_although_its_base_has_dropout(tmp_path):
    base = save_as("GPT2LMHeadModel", tmp_path / "base", resid_pdrop=0.5)
    trainer = make_trainer(make_spec(tmp_path / "trial", "preference", base, "model.lora={dropout: 0.2}"))
    assert scores(trainer, "preference")["accuracy"] == 0.5
    batch = trainer.data_collator(list(trainer.eval_dataset))
    assert trainer.compute_loss(trainer.model.train(), batch).item() == pytest.approx(math.log(2))
    assert {each.p for each in trainer.model.modules() if isinstance(each, torch.nn.Dropout)} == {0, 0.2}
    assert list(trainer.model.peft_config) == ["default"]


def test_retrain_does_not_take_a_rounded_base_for_learning(tmp_path):
    base = save_as("LlamaForCausalLM", tmp_path / "base", num_key_value_heads=2, initializer_range=0.5)
    spec = make_spec(tmp_path / "trial", "preference", base, LORA, "training.bf16=true")
    save_best(make_trainer(spec), spec, 0.0)
    merge_saved(spec)
    (scored,) = run(jobs.score, scoring_spec(spec, "accuracy"))
    assert {PAIR_METRICS["accuracy"].score(row[None]) for row in scored.statistics} == {0.5}


def test_sampling_by_length_is_refused():
    training = {"train_sampling_strategy": "group_by_length"}
    with pytest.raises(SettingError, match="length of a pair"):
        Preference.check_settings(Settings({"model": {"generation": {}}, "training": training}))


def test_it_starts_from_a_chat_winner(trained, tmp_path):
    winner = trained("chat", lora=True).spec.model_dir
    spec = make_spec(tmp_path, "preference", winner, LORA, "model.chat_template=null", "training.max_steps=1")
    run(jobs.train, spec)
    assert (spec.model_dir / "chat_template.jinja").read_text() == (
        winner / "chat_template.jinja"
    ).read_text()


def test_pairs_that_truncation_makes_alike_are_counted(spec_for, tmp_path):
    alike = {"prompt": "w1", "chosen": "w2 " * 20 + "w3", "rejected": "w2 " * 20 + "w4"}
    rows = [alike, {"prompt": "w2", "chosen": "w3", "rejected": "w4"}]
    spec = spec_for("preference", "training.max_steps=1", train=rows, validation=rows)
    assert "truncates 1 of 2 train rows (1 left with nothing to learn)" in notices(run(jobs.train, spec))
    spec = make_spec(
        tmp_path / "alike", "preference", spec.settings["model.name"], train=[alike], validation=rows
    )
    with pytest.raises(SettingError, match="the two replies of every train row are alike"):
        built_in_components(spec, for_test=False)


def test_retrain_gives_the_reference_the_template_of_the_model_that_it_scores(trained, tmp_path):
    trial = trained("preference")
    (tmp_path / "new.jinja").write_text("{% for m in messages %}say {{ m.content }} [EOS] {% endfor %}say ")
    spec = scoring_spec(trial.spec, "margin")
    base = spec.settings[BASE_MODEL] | {"chat_template": str(tmp_path / "new.jinja")}
    rows = per_example_stats(replace(spec, settings=Settings({**spec.settings, BASE_MODEL: base})))
    assert PAIR_METRICS["margin"].score(rows) == pytest.approx(trial.tested["margin"], rel=1e-3)
