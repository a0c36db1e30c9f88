"""What a built-in task provides."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from trials.spec import Goal, Role, Settings


class Task(ABC):
    roles: ClassVar[tuple[Role, ...]]
    # The first is the default objective. Every task has `loss`.
    metrics: ClassVar[dict[str, Goal]]
    # The config keys that only some tasks take.
    options: ClassVar[tuple[str, ...]] = ()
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
