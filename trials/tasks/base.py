"""What a built-in task provides.

The config loader imports the tasks, so they import torch and the metric libraries only where they use them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from trials.errors import InputError
from trials.spec import Affects, Goal, Role, Settings

IGNORED_LABEL = -100
# The column of `encode` that holds, as text, what a prediction is scored against.
REFERENCE = "reference"


@dataclass(frozen=True)
class Option:
    """Declares a config key, under `model`, `data` or `training`, that only some tasks take."""

    key: str
    default: Any  # its type is the key's
    description: str
    affects: Affects = Affects.RESULTS | Affects.MEMORY
    bounds: dict[str, float] = field(default_factory=dict)  # by gt, ge, lt or le


class Task(ABC):
    roles: ClassVar[tuple[Role, ...]]
    # The first is the default objective. Every task has `loss`.
    metrics: ClassVar[dict[str, Goal]]
    options: ClassVar[tuple[Option, ...]] = ()
    # PEFT's name for the head, which LoRA then trains and saves whole.
    peft_task: ClassVar[str]

    def __init__(self, settings: Settings, tokenizer: Any, labels: list[str]) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.labels = labels

    @abstractmethod
    def encode(self, rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """Unpadded model inputs for rows given by role. It may depend only on the `data` settings."""

    @abstractmethod
    def load_model(self, source: str, **options: Any) -> Any:
        """The model with the task's head, from a hub name or a folder. `options` go to `from_pretrained`."""

    @abstractmethod
    def trainer_parts(self, model: Any) -> dict[str, Any]:
        """Trainer's keyword arguments, such as the collator and the metrics.

        It may also hold `trainer_class`, and as `args` a dict of defaults for the TrainingArguments.
        """

    def tokenize(self, *texts: list[str] | None, **options: Any) -> dict[str, list[Any]]:
        """Cut to `data.max_length`, and never empty: GPT-2 gives no token for an empty text."""
        options = {"max_length": self.settings["data.max_length"], "return_attention_mask": True} | options
        encoded = self.tokenizer(*texts, truncation=True, **options)
        fillers = {"input_ids": self.tokenizer.pad_token_id, "attention_mask": 1, "offset_mapping": (0, 0)}
        return {name: [row or [fillers.get(name, 0)] for row in rows] for name, rows in encoded.items()}

    def load_with_head(self, auto_class: Any, source: str, options: dict[str, Any]) -> Any:
        """A checkpoint's head for another number of labels is replaced, and nothing else is."""
        labels = {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: index for index, label in enumerate(self.labels)},
        }
        model, report = auto_class.from_pretrained(
            source, ignore_mismatched_sizes=True, output_loading_info=True, **labels | options
        )
        for name, *_ in sorted(report["mismatched_keys"]):
            if name.startswith(f"{model.base_model_prefix}."):
                raise InputError(
                    f"model.config changes the shape of {name}, whose pretrained weights would be lost. "
                    "Remove the key that does so, or choose a model of that shape"
                )
        return model


def logits_of(outputs: Any) -> Any:
    """A model may return more: a router's loss before the logits, and hidden states after them."""
    return next(each for each in outputs if each.ndim > 1) if isinstance(outputs, tuple) else outputs


def likeliest_label(outputs: Any, labels: Any) -> Any:
    return logits_of(outputs).argmax(-1)
