"""One class for each text, or for each pair of texts."""

from typing import Any, ClassVar

import transformers

from trials.spec import Goal, Role
from trials.tasks.base import Task, likeliest_label


class TextClassification(Task):
    roles = (Role("text", "text"), Role("text_pair", "text", required=False), Role("label", "class"))
    metrics: ClassVar[dict[str, Goal]] = {"accuracy": "maximize", "macro_f1": "maximize", "loss": "minimize"}
    peft_task = "SEQ_CLS"

    def encode(self, rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return self.tokenize(rows["text"], rows.get("text_pair")) | {"labels": rows["label"]}

    def load_model(self, source: str, **options: Any) -> Any:
        head = {"problem_type": "single_label_classification"}
        return self.load_with_head(transformers.AutoModelForSequenceClassification, source, options | head)

    def trainer_parts(self, model: Any) -> dict[str, Any]:
        return {
            "data_collator": transformers.DataCollatorWithPadding(self.tokenizer),
            "preprocess_logits_for_metrics": likeliest_label,
            "compute_metrics": _scores,
        }


def _scores(prediction: Any) -> dict[str, float]:
    from sklearn.metrics import accuracy_score, f1_score

    truth, predicted = prediction.label_ids, prediction.predictions
    return {
        "accuracy": accuracy_score(truth, predicted),
        "macro_f1": f1_score(truth, predicted, average="macro", zero_division=0),
    }
