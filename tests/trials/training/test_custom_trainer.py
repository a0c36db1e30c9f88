import json
import random
import sys
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback, TrainerCallback, set_seed

from tests.trials.training.support import (
    BATCH,
    ROWS,
    SGD,
    OwnLoss,
    Pairs,
    Stream,
    arguments,
    flat,
    gap,
    make_rows,
    make_spec,
    parts,
    run,
    scored_on_test,
)
from trials.records import Evaluated, Started
from trials.training import jobs


@pytest.mark.parametrize("max_rows", [BATCH, 3])
def test_a_trial_trains_as_the_script_does(trial, max_rows):
    set_seed(42)
    script = OwnLoss(**parts(args=arguments(**SGD)))
    script.train()

    ran = trial(lambda _: parts(Pairs(max_rows=max_rows), trainer_class=OwnLoss, args=arguments(**SGD)))
    assert float((ran.witness.weights - flat(script.model.state_dict())).abs().max()) < 1e-6
    assert (ran.last.optimizer_steps, ran.last.examples_seen, ran.last.fraction_done) == (6, 2 * ROWS, 1)
    assert (ran.batch_sizes, ran.last.settled_batch_size, ran.last.exactness) == ([BATCH], max_rows, "exact")
    assert [(each.compare_at, each.is_last) for each in ran.of(Evaluated)] == [(22, False), (44, True)]
    assert ran.notices == ""


@pytest.mark.parametrize(
    "made", [lambda: {"model": Pairs()}, lambda: {"model": None, "model_init": lambda: Pairs()}]
)
def test_the_peak_is_kept_and_reproduces_its_score(trial, made):
    # The labels are noise, so training fits them and the validation loss turns upwards.
    def build(settings):
        return parts(test_dataset=make_rows(9, seed=1)) | made()

    ran = trial(build, {"num_train_epochs": 8, "learning_rate": 0.2})
    assert min(ran.scores) < ran.scores[-1] - 0.1
    assert ran.of(Evaluated)[-1].best == min(ran.scores)
    assert scored_on_test(ran.spec)["loss"] == min(ran.scores)
    loaded = Pairs()
    loaded.load_state_dict(load_file(ran.spec.model_dir / "model.safetensors"))
    assert torch.equal(flat(loaded.state_dict()), ran.saved)


def test_a_model_that_is_published_under_other_names_is_tested_with_its_trained_weights(trial):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=30, num_hidden_layers=1, num_local_experts=2, **sizes)
    rows = [{"input_ids": row["x1"][:2] * 2, "labels": row["x1"][:2] * 2} for row in make_rows()]

    def build(settings):
        data = dict.fromkeys(("train_dataset", "eval_dataset", "test_dataset"), rows)
        return {"model": transformers.MixtralForCausalLM(config), "args": arguments(), **data}

    ran = trial(build)
    assert scored_on_test(ran.spec)["loss"] == ran.scores[-1] == min(ran.scores)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(ran.spec.model_dir)
    assert torch.equal(flat(loaded.state_dict()), ran.witness.weights)


def test_without_a_test_set_nothing_is_scored_and_without_weights_it_says_so(trial):
    ran, records = trial(lambda _: parts()), []
    assert (jobs.test(ran.spec, records.append).outcome, records) == ("completed", [])
    ran.spec.storage.discard(ran.spec.model_dir)
    assert "model is missing" in jobs.test(ran.spec, records.append).reason


def test_own_metrics_on_several_sets(trial):
    def build(settings):
        sets = {"near": make_rows(9), "far": make_rows(5, seed=2)}
        return parts(eval_dataset=sets, compute_metrics=lambda p: {"rows@1": torch.tensor(len(p.label_ids))})

    ran = trial(build, metric="far_rows@1", goal="maximize")
    assert (ran.scores, ran.series("eval_near_rows@1")) == ([5, 5], [9, 9])
    assert "Did you mean far_loss?" in trial(build, expect="failed").ended.reason


def test_an_evaluation_without_labels_says_what_trainer_needs(trial):
    ran = trial(lambda _: parts(args=arguments(label_names=[], remove_unused_columns=False)), expect="failed")
    assert "label_names" in ran.ended.reason


@pytest.mark.parametrize(
    "fields", [{}, {"load_best_model_at_end": True, "eval_strategy": "epoch", "save_strategy": "epoch"}]
)
def test_early_stopping_ends_the_trial(trial, fields):
    def build(settings):
        return parts(args=transformers.TrainingArguments(**fields), callbacks=[EarlyStoppingCallback(2)])

    ran = trial(build, {"num_train_epochs": 30, "learning_rate": 0.2})
    assert len(ran.scores) == ran.scores.index(min(ran.scores)) + 3 < 30
    assert ran.of(Evaluated)[-1].is_last


