"""Defines what a built-in task provides.

The config loader imports the tasks, so they import torch and transformers only inside their methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy

from trials.errors import InputError
from trials.spec import Affects, Role, Settings
from trials.tasks.heads.base import Columns, Head, Result
from trials.tasks.metrics.base import Metric
from trials.tasks.metrics.losses import UNKNOWN_LABEL, cross_entropies
from trials.tasks.tokenization.special_tokens import encode_texts


@dataclass(frozen=True)
class Option:
    """Declares a config key, under `model`, `data` or `training`, that only some tasks take."""

    key: str
    default: Any  # Its type is the key's, unless `annotation` gives another.
    description: str
    affects: Affects = Affects.RESULTS | Affects.MEMORY
    bounds: dict[str, float] = field(default_factory=dict)  # The keys are gt, ge, lt or le.
    is_per_model: bool = False  # `retrain` scores each model with the `data` value that it trained with.
    annotation: Any = None  # A pydantic validator in it gets the config's folder as its context.


def log_range(low: float, high: float) -> dict[str, Any]:
    return {"min": low, "max": high, "log": True}


class Task(ABC):
    """Holds all that is particular to one kind of training, from its columns to its predictions.

    Args:
        settings: The trial's settings. In prediction, only the `data` settings that the model saved.
        tokenizer: The model's tokenizer.
        labels: The names of the classes or tags, by the model's id.
    """

    roles: ClassVar[tuple[Role, ...]]  # The answer comes last.
    metrics: ClassVar[dict[str, Metric]]  # The first is the default objective. Every task has `loss`.
    head: ClassVar[type[Head]]
    auto_class: ClassVar[str]  # It is named as in transformers.
    peft_task: ClassVar[str]  # It is PEFT's name for the head, which LoRA trains and saves whole.
    options: ClassVar[tuple[Option, ...]] = ()
    # `parameters: auto` sweeps these, written as in a config. The rates span tiny models and the largest.
    usual_space: ClassVar[dict[str, Any]] = {
        "training.learning_rate": log_range(3e-6, 5e-3),
        "training.batch_size": [16, 32, 64],
    }
    # With LoRA these are added, or take the place of those above. A steady alpha / rank keeps rates alike.
    usual_lora_space: ClassVar[dict[str, Any]] = {
        "training.learning_rate": log_range(1e-5, 1e-2),
        "model.lora.rank": [8, 16, 32],
        "model.lora.alpha": {"from": "model.lora.rank", "times": 2},
    }
    rate_factor: ClassVar[float] = 1  # It multiplies the rate that is usual for the model's size.
    ignored_arguments: ClassVar[dict[str, str]] = {}  # Training arguments map to what makes them idle.
    # A loss by token must cover the same tokens, so `retrain` gives two models the shorter `data.max_length`.
    shares_max_length: ClassVar[bool] = False
    # The head node then encodes every row before any trial, for `review_splits` and `example`.
    is_tokenized_ahead: ClassVar[bool] = False
    # `retrain` then runs the base model too, and gives both models' `example_losses` to `against_base`.
    is_scored_against_base: ClassVar[bool] = False

    def __init__(self, settings: Settings, tokenizer: Any, labels: list[str]) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.labels = labels
        self.new_weights: list[str] = []  # Loading a model lists those that its checkpoint lacked.
        self.notices: list[str] = []
        self.objective: str | None = None  # A trial sets it to the metric that ranks it.

    @abstractmethod
    def encode(self, rows: Columns) -> Columns:
        """Returns unpadded model inputs for rows given by role. It may read only the `data` settings."""

    def encode_split(self, rows: Columns, labels: list[str]) -> Columns:
        """Encodes rows whose classes or tags are indices into the data's `labels`, matching them by name."""
        if labels == self.labels:
            return self.encode(rows)
        own, answer = {label: at for at, label in enumerate(self.labels)}, self.roles[-1].name
        ids = numpy.array([own.get(label, UNKNOWN_LABEL) for label in labels])
        return self.encode({**rows, answer: [ids[cell].tolist() for cell in rows[answer]]})

    def encode_for_trials(self, rows: Columns, labels: list[str]) -> Columns:
        """Returns what trials share through a cache. `review_splits` takes any further columns out again."""
        return self.encode_split(rows, labels)

    def review_splits(self, splits: dict[str, Any]) -> dict[str, Any]:
        """Returns the Trainer's data sets from the cached ones. It may add notices, or raise SettingError."""
        return splits

    def example(self, rows: Iterable[dict[str, Any]]) -> list[tuple[str, str]]:
        """Returns one of the Trainer's rows for `validate` to show, as texts that each follow a label."""
        return []

    @classmethod
    def other_inputs(cls, settings: Settings) -> dict[str, str]:
        """Returns, by name, what else decides the results: an absolute path to freeze, or a fingerprint."""
        return {}

    @classmethod  # noqa: B027
    def prepare_tokenizer(cls, tokenizer: Any, settings: Settings) -> None:
        """Changes the base model's tokenizer. A trained model saves it, and is read with it as it is."""

    @classmethod
    def recognises(cls, architecture: str, config: dict[str, Any]) -> bool:
        """Says whether a checkpoint that no sweep saved, with this class and config.json, is of this task."""
        return False

    @classmethod  # noqa: B027
    def check_model(cls, config: Any, settings: Settings) -> None:
        """Raises SettingError, before any trial, if the task cannot train a model with this config."""

    @classmethod  # noqa: B027
    def check_tokenizer(cls, tokenizer: Any, config: Any, settings: Settings) -> None:
        """Raises SettingError, before any trial, if the tokenizer is not set up for the task."""

    @classmethod  # noqa: B027
    def check_settings(cls, settings: Settings) -> None:
        """Raises SettingError, before any trial, for settings that the task cannot follow with any model."""

    @classmethod  # noqa: B027
    def check_objective(cls, metric: str, swept: Iterable[str]) -> None:
        """Raises SettingError, before any trial, if the metric cannot rank trials over these keys."""

    @classmethod  # noqa: B027
    def check_labels(cls, labels: list[str], settings: Settings) -> None:
        """Raises SettingError, before any trial, for settings that do not fit the data's labels."""

    @classmethod
    def from_pretrained(cls, source: str, **options: Any) -> Any:
        """Loads a checkpoint as it was saved, from a Hub name or a folder."""
        import transformers

        return getattr(transformers, cls.auto_class).from_pretrained(source, **options)

    def load_model(self, source: str, **options: Any) -> Any:
        """Loads a checkpoint to train on. A head for another number of labels is replaced."""
        return self.load_with_head(source, self.labels, **options)

    def trainer_keywords(self, model: Any) -> dict[str, Any]:
        """Returns Trainer's keyword arguments, such as the collator.

        They may also hold `trainer_class`, `arguments_class`, and as `args` a dict of the latter's defaults.
        """
        from trials.tasks.trainers.padding import pad_rows
        from trials.tasks.trainers.task_trainer import TaskTrainer

        return {
            "trainer_class": TaskTrainer,
            "args": {"label_names": ["labels"]},  # Some models take them only through **kwargs.
            "data_collator": partial(pad_rows, self.tokenizer),
            "preprocess_logits_for_metrics": lambda outputs, labels: logits_of(outputs).argmax(-1),
        }

    def decode_evaluation(self, prediction: Any) -> tuple[Any, ...]:
        """Returns the arguments of the metrics' `statistics`, from a Trainer's EvalPrediction."""
        return prediction.label_ids, prediction.predictions

    def decode_results(self, rows: Columns, results: Iterable[Result]) -> tuple[Any, ...]:
        """Returns the same arguments from held-out rows and the head's results. Classes match by name."""
        answer, predicted = self.roles[-1], [result[self.head.result_names[0]] for result in results]
        if answer.kind == "class":
            ids = {label: index for index, label in enumerate(self.labels)}
            predicted = [ids.setdefault(label, len(ids)) for label in predicted]
        return rows[answer.name], predicted

    def example_losses(self, model: Any, batch: dict[str, Any]) -> list[tuple[float, int]]:
        """Returns the summed loss of each example in a collated batch, and its number of scored items."""
        labels = batch.pop("labels")
        return cross_entropies(model(**batch).logits, labels)

    def against_base(self, own: Any, base: Any) -> Any:
        """Returns the rows that the metrics aggregate."""
        return own

    @classmethod
    def comparable_losses(cls, challenger: Any, champion: Any) -> tuple[Any, Any]:
        """Returns two models' `example_losses` as `retrain` compares them. It may raise InputError."""
        champion = champion.copy()
        champion[:, 1] = challenger[:, 1]  # Another tokenizer splits the same text into more or fewer items.
        return challenger, champion

    def compute_metrics(self, prediction: Any) -> dict[str, float]:
        decoded = self.decode_evaluation(prediction)
        return {name: metric(*decoded) for name, metric in self.metrics.items() if metric.statistics}

    def tokenize(self, *texts: list[str] | None, **options: Any) -> Columns:
        """Truncates to `data.max_length`. No row is left empty, as GPT-2 would leave an empty text."""
        options = {"max_length": self.settings["data.max_length"], "return_attention_mask": True} | options
        columns = dict(
            zip(("text", "text_pair"), texts, strict=False), text_target=options.pop("text_target", None)
        )
        given = {name: column for name, column in columns.items() if column is not None}
        encoded = encode_texts(self.tokenizer, given, truncation=True, **options)
        fillers = {"input_ids": self.tokenizer.pad_token_id, "attention_mask": 1, "offset_mapping": (0, 0)}
        return {name: [row or [fillers.get(name, 0)] for row in rows] for name, rows in encoded.items()}

    def load_with_head(self, source: str, labels: list[str], **options: Any) -> Any:
        """Loads a model with an output for any labels, and refuses to replace any weights but the head's."""
        if labels:
            ids = {name: at for at, name in enumerate(labels)}
            options = {"id2label": dict(enumerate(labels)), "label2id": ids} | options
        model, report = self.from_pretrained(
            source, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
        mismatched = sorted(name for name, *_ in report["mismatched_keys"])
        for name in mismatched:
            if not labels or name.startswith(f"{model.base_model_prefix}."):
                raise InputError(
                    f"model.config changes the shape of {name}, whose pretrained weights would be lost. "
                    "Remove the key that does so, or choose a model of that shape"
                )
        new = {*report["missing_keys"], *mismatched}
        self.new_weights = [name for name, _ in model.named_parameters(remove_duplicate=False) if name in new]
        return model


def logits_of(outputs: Any) -> Any:
    """Picks the logits out, since a router's loss may come before them and hidden states after."""
    return next(each for each in outputs if each.ndim > 1) if isinstance(outputs, tuple) else outputs
