"""Embeds texts with one tower, so that the two texts of a pair lie close together."""

import hashlib
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

import numpy

from trials.spec import Affects, Role
from trials.tasks.base import Option, Task
from trials.tasks.heads.base import DECIMALS, Columns, Head, Result
from trials.tasks.metrics.base import Metric


def _recall_at(k: int) -> Metric:
    return Metric("maximize", lambda ranks, losses: ranks <= k)


class EmbeddingHead(Head):
    result_names = ("embedding", "pair_embedding", "similarity")  # A pair has the last two as well.

    def encode(self, rows: Columns) -> Columns:
        return self.task.tokenize(rows["text"] + rows.get("text_pair", []), return_token_type_ids=False)

    def forward(self, examples: list[dict[str, Any]]) -> Any:
        from trials.tasks.trainers.contrastive import embed

        return embed(self.model, **self.pad(examples))

    def results(self, outputs: Any, examples: list[dict[str, Any]]) -> list[Result]:
        return [{"embedding": vector} for vector in outputs.double().round(decimals=DECIMALS).tolist()]

    def combine(self, results: list[Result]) -> Result:
        if len(results) == 1:
            return results[0]
        text, pair = (result["embedding"] for result in results)
        similarity = round(sum(one * other for one, other in zip(text, pair, strict=True)), DECIMALS)
        return {"embedding": text, "pair_embedding": pair, "similarity": similarity}


class DualEncoder(Task):
    roles = (Role("text", "text"), Role("text_pair", "text"))
    metrics: ClassVar[dict[str, Metric]] = {
        "accuracy": _recall_at(1),
        **{f"recall@{k}": _recall_at(k) for k in (1, 5, 10)},
        "loss": Metric("minimize", lambda ranks, losses: losses),
    }
    head = EmbeddingHead
    auto_class = "AutoModel"
    peft_task = "FEATURE_EXTRACTION"
    options = (
        Option("training.margin", 0.3, "The additive margin on matching pairs.", Affects.RESULTS, {"ge": 0}),
        Option("training.similarity_scale", 20.0, "Multiplies the similarities.", Affects.RESULTS, {"gt": 0}),
    )
    # The other pairs of a batch are the negatives, so larger ones teach more.
    usual_space: ClassVar[dict[str, Any]] = Task.usual_space | {"training.batch_size": [32, 64, 128]}
    ignored_arguments: ClassVar[dict[str, str]] = {"label_smoothing_factor": "a dual encoder"}

    def encode(self, rows: Columns) -> Columns:
        encoded: Columns = {}
        for role in self.roles:
            side = self.tokenize(rows[role.name], return_token_type_ids=False)
            side["key"] = [_text_key(text) for text in rows[role.name]]
            encoded |= {f"{role.name}_{name}": column for name, column in side.items()}
        return encoded

    @classmethod
    def recognises(cls, architecture: str, config: dict[str, Any]) -> bool:
        # These give only embeddings.
        return architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining"))

    @classmethod
    def from_pretrained(cls, source: str, **options: Any) -> Any:
        import transformers

        chosen = {name: options[name] for name in ("revision", "trust_remote_code") if name in options}
        config = transformers.AutoConfig.from_pretrained(source, **chosen)
        # Of a model such as T5, this takes the encoder alone.
        has_own_code = chosen.get("trust_remote_code") and "AutoModel" in getattr(config, "auto_map", {})
        is_known = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING and not has_own_code
        load = transformers.AutoModelForTextEncoding.from_pretrained if is_known else super().from_pretrained
        loaded = load(source, **options)
        if options.get("output_loading_info"):  # The pooler is never used, so it need not have been saved.
            loaded[1]["missing_keys"] = [key for key in loaded[1]["missing_keys"] if "pooler." not in key]
        return loaded

    def trainer_keywords(self, model: Any) -> dict[str, Any]:
        from trials.tasks.trainers.contrastive import ContrastiveTrainer, collate_pairs

        return {
            "trainer_class": ContrastiveTrainer,
            "softmax": self._softmax(),
            "data_collator": partial(collate_pairs, self.tokenizer.pad_token_id),
            "args": {"remove_unused_columns": False},
        }

    def decode_evaluation(self, prediction: Any) -> tuple[Any, ...]:
        return self._search(*prediction.predictions, prediction.label_ids)

    def decode_results(self, rows: Columns, results: Iterable[Result]) -> tuple[Any, ...]:
        vectors = [numpy.array([each["embedding"], each["pair_embedding"]], "float32") for each in results]
        keys = numpy.column_stack([list(map(_text_key, rows[role.name])) for role in self.roles])
        return self._search(*numpy.stack(vectors, axis=1), keys)

    def _softmax(self) -> Any:
        from trials.tasks.metrics.retrieval import MarginSoftmax

        return MarginSoftmax(self.settings["training.margin"], self.settings["training.similarity_scale"])

    def _search(self, *texts_pairs_and_keys: Any) -> tuple[Any, ...]:
        """Returns the ranks and the losses, with a row for each pair and a column for each direction."""
        from trials.tasks.metrics.retrieval import search

        return tuple(each.T.numpy() for each in search(self._softmax(), *texts_pairs_and_keys))


def _text_key(text: str) -> int:
    """Tells repeated texts from different ones. It is positive, and fits in 64 bits."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
