"""One class for each text, or for each pair of texts."""

from typing import Any, ClassVar

import transformers

from trials.spec import Goal, Role
from trials.tasks.base import Task


class TextClassification(Task):
    roles = (Role("text", "text"), Role("text_pair", "text", required=False), Role("label", "class"))
    metrics: ClassVar[dict[str, Goal]] = {"accuracy": "maximize", "macro_f1": "maximize", "loss": "minimize"}
    peft_task = "SEQ_CLS"

    def encode(self, rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        encoded = self.tokenizer(
            rows["text"], rows.get("text_pair"), truncation=True, max_length=self.settings["data.max_length"]
        )
        return {**encoded, "labels": rows["label"]}

    def load_model(self, source: str, **options: Any) -> Any:
        return transformers.AutoModelForSequenceClassification.from_pretrained(
            source,
            id2label=dict(enumerate(self.labels)),
            label2id={label: index for index, label in enumerate(self.labels)},
            problem_type="single_label_classification",
            ignore_mismatched_sizes=True,
            **options,
        )

    def trainer_parts(self, model: Any) -> dict[str, Any]:
        return {
            "data_collator": transformers.DataCollatorWithPadding(self.tokenizer),
            "preprocess_logits_for_metrics": _predicted_class,
            "compute_metrics": _scores,
        }


def _predicted_class(outputs: Any, labels: Any) -> Any:
    logits = outputs[0] if isinstance(outputs, tuple) else outputs
    return logits.argmax(-1)


def _scores(prediction: Any) -> dict[str, float]:
    from sklearn.metrics import accuracy_score, f1_score

    truth, predicted = prediction.label_ids, prediction.predictions
    return {
        "accuracy": accuracy_score(truth, predicted),
        "macro_f1": f1_score(truth, predicted, average="macro", zero_division=0),
    }
