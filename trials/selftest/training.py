"""Builds a workload's model, rows and Trainer, and compares what two Trainers have learned."""

import random
import tempfile
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    Trainer,
    TrainingArguments,
)

from trials.batching import AutoBatchTrainer
from trials.batching.microbatch.batch import IGNORED_LABEL
from trials.selftest.workloads import CLASSES, Workload

CHECKED_STEPS = 3
SAMPLED_WEIGHTS = 5_000_000
# Rounding in fp32 changes an update by far less than this, and one lost example by far more.
FP32_TOLERANCE = 1e-3
# The usual scale overflows at first, and a whole batch may then skip a step that its parts take.
LOSS_SCALE = 1024.0
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_FIRST_TOKEN = 5


def build_model(workload: Workload, device: str, has_dropout: bool = False) -> Any:
    """Builds from a config, since `from_pretrained` would turn on kernels from the Hub."""
    torch.manual_seed(0)
    options = workload.config | ({} if has_dropout else _NO_DROPOUT)
    config = AutoConfig.for_model(workload.model_type, num_labels=CLASSES, **options)
    auto: Any = AutoModelForCausalLM if workload.is_language_model else AutoModelForSequenceClassification
    with torch.device(device):
        return auto.from_config(config)


def make_rows(workload: Workload, count: int) -> list[dict[str, Any]]:
    rng, rows = random.Random(0), []
    for _ in range(count):
        ids = rng.choices(
            range(_FIRST_TOKEN, workload.config["vocab_size"]), k=rng.randint(*workload.lengths)
        )
        # With even classes, a random model's gradients would nearly cancel and leave mostly rounding.
        label = min(rng.randrange(CLASSES), rng.randrange(CLASSES))
        labels = ids if workload.is_language_model else label
        rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels})
    return rows


def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    batch = {}
    for name, first in rows[0].items():
        column = [torch.tensor(row[name]) for row in rows]
        padding = IGNORED_LABEL if name == "labels" else 0
        batch[name] = pad_sequence(column, True, padding) if isinstance(first, list) else torch.stack(column)
    return batch


def make_trainer(
    workload: Workload,
    device: str,
    precision: str = "fp32",
    ours: dict[str, Any] | None = None,
    has_dropout: bool = False,
    **arguments: Any,
) -> Any:
    """Returns a stock Trainer, or with `ours`, an AutoBatchTrainer with those options."""
    defaults: dict[str, Any] = {
        "per_device_train_batch_size": workload.batch_size,
        "max_steps": CHECKED_STEPS,
        "optim": "sgd",
        "learning_rate": 1e-3,
        "max_grad_norm": 0,  # Clipping would hide a gradient of the wrong size.
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "use_cpu": device == "cpu",
        "dataloader_pin_memory": device != "cpu",
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    args = TrainingArguments(tempfile.gettempdir(), **defaults | arguments)
    make: Any = Trainer if ours is None else partial(AutoBatchTrainer, **ours)
    rows = make_rows(workload, args.max_steps * workload.batch_size)
    trainer = make(build_model(workload, device, has_dropout), args, collate, rows)
    if (scaler := trainer.accelerator.scaler) is not None:
        scaler.load_state_dict(scaler.state_dict() | {"scale": LOSS_SCALE})
    return trainer


@dataclass(frozen=True)
class Update:
    """Holds an even sample of a model's weights, before and after training."""

    before: numpy.ndarray
    after: numpy.ndarray

    @classmethod
    def of(cls, trainer: Any) -> "Update":
        """Runs the Trainer."""
        before = _sampled_weights(trainer.model)
        trainer.train()
        return cls(before, _sampled_weights(trainer.model))

    def gap(self, other: "Update") -> float:
        """Returns the distance between the trained weights, as a share of this update's size."""
        size, distance = (
            float(numpy.linalg.norm(self.after.astype(float) - each)) for each in (self.before, other.after)
        )
        if not 0 < size < float("inf"):
            raise ValueError(f"training has changed the weights by {size}")
        return distance / size if numpy.isfinite(distance) else float("inf")


def _sampled_weights(model: Any) -> numpy.ndarray:
    stride = model.num_parameters() // SAMPLED_WEIGHTS + 1
    return torch.cat([each.detach().flatten()[::stride].cpu() for each in model.parameters()]).numpy()
