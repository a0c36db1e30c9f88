"""Randomness other than dropout neither excuses a mismatch nor changes with a split."""

import random

import numpy
import pytest
import torch
from transformers import Trainer

from tests.trials.batching.losses import Pooler
from tests.trials.batching.support import OomInjector, build_model, make_rows, make_trainer, over, weight_gap
from trials.batching import AutoBatchTrainer, CannotSplit

SHARED = torch.Generator()
NOISES = {
    "torch": lambda model, shape: torch.randn(shape),
    "by row": lambda model, shape: torch.rand(shape[0])[:, None],
    "mask": lambda model, shape: torch.full(shape, 0.3).bernoulli(),
    "numpy": lambda model, shape: torch.tensor(numpy.random.normal(size=shape)).float(),
    "python": lambda model, shape: torch.tensor([[random.random()] for _ in range(shape[0])]),
    "own generator": lambda model, shape: torch.tensor(model.generator.random(shape)).float(),
    "global generator": lambda model, shape: torch.randn(shape, generator=SHARED),
}


class Noisy(Pooler):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.generator = noise, numpy.random.default_rng(0)

    def encode(self, input_ids, attention_mask):
        logits = super().encode(input_ids, attention_mask)
        return logits + self.noise(self, logits.shape)


class WeightedNoisy(Noisy):
    def forward(self, input_ids, attention_mask, labels):
        logits = self.encode(input_ids, attention_mask)
        loss = torch.nn.functional.cross_entropy(logits, labels, weight=torch.tensor([1.0, 1.0, 5.0]))
        return {"loss": loss, "logits": logits}


@pytest.mark.parametrize("noise", NOISES)
def test_a_noisy_model_is_checked_in_training_and_in_evaluation(tmp_path, noise):
    options = {"args": {"max_steps": 1}, "max_micro_batch": 6}
    trainer = make_trainer(tmp_path, model=Noisy(NOISES[noise]), **options)
    trainer.train()
    trainer.evaluate(make_rows("bert", 16, 1))
    assert trainer.exactness == "exact"
    with pytest.raises(CannotSplit, match="the gradient of 6 rows changes"):
        make_trainer(tmp_path, model=WeightedNoisy(NOISES[noise]), **options).train()
    with pytest.raises(CannotSplit, match="evaluation loss changes"):
        make_trainer(tmp_path, model=WeightedNoisy(NOISES[noise]), **options).evaluate(
            make_rows("bert", 16, 1)
        )


@pytest.mark.parametrize("noise", ["torch", "numpy", "python", "own generator"])
def test_the_check_leaves_the_generators_as_they_were(tmp_path, noise):
    trainers = []
    for cls in (Trainer, AutoBatchTrainer):
        trainers.append(make_trainer(tmp_path, cls=cls, model=Noisy(NOISES[noise]), args={"max_steps": 2}))
        trainers[-1].train()
    assert weight_gap(*trainers) == 0


def test_randomness_that_cannot_be_held_still_is_unverified(tmp_path):
    model = Noisy(
        lambda model, shape: torch.tensor(numpy.random.default_rng().normal(size=shape) * 9).float()
    )
    trainer = make_trainer(tmp_path, model=model, args={"max_steps": 1}, max_micro_batch=8)
    trainer.train()
    assert trainer.exactness == "unverified"


@pytest.mark.parametrize("most", [32, 5])
def test_neftune_gives_short_rows_stocks_noise(tmp_path, most):
    rows = make_rows("llama", 28, lengths=(4, 4)) + make_rows("llama", 4, lengths=(200, 200))
    args = {"neftune_noise_alpha": 5.0, "per_device_train_batch_size": 32, "max_steps": 1}
    trainer = make_trainer(tmp_path, "llama", rows=rows, args=args)
    injector = OomInjector(trainer, over(most))
    trainer.train()
    # Its scale is alpha over the root of the padded width.
    assert {width for _, width in injector.tried[-(7 if most == 5 else 1) :]} == {200}
    assert trainer.exactness == "exact"


def test_rope_that_scales_with_the_width_is_not_trimmed(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = build_model("llama", rope_parameters=rope, max_position_embeddings=13)
    trainer = make_trainer(tmp_path, "llama", model=model, args={"max_steps": 1}, max_micro_batch=4)
    injector = OomInjector(trainer, over(4))
    trainer.train()
    assert len({width for _, width in injector.tried[-4:]}) == 1
