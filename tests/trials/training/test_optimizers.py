import pytest
import pytorch_optimizer
import torch
import transformers

from tests.trials.training.support import run


@pytest.mark.parametrize(
    ("name", "kwargs", "expected"),
    [
        ("adamw_torch", "{amsgrad: true}", torch.optim.AdamW),
        ("adafactor", "{clip_threshold: 0.5}", transformers.Adafactor),
        ("lamb", "{betas: [0.8, 0.9]}", pytorch_optimizer.Lamb),
        ("torch.optim:RMSprop", "{momentum: 0.5}", torch.optim.RMSprop),
        ("torch.optim.NAdam", "{momentum_decay: 0.01}", torch.optim.NAdam),
    ],
)
def test_the_named_optimizer_trains_with_the_configured_values(classifier, name, kwargs, expected):
    values = ["training.learning_rate=0.01", "training.weight_decay=0.1", f"training.optim_kwargs={kwargs}"]
    ran = run(classifier(f"training.optim={name}", *values))
    decayed, exempt = ran.witness.optimizer.param_groups
    assert type(ran.witness.optimizer) is expected
    assert (decayed["initial_lr"], decayed["weight_decay"], exempt["weight_decay"]) == (0.01, 0.1, 0)
    assert ran.spec.settings["training.optim_kwargs"].items() <= decayed.items()
    assert ran.notices == "these layers are made anew, as the base model has none that fit: classifier"


def test_an_optimizer_from_the_configs_folder(classifier):
    spec = classifier("training.optim=my_module:Signed")
    (spec.model_dir.parent / "my_module.py").write_text("import torch\nclass Signed(torch.optim.SGD): pass")
    assert type(run(spec).witness.optimizer).__name__ == "Signed"


def test_adams_settings_reach_another_class_and_leave_its_other_defaults(classifier):
    ran = run(classifier("training.optim=pytorch_optimizer:Lion", "training.adam_beta1=0.8"))
    assert ran.witness.optimizer.param_groups[0]["betas"] == (0.8, 0.99)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("optim=torch.nn:Linear", "torch.nn:Linear is not a subclass of torch.optim.Optimizer"),
        ("optim=torch.optim:Adamw", "Did you mean AdamW?"),
        ("optim_kwargs={momentun: 0.9}", "SGD names no such argument. Did you mean momentum?"),
        ("optim_kwargs={weight_decay: 0.1}", "Use training.weight_decay"),
        ("optim_kwargs={lr: 0.1}", "would replace training.learning_rate"),
    ],
)
def test_refusals(classifier, override, reason):
    assert reason in run(classifier(f"training.{override}"), expect="failed").ended.reason


def test_a_keyword_that_the_class_may_swallow_gets_a_notice(classifier):
    ran = run(classifier("training.optim=lamb", "training.optim_kwargs={prenorm: true}"))
    assert "may ignore it. Did you mean pre_norm?" in ran.notices
