"""Predicts one number for each text, or for each pair of texts."""

from functools import partial
from typing import Any, ClassVar

from trials.errors import InputError, SettingError
from trials.spec import Role, Settings
from trials.tasks.base import logits_of
from trials.tasks.heads.base import DECIMALS, TEXTS, Head, Result
from trials.tasks.metrics.base import Metric, paired
from trials.tasks.metrics.losses import LOSS
from trials.tasks.text_classification import SequenceTask, has_one_output


def _correlation(method: Any, pairs: Any) -> float:
    """Scores a constant, which has no correlation, as 0, so that the trial is still ranked."""
    import pandas

    table = pandas.DataFrame(pairs, dtype=float)
    return 0.0 if (table.nunique() == 1).any() else table.corr(method).iloc[0, 1]


class RegressionHead(Head):
    result_names = ("score",)

    def __init__(self, task: Any, model: Any) -> None:
        super().__init__(task, model)
        if model.config.num_labels != 1:
            raise InputError(
                f"--task: this model has {model.config.num_labels} outputs, and text-regression needs one. "
                "Write text-classification"
            )

    def results(self, outputs: Any, examples: list[dict[str, Any]]) -> list[Result]:
        return [{"score": float(f"{each:.{DECIMALS}g}")} for each in outputs[:, 0].tolist()]


class TextRegression(SequenceTask):
    roles = (*TEXTS, Role("label", "number"))
    metrics: ClassVar[dict[str, Metric]] = {
        "pearson": Metric("maximize", paired, partial(_correlation, "pearson")),
        "spearman": Metric("maximize", paired, partial(_correlation, "spearman")),
        "loss": LOSS,
    }
    head = RegressionHead

    @classmethod
    def recognises(cls, architecture: str, config: dict[str, Any]) -> bool:
        return architecture.endswith("ForSequenceClassification") and has_one_output(config)

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        if settings.get("training.label_smoothing_factor"):
            raise SettingError(
                "training.label_smoothing_factor", "regression has no classes to smooth. Remove it"
            )

    def load_model(self, source: str, **options: Any) -> Any:
        return self.load_with_head(source, ["score"], problem_type="regression", **options)

    def trainer_keywords(self, model: Any) -> dict[str, Any]:
        return super().trainer_keywords(model) | {
            "preprocess_logits_for_metrics": lambda outputs, labels: logits_of(outputs)[:, 0].float()
        }

    def example_losses(self, model: Any, batch: dict[str, Any]) -> list[tuple[float, int]]:
        labels = batch.pop("labels")
        return [(error**2, 1) for error in (model(**batch).logits[:, 0] - labels).tolist()]
