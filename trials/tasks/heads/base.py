"""Defines how a task reads rows to predict, and turns a model's outputs into results."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from trials.spec import Role

Result = dict[str, Any]
Columns = dict[str, list[Any]]
TEXTS = (Role("text", "text"), Role("text_pair", "text", required=False))
NOT_FINITE: Result = {"error": "the model's output is not a finite number"}
DECIMALS = 7  # This is about all that 32 bits hold of a number under 1.


class Head(ABC):
    """Runs a saved model. By default it reads a text or a pair, and `results` gets the logits.

    Args:
        task: The model's Task, which tokenises rows exactly as it did in training.
        model: The model, on its device.
    """

    roles: ClassVar[tuple[Role, ...]] = TEXTS
    result_names: ClassVar[tuple[str, ...]]  # The first is the prediction that metrics score.
    generates: ClassVar[bool] = False

    def __init__(self, task: Any, model: Any) -> None:
        self.task = task
        self.model = model

    @property
    def oom_count(self) -> int:
        """Counts the out-of-memory errors that `forward` has recovered from."""
        return 0

    def encode(self, rows: Columns) -> Columns:
        """Returns an unpadded example for each row. Any more are a second round over the rows."""
        return self.task.tokenize(rows["text"], rows.get("text_pair"))

    def forward(self, examples: list[dict[str, Any]]) -> Any:
        """Runs one micro-batch, and returns a tensor with a row for each example."""
        return self.model(**self.pad(examples)).logits.float()

    @abstractmethod
    def results(self, outputs: Any, examples: list[dict[str, Any]]) -> list[Result]:
        """Returns a result for each row of the outputs of `forward`."""

    def combine(self, results: list[Result]) -> Result:
        """Returns a row's result, from those of its examples."""
        return results[0]

    def items(self, rows: Columns) -> list[Any]:
        """Returns the examples as the batcher's items. Unless padding is harmless, lengths are kept apart."""
        from trials.inference.batcher import Item
        from trials.inference.pipeline_batches import ignores_right_padding

        pads = ignores_right_padding(self.model, self.task.tokenizer)
        examples = examples_of(self.encode(rows))
        return [Item(each, length := len(each["input_ids"]), () if pads else length) for each in examples]

    def run(self, examples: list[dict[str, Any]]) -> list[Result]:
        outputs = self.forward(examples).cpu()
        checked = zip(self.results(outputs, examples), outputs.flatten(1).isfinite().all(1), strict=True)
        return [result if is_finite else NOT_FINITE for result, is_finite in checked]

    def pad(self, examples: list[dict[str, Any]], side: str = "right") -> dict[str, Any]:
        import torch

        fillers = {
            "input_ids": self.task.tokenizer.pad_token_id or 0,
            "attention_mask": 0,
            "token_type_ids": 0,
        }
        batch = {}
        for name in fillers.keys() & examples[0].keys():
            rows = [torch.tensor(example[name]) for example in examples]
            batch[name] = torch.nn.utils.rnn.pad_sequence(rows, True, fillers[name], side).to(
                self.model.device
            )
        return batch


def examples_of(columns: Columns) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
