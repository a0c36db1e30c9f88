"""Where two rows do not fit, the check finds a smaller sample, or takes another run's verdict."""

import pytest
import torch
from transformers import Trainer

from tests.trials.batching.losses import Pooler, Weighted, contrastive, mixed
from tests.trials.batching.support import (
    OomInjector,
    make_rows,
    make_trainer,
    over,
    trained_stock,
    weight_gap,
)
from trials.batching import CannotSplit

FEW_STEPS = {"max_steps": 2}
# Each lets one row of any length through.
TOO_BIG = {
    "the shortest rows": lambda rows, length: rows > 1 and length > 160,
    "truncated rows": lambda rows, length: rows > 1 and length > 60,
    "no gradients": lambda rows, length: rows > 1 and torch.is_grad_enabled(),
}


class Summed(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return torch.nn.functional.cross_entropy(model(**inputs).logits, inputs["labels"], reduction="sum")


@pytest.mark.parametrize("sample", TOO_BIG)
@pytest.mark.parametrize(("kind", "cls"), [("llama", Trainer), ("bert", Summed)])
def test_the_rule_is_found_on_a_smaller_sample(tmp_path, kind, cls, sample):
    options = {"rows": make_rows(kind, 32, lengths=(150, 200)), "args": FEW_STEPS}
    trainer = make_trainer(tmp_path, kind, mixed(cls), **options)
    OomInjector(trainer, TOO_BIG[sample])
    trainer.train()
    assert (trainer.settled_batch_size, trainer.exactness) == (1, "exact")
    assert weight_gap(trained_stock(tmp_path, kind, cls, **options), trainer) < 1e-5


@pytest.mark.parametrize("too_big", [TOO_BIG["no gradients"], over(1)], ids=["no gradients", "one row"])
def test_in_batch_negatives_are_refused_where_one_row_fits(tmp_path, too_big):
    trainer = make_trainer(tmp_path, **contrastive())
    OomInjector(trainer, too_big)
    with pytest.raises(CannotSplit, match="about 1 rows"):
        trainer.train()
    assert trainer.state.global_step == 0


def with_one_row(folder, cls, earlier):
    trainer = make_trainer(folder, cls=mixed(cls), args=FEW_STEPS, max_micro_batch=1)
    trainer.known_verdict = earlier and trained_stock(folder, cls=mixed(cls), args=FEW_STEPS).own_verdict
    trainer.train()
    return trainer


def test_another_runs_verdict_stands_in_for_the_check(tmp_path):
    assert with_one_row(tmp_path, Summed, earlier=None).exactness == "unverified"
    trainer = with_one_row(tmp_path, Summed, earlier=True)
    assert (trainer.exactness, trainer.own_verdict) == ("exact", None)
    assert weight_gap(trained_stock(tmp_path, cls=Summed, args=FEW_STEPS), trainer) < 1e-5
    with pytest.raises(CannotSplit, match="the gradient of 8 rows changes"):
        with_one_row(tmp_path, Weighted, earlier=True)


def test_a_first_gradient_of_zero_is_checked_again_later(tmp_path):
    class WarmingUp(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * self.state.global_step

    trainer = make_trainer(tmp_path, cls=mixed(WarmingUp), model=Pooler(), args=FEW_STEPS, max_micro_batch=4)
    trainer.train()
    assert trainer.exactness == "exact"
