"""Predicts one class for each text, or for each pair of texts."""

from typing import Any, ClassVar, Literal

import numpy
from pydantic import NonNegativeFloat

from trials.errors import SettingError
from trials.spec import Role, Settings
from trials.tasks.base import Option, Task
from trials.tasks.heads.base import DECIMALS, TEXTS, Columns, Head, Result
from trials.tasks.metrics import class_weights
from trials.tasks.metrics.base import Metric, paired
from trials.tasks.metrics.losses import LOSS

CLASS_WEIGHTS = Option(
    class_weights.KEY,
    None,
    "Weights of the labels in the training loss: balanced, or a mapping from label to weight.",
    annotation=Literal["balanced"] | dict[str, NonNegativeFloat] | None,
)


def _macro_f1(pairs: numpy.ndarray) -> float:
    """Averages over the classes that are true or predicted at least once, as scikit-learn does."""
    answers, predictions = pairs.T
    mentions = numpy.bincount(pairs.ravel())
    hits = numpy.bincount(answers[answers == predictions], minlength=len(mentions))
    return (2 * hits[mentions > 0] / mentions[mentions > 0]).mean()


class ClassificationHead(Head):
    result_names = ("label", "score")

    def results(self, outputs: Any, examples: list[dict[str, Any]]) -> list[Result]:
        config = self.model.config
        uses_sigmoid = config.problem_type == "multi_label_classification" or config.num_labels == 1
        scores, labels = (outputs.sigmoid() if uses_sigmoid else outputs.softmax(-1)).max(-1)
        return [
            {"label": config.id2label[label], "score": round(score, DECIMALS)}
            for label, score in zip(labels.tolist(), scores.tolist(), strict=True)
        ]


class SequenceTask(Task):
    """Holds what the tasks share that label a whole text, or a pair."""

    auto_class = "AutoModelForSequenceClassification"
    peft_task = "SEQ_CLS"

    def encode(self, rows: Columns) -> Columns:
        return self.tokenize(rows["text"], rows.get("text_pair")) | {"labels": rows["label"]}

    @classmethod
    def check_model(cls, config: Any, settings: Settings) -> None:
        if config.model_type == "xlnet":
            problem = "XLNet's head needs left padding, and this task pads on the right. Use a custom Trainer"
            raise SettingError("model.name", problem)

    @classmethod
    def check_labels(cls, labels: list[str], settings: Settings) -> None:
        if (weights := settings.get(CLASS_WEIGHTS.key)) and isinstance(weights, dict):
            class_weights.named_weights(weights, labels)

    def weighted_by(self, trainer_class: type) -> dict[str, Any]:
        """Returns the keywords of a WeightedTrainer, or none if the labels have no weights."""
        if not (weights := self.settings.get(CLASS_WEIGHTS.key)):
            return {}
        return {"trainer_class": trainer_class, "class_weights": weights, "labels": self.labels}


class TextClassification(SequenceTask):
    roles = (*TEXTS, Role("label", "class"))
    metrics: ClassVar[dict[str, Metric]] = {
        "accuracy": Metric("maximize", numpy.equal),
        "macro_f1": Metric("maximize", paired, _macro_f1),
        "loss": LOSS,
    }
    head = ClassificationHead
    options = (CLASS_WEIGHTS,)

    @classmethod
    def recognises(cls, architecture: str, config: dict[str, Any]) -> bool:
        return architecture.endswith("ForSequenceClassification") and not has_one_output(config)

    def load_model(self, source: str, **options: Any) -> Any:
        return super().load_model(source, problem_type="single_label_classification", **options)

    def trainer_keywords(self, model: Any) -> dict[str, Any]:
        from trials.tasks.trainers.weighted import WeightedClassTrainer

        return super().trainer_keywords(model) | self.weighted_by(WeightedClassTrainer)


def has_one_output(config: dict[str, Any]) -> bool:
    return len(config.get("id2label") or ()) == 1 or config.get("num_labels") == 1
