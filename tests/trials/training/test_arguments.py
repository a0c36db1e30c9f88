"""A trial's arguments are those that the script would have got with the config's values."""

from dataclasses import dataclass, fields

import pytest
import torch
from transformers import TrainingArguments

from tests.trials.training.support import make_spec, parts
from trials.training.setup.arguments import _SET_BY_THE_SWEEP, merge_arguments
from trials.training.setup.components import custom_components


@dataclass
class Derived(TrainingArguments):
    head_rate: float | None = None
    workers: int = 1

    def __post_init__(self):
        self.learning_rate *= self.workers
        self.head_rate = self.head_rate or 10 * self.learning_rate
        super().__post_init__()


class Distilling(TrainingArguments):
    def __init__(self, *args, alpha=0.5, **keywords):
        super().__init__(*args, **keywords)
        self.alpha = alpha


@pytest.fixture
def merged(tmp_path):
    def merged(make, **training):
        found = custom_components(make_spec(tmp_path, lambda settings: parts(args=make()), training))
        return merge_arguments(found.arguments_class, found.base_arguments, training, tmp_path, False)

    return merged


@pytest.mark.parametrize(
    ("script", "training", "expected"),
    [
        (
            {"torch_compile": True},
            {"torch_compile": False},
            {"torch_compile": False, "torch_compile_backend": None},
        ),
        ({"torch_compile_mode": "default"}, {"torch_compile": False}, {"torch_compile": False}),
        ({"torch_compile_backend": "eager"}, {}, {"torch_compile": True, "torch_compile_backend": "eager"}),
        ({"bf16": True}, {"fp16": True}, {"bf16": False, "mixed_precision": "fp16"}),
        ({"bf16": True}, {"bf16": False}, {"mixed_precision": "no"}),
        (
            {"gradient_checkpointing": True},
            {"activation_checkpointing": False},
            {"gradient_checkpointing": False},
        ),
        (
            {"activation_checkpointing": True},
            {"gradient_checkpointing": False},
            {"activation_checkpointing": False},
        ),
        ({"eval_strategy": "steps", "logging_steps": 5}, {"logging_steps": 2}, {"eval_steps": 2}),
        (
            {"eval_strategy": "steps", "logging_steps": 5, "eval_steps": 5},
            {"logging_steps": 2},
            {"eval_steps": 5},
        ),
        ({"load_best_model_at_end": True, "save_strategy": "no"}, {}, {"metric_for_best_model": "loss"}),
        ({"workers": 4}, {"learning_rate": 0.25}, {"learning_rate": 1, "head_rate": 10}),
        ({"workers": 4, "learning_rate": 0.5}, {}, {"learning_rate": 2, "head_rate": 20}),
    ],
)
def test_what_is_derived_follows_the_config(merged, script, training, expected):
    args = merged(lambda: Derived(use_cpu=True, **script), **training)
    assert {name: getattr(args, name) for name in expected} == expected


def test_attributes_that_are_no_fields_and_later_changes_are_kept(merged):
    weights = torch.ones(3)

    def make():
        args = Distilling(use_cpu=True, alpha=0.9)
        args.class_weights, args.weight_decay = weights, 0.25
        return args

    args = merged(make)
    assert (args.alpha, args.weight_decay) == (0.9, 0.25) and args.class_weights is weights


def test_arguments_that_were_made_before_the_trial_can_be_overruled_too(merged):
    made = TrainingArguments(use_cpu=True, torch_compile=True, weight_decay=0.25)
    args = merged(lambda: made, torch_compile=False)
    assert (args.torch_compile, args.weight_decay) == (False, 0.25)


@pytest.mark.parametrize(
    ("name", "own"),
    [("SFTConfig", {"max_length": 7, "gradient_checkpointing": False}), ("DPOConfig", {"beta": 0.3})],
)
def test_trls_configs_stay_as_the_script_made_them_on_a_cpu(merged, name, own):
    import trl

    def make():
        return getattr(trl, name)(bf16=False, **own)

    args, made = merged(make), make()
    changed = {each.name for each in fields(args) if getattr(args, each.name) != getattr(made, each.name)}
    assert args.bf16 is False
    assert changed <= {
        *_SET_BY_THE_SWEEP,
        "output_dir",
        "use_cpu",
        "dataloader_pin_memory",
        "eval_strategy",
        "do_eval",
    }


@pytest.mark.parametrize(("metric", "count"), [("loss", 1), ("accuracy", 0)])
def test_a_scripts_smoothed_loss_is_said_not_to_compare_trials(tmp_path, metric, count):
    spec = make_spec(tmp_path, lambda settings: parts(), {"label_smoothing_factor": 0.1}, metric=metric)
    assert sum("includes label smoothing" in each for each in custom_components(spec).notices) == count
