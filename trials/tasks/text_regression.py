"""One number for each text, or for each pair of texts."""

from typing import Any, ClassVar

import transformers

from trials.spec import Goal, Role
from trials.tasks.base import Task, logits_of

OUTPUT_NAME = "score"


class TextRegression(Task):
    roles = (Role("text", "text"), Role("text_pair", "text", required=False), Role("label", "number"))
    metrics: ClassVar[dict[str, Goal]] = {"pearson": "maximize", "spearman": "maximize", "loss": "minimize"}
    peft_task = "SEQ_CLS"

    def encode(self, rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return self.tokenize(rows["text"], rows.get("text_pair")) | {"labels": rows["label"]}

    def load_model(self, source: str, **options: Any) -> Any:
        head: dict[str, Any] = {
            "id2label": {0: OUTPUT_NAME},
            "label2id": {OUTPUT_NAME: 0},
            "problem_type": "regression",
        }
        return self.load_with_head(transformers.AutoModelForSequenceClassification, source, options | head)

    def trainer_parts(self, model: Any) -> dict[str, Any]:
        return {
            "data_collator": transformers.DataCollatorWithPadding(self.tokenizer),
            "preprocess_logits_for_metrics": lambda outputs, labels: logits_of(outputs)[:, 0].float(),
            "compute_metrics": lambda prediction: correlations(prediction.label_ids, prediction.predictions),
        }


def correlations(truth: Any, predicted: Any) -> dict[str, float]:
    """A constant has no correlation. It scores 0, so that the trial is still ranked."""
    import pandas

    table = pandas.DataFrame({"truth": truth, "predicted": predicted}, dtype=float)
    if (table.nunique() == 1).any():
        return {"pearson": 0.0, "spearman": 0.0}
    return {method: float(table.corr(method).iloc[0, 1]) for method in ("pearson", "spearman")}
