"""Embeds texts with one tower, so that the two texts of a pair lie close together."""

import hashlib
from functools import partial
from typing import Any, ClassVar

import transformers

from trials.spec import Affects, Goal, Role
from trials.tasks.base import Option, Task

RECALL_AT = (1, 5, 10)


class DualEncoder(Task):
    roles = (Role("text", "text"), Role("text_pair", "text"))
    metrics: ClassVar[dict[str, Goal]] = {
        "accuracy": "maximize",
        **{f"recall@{k}": "maximize" for k in RECALL_AT},
        "loss": "minimize",
    }
    options = (
        Option("training.margin", 0.3, "The additive margin on matching pairs.", Affects.RESULTS, {"ge": 0}),
        Option("training.similarity_scale", 20.0, "Multiplies the similarities.", Affects.RESULTS, {"gt": 0}),
    )
    peft_task = "FEATURE_EXTRACTION"

    def encode(self, rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        encoded: dict[str, list[Any]] = {}
        for role in self.roles:
            side = self.tokenize(rows[role.name], return_token_type_ids=False)
            side["key"] = [text_key(text) for text in rows[role.name]]
            encoded |= {f"{role.name}_{name}": column for name, column in side.items()}
        return encoded

    def load_model(self, source: str, **options: Any) -> Any:
        config = transformers.AutoConfig.from_pretrained(source, revision=options.get("revision", "main"))
        # Of a model such as T5, this takes the encoder alone.
        is_known = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        auto_class = transformers.AutoModelForTextEncoding if is_known else transformers.AutoModel
        return auto_class.from_pretrained(source, **options)

    def trainer_parts(self, model: Any) -> dict[str, Any]:
        from trials.tasks.retrieval import MarginSoftmax
        from trials.tasks.trainers.contrastive import ContrastiveTrainer, collate_pairs

        softmax = MarginSoftmax(self.settings["training.margin"], self.settings["training.similarity_scale"])
        return {
            "trainer_class": ContrastiveTrainer,
            "softmax": softmax,
            "data_collator": partial(collate_pairs, self.tokenizer.pad_token_id),
            "compute_metrics": partial(_scores, softmax),
            "args": {"remove_unused_columns": False},
        }


def text_key(text: str) -> int:
    """Tells repeated texts from different ones. It is positive, and fits in 64 bits."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def _scores(softmax: Any, prediction: Any) -> dict[str, float]:
    from trials.tasks.retrieval import search

    texts, pairs = prediction.predictions
    ranks, losses = search(softmax, texts, pairs, prediction.label_ids)
    recalls = {f"recall@{k}": float((ranks <= k).double().mean()) for k in RECALL_AT}
    return {"accuracy": recalls["recall@1"], **recalls, "loss": float(losses.mean())}
