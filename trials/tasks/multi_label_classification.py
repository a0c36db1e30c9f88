"""Predicts any number of labels for each text, or for each pair of texts."""

from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

import numpy

from trials.errors import InputError, SettingError
from trials.spec import Affects, Role, Settings
from trials.tasks.base import Option, logits_of
from trials.tasks.heads.base import DECIMALS, TEXTS, Columns, Head, Result
from trials.tasks.metrics.base import Metric
from trials.tasks.metrics.label_sets import MACRO_F1, MICRO_F1
from trials.tasks.metrics.losses import LOSS, UNKNOWN_LABEL_LOSS
from trials.tasks.text_classification import CLASS_WEIGHTS, SequenceTask, has_one_output

PROBLEM_TYPE = "multi_label_classification"
THRESHOLD = Option(
    "data.threshold",
    0.5,
    "A label is predicted if its probability is at least this.",
    Affects.RESULTS,
    {"gt": 0, "lt": 1},
    is_per_model=True,
)


class MultiLabelHead(Head):
    result_names = ("labels", "scores")

    def __init__(self, task: Any, model: Any) -> None:
        super().__init__(task, model)
        if model.config.problem_type not in (None, PROBLEM_TYPE):
            raise InputError(
                f"--task: this model was trained for {model.config.problem_type}, so its outputs are not "
                "the probabilities of separate labels. Remove --task"
            )

    def results(self, outputs: Any, examples: list[dict[str, Any]]) -> list[Result]:
        names, scores = self.task.labels, outputs.sigmoid().numpy()
        return [
            {
                "labels": [names[at] for at in chosen],
                "scores": {name: round(score, DECIMALS) for name, score in zip(names, row, strict=True)},
            }
            for chosen, row in zip(self.task.chosen(scores), scores.tolist(), strict=True)
        ]


class MultiLabelClassification(SequenceTask):
    roles = (*TEXTS, Role("labels", "classes"))
    metrics: ClassVar[dict[str, Metric]] = {"micro_f1": MICRO_F1, "macro_f1": MACRO_F1, "loss": LOSS}
    head = MultiLabelHead
    options = (CLASS_WEIGHTS, THRESHOLD)

    @classmethod
    def recognises(cls, architecture: str, config: dict[str, Any]) -> bool:
        """Takes any classifier, whose head is then kept. `predict` asks the tasks with one answer first."""
        is_regressor = has_one_output(config) and config.get("problem_type") != PROBLEM_TYPE
        return architecture.endswith("ForSequenceClassification") and not is_regressor

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        if settings.get("training.label_smoothing_factor"):
            problem = "Trainer does not smooth the labels of a multi-label classifier. Remove it"
            raise SettingError("training.label_smoothing_factor", problem)

    def encode(self, rows: Columns) -> Columns:
        return self.encode_split(rows, self.labels)

    def encode_split(self, rows: Columns, labels: list[str]) -> Columns:
        """Gives each row a 0 or a 1 for each of the model's labels, and then for any that the model lacks."""
        columns = {name: at for at, name in enumerate(dict.fromkeys([*self.labels, *labels]))}
        targets = numpy.zeros((len(rows["labels"]), len(columns)), int)
        for target, ids in zip(targets, rows["labels"], strict=True):
            target[[columns[labels[at]] for at in ids]] = 1
        return self.tokenize(rows["text"], rows.get("text_pair")) | {"labels": targets.tolist()}

    def load_model(self, source: str, **options: Any) -> Any:
        return super().load_model(source, problem_type=PROBLEM_TYPE, **options)

    def trainer_keywords(self, model: Any) -> dict[str, Any]:
        from trials.tasks.trainers.padding import pad_multi_label_rows
        from trials.tasks.trainers.weighted import WeightedLabelsTrainer

        return super().trainer_keywords(model) | {
            "data_collator": partial(pad_multi_label_rows, self.tokenizer),
            "preprocess_logits_for_metrics": lambda outputs, labels: logits_of(outputs).float().sigmoid(),
            **self.weighted_by(WeightedLabelsTrainer),
        }

    def chosen(self, scores: numpy.ndarray) -> list[list[int]]:
        """Returns the ids of each row's predicted labels, the likeliest first."""
        threshold = self.settings[THRESHOLD.key]
        return [
            sorted(numpy.flatnonzero(row >= threshold).tolist(), key=row.item, reverse=True) for row in scores
        ]

    def decode_evaluation(self, prediction: Any) -> tuple[Any, ...]:
        answers = [numpy.flatnonzero(row).tolist() for row in prediction.label_ids]
        return answers, self.chosen(prediction.predictions)

    def decode_results(self, rows: Columns, results: Iterable[Result]) -> tuple[Any, ...]:
        ids = {label: at for at, label in enumerate(self.labels)}
        predicted = [[ids.setdefault(label, len(ids)) for label in each["labels"]] for each in results]
        return rows["labels"], predicted

    def example_losses(self, model: Any, batch: dict[str, Any]) -> list[tuple[float, int]]:
        """A model never gives a label that is newer than it is, which costs it only where that is true."""
        from torch.nn.functional import binary_cross_entropy_with_logits

        known, unknown = batch.pop("labels").tensor_split([len(self.labels)], dim=1)
        losses = binary_cross_entropy_with_logits(model(**batch).logits.float(), known, reduction="none")
        totals = losses.sum(dim=1) + unknown.sum(dim=1) * UNKNOWN_LABEL_LOSS
        return [(total, len(self.labels)) for total in totals.tolist()]
