"""How each task without generation reads rows and turns a pass into results."""

import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from trials.errors import InputError
from trials.inference.batcher import Item
from trials.inference.pipeline_batches import ignores_right_padding
from trials.prediction.model_info import InferenceOptions
from trials.spec import Settings
from trials.tasks import find_task
from trials.tasks.base import REFERENCE
from trials.tasks.entities import OUTSIDE

Result = dict[str, Any]
Columns = dict[str, list[Any]]
NOT_FINITE: Result = {"error": "the model's output is not a finite number"}
DECIMALS = 7  # about all that 32 bits hold of a number under 1


class Head(ABC):
    auto_class: ClassVar[Any]

    def __init__(self, model: Any, tokenizer: Any, usage: InferenceOptions) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.usage = usage
        # The task tokenises, so that rows are read exactly as they were in training.
        settings = Settings({"data": {"max_length": usage.max_length}})
        self.task = find_task(usage.task or "")(settings, tokenizer, [])

    @property
    def oom_count(self) -> int:
        """The shortages that it has survived within its passes."""
        return 0

    @classmethod
    def load(cls, folder: str, **options: Any) -> tuple[Any, dict[str, Any]]:
        """The model, and the report of its loading."""
        return cls.auto_class.from_pretrained(folder, output_loading_info=True, **options)

    @abstractmethod
    def pieces(self, rows: Columns) -> list[Item]:
        """One for each row. Any more are a second round over the rows."""

    @abstractmethod
    def run(self, contents: list[Any]) -> list[Result]:
        """One pass."""

    def combine(self, results: list[Result]) -> Result:
        """A row's result, from those of its pieces."""
        return results[0]

    def as_pieces(self, encoded: Columns) -> list[Item]:
        pads = ignores_right_padding(self.model, self.tokenizer)
        rows = (dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True))
        return [Item(row, length := len(row["input_ids"]), () if pads else length) for row in rows]

    def batch(self, contents: list[Any], side: str = "right") -> dict[str, torch.Tensor]:
        fillers = {"input_ids": self.tokenizer.pad_token_id or 0, "attention_mask": 0, "token_type_ids": 0}
        return {
            name: pad_sequence([torch.tensor(row[name]) for row in contents], True, filler, side).to(
                self.model.device
            )
            for name, filler in fillers.items()
            if name in contents[0]
        }

    def logits(self, contents: list[Any]) -> torch.Tensor:
        return self.model(**self.batch(contents)).logits.float().cpu()


class ClassificationHead(Head):
    auto_class = transformers.AutoModelForSequenceClassification

    def pieces(self, rows: Columns) -> list[Item]:
        return self.as_pieces(self.task.tokenize(rows["text"], rows.get("text_pair")))

    def run(self, contents: list[Any]) -> list[Result]:
        logits, config = self.logits(contents), self.model.config
        is_each_apart = config.problem_type == "multi_label_classification" or config.num_labels == 1
        scores, labels = (logits.sigmoid() if is_each_apart else logits.softmax(-1)).max(-1)
        results = [
            {"label": config.id2label[label], "score": round(score, DECIMALS)}
            for label, score in zip(labels.tolist(), scores.tolist(), strict=True)
        ]
        return _where_finite(results, logits)


class RegressionHead(ClassificationHead):
    def __init__(self, model: Any, tokenizer: Any, usage: InferenceOptions) -> None:
        super().__init__(model, tokenizer, usage)
        if model.config.num_labels != 1:
            raise InputError(
                f"--task: this model has {model.config.num_labels} outputs, and text-regression needs one. "
                "Write text-classification"
            )

    def run(self, contents: list[Any]) -> list[Result]:
        logits = self.logits(contents)
        return _where_finite(
            [{"score": float(f"{each:.{DECIMALS}g}")} for each in logits[:, 0].tolist()], logits
        )


class TaggingHead(Head):
    auto_class = transformers.AutoModelForTokenClassification

    def pieces(self, rows: Columns) -> list[Item]:
        return self.as_pieces(
            self.task.encode(rows | {"tags": [[0] * len(words) for words in rows["tokens"]]})
        )

    def run(self, contents: list[Any]) -> list[Result]:
        logits, names = self.logits(contents), self.model.config.id2label
        results = []
        for row, predicted in zip(contents, logits.argmax(-1).tolist(), strict=True):
            _, positions = json.loads(row[REFERENCE])
            results.append({"tags": [OUTSIDE if at is None else names[predicted[at]] for at in positions]})
        return _where_finite(results, logits)


class EmbeddingHead(Head):
    @classmethod
    def load(cls, folder: str, **options: Any) -> tuple[Any, dict[str, Any]]:
        task = find_task("dual-encoder")(Settings({}), None, [])
        model, report = task.load_model(folder, output_loading_info=True, **options)
        return model, {"missing_keys": [key for key in report["missing_keys"] if "pooler." not in key]}

    def pieces(self, rows: Columns) -> list[Item]:
        texts = rows["text"] + rows.get("text_pair", [])
        return self.as_pieces(self.task.tokenize(texts, return_token_type_ids=False))

    def run(self, contents: list[Any]) -> list[Result]:
        from trials.tasks.trainers.contrastive import embed  # it imports Trainer, which is slow

        vectors = embed(self.model, **self.batch(contents)).cpu().double().round(decimals=DECIMALS)
        return _where_finite([{"embedding": vector} for vector in vectors.tolist()], vectors)

    def combine(self, results: list[Result]) -> Result:
        if len(results) == 1:
            return results[0]
        text, pair = (result["embedding"] for result in results)
        similarity = round(sum(one * other for one, other in zip(text, pair, strict=True)), DECIMALS)
        return {"embedding": text, "pair_embedding": pair, "similarity": similarity}


def _where_finite(results: list[Result], outputs: torch.Tensor) -> list[Result]:
    are_finite = outputs.flatten(1).isfinite().all(1).tolist()
    return [
        result if is_finite else NOT_FINITE for result, is_finite in zip(results, are_finite, strict=True)
    ]