def test_a_callback_may_hold_a_lock_and_keep_files(trial):
    class Diary(TrainerCallback):
        def __init__(self):
            self.lock = threading.Lock()

        def on_step_end(self, args, state, control, **kwargs):
            with self.lock, open(f"{args.output_dir}/diary", "a") as diary:  # noqa: PTH123
                diary.write(str(state.global_step))

    ran = trial(lambda _: parts(callbacks=[Diary()]), checkpoint_seconds=0)
    assert (ran.spec.model_dir.parent / "trainer" / "diary").read_text() == "123456"
    assert ran.notices == ""


def test_a_stream_needs_max_steps_and_is_read_again_when_it_runs_dry(trial):
    def build(settings):
        return parts(Pairs(max_rows=3), train_dataset=Stream())

    ran = trial(build, {"max_steps": 4})
    assert (ran.last.optimizer_steps, ran.last.examples_seen, len(ran.scores)) == (4, ROWS + BATCH, 2)
    assert "Set training.max_steps" in trial(build, expect="failed").ended.reason


def test_rows_drawn_at_random_are_not_taken_for_changed_data(trial):
    class Augmented(list):
        def __getitem__(self, at):
            return super().__getitem__(at) | {"x2": [random.SystemRandom().randrange(1, 30)]}

    first, second = (trial(lambda _: parts(train_dataset=Augmented(make_rows()))) for _ in range(2))
    assert first.of(Started)[0].facts == second.of(Started)[0].facts


def test_keys_of_the_users_own_naming(trial):
    seen = {}

    def build(settings):
        seen.update(margin=settings["margin"], **settings["encoder"], lacking=settings.get("depth", 2))
        seen.update(json.loads(json.dumps(settings["training"])))
        return parts()

    own = {"margin": 0.3, "encoder": {"heads": 4}, "model": {"widht": 8}}
    ran = trial(build, {"seed": 3}, own=own)
    assert seen == {"margin": 0.3, "heads": 4, "lacking": 2, "seed": 3}
    assert ran.notices == "the script has not read model.widht, which so far has no effect"
    reason = trial(lambda settings: settings["model.width"], own=own, expect="failed").ended.reason
    assert reason == "the script reads model.width, which the config does not set. Did you mean model.widht?"


def test_accumulation_is_folded_into_the_batch_and_the_finder_is_turned_off(trial):
    fields = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "auto_find_batch_size": True,
    }
    ran = trial(lambda _: parts(args=arguments(**fields)))
    assert gap(ran, trial(lambda _: parts())) == 0
    assert "4 accumulation steps of 2 rows are folded into a batch size of 8" in ran.notices
    assert "auto_find_batch_size is turned off" in ran.notices
    assert trial(lambda _: parts(args=arguments(**fields)), {"batch_size": 11}).last.optimizer_steps == 4


def test_the_seed_decides_the_weights(trial):
    first, again, other = (trial(lambda _: parts(Pairs(0.3)), {"seed": seed}) for seed in (1, 1, 2))
    assert gap(first, again) == 0 < gap(first, other)


class Quitting(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        sys.exit("enough")


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (3, "my_module:build is not a function"),
        (lambda: {}, "takes 0 positional arguments but 1 was given"),
        (lambda _: None, "returned NoneType. Return the Trainer's keyword arguments"),
        (lambda _: OwnLoss(**parts()), "returned OwnLoss. Return the Trainer's keyword arguments"),
        (lambda _: {"train_dataset": [1]}, "returned no model and no eval_dataset"),
        (lambda _: parts(args={"seed": 1}), "returned dict as args"),
        (lambda _: parts(trainer_class=Pairs), "as trainer_class, not a subclass of Trainer"),
        (lambda _: parts(tokeniser=1), "unexpected keyword argument 'tokeniser'"),
        (lambda _: 1 / 0, "ZeroDivisionError: division by zero (test_custom_trainer.py:"),
        (lambda _: sys.exit(0), "my_module:build called sys.exit(0)"),
        (lambda _: parts(callbacks=[Quitting()]), "called sys.exit('enough') (test_custom_trainer.py:"),
    ],
)
def test_a_bad_script_fails_with_a_reason(trial, build, reason):
    ended = trial(build, expect="failed").ended
    assert (reason in ended.reason, ended.fault) == (True, None), ended.reason


@pytest.mark.parametrize(("option", "outcome"), [("default=1", "completed"), ("required=True", "failed")])
def test_argparse_sees_an_empty_command_line(tmp_path, option, outcome):
    (tmp_path / "my_module.py").write_text(
        "import argparse\nfrom tests.trials.training.support import parts\n"
        f"parser = argparse.ArgumentParser()\nparser.add_argument('--size', {option})\nparser.parse_args()\n"
        "def build(settings): return parts()\n"
    )
    spec = make_spec(tmp_path / "trial", None, code_folder=str(tmp_path))
    del sys.modules["my_module"]
    reason = run(spec, expect=outcome).ended.reason
    assert reason is None if outcome == "completed" else "A trial has no command line" in reason


def test_a_worker_that_is_dismissed_leaves_at_once(tmp_path):
    def send(record):
        if isinstance(record, Evaluated):
            raise SystemExit

    with pytest.raises(SystemExit):
        jobs.train(make_spec(tmp_path, lambda _: parts()), send)
