"""One tag for each word, such as its part of a named entity."""

import json
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, ClassVar

import transformers

from trials.errors import InputError
from trials.spec import Goal, Role
from trials.tasks.base import IGNORED_LABEL, REFERENCE, Task, likeliest_label
from trials.tasks.entities import OUTSIDE, entity_scores


class TokenClassification(Task):
    roles = (Role("tokens", "words"), Role("tags", "tags"))
    metrics: ClassVar[dict[str, Goal]] = {
        "f1": "maximize",
        "precision": "maximize",
        "recall": "maximize",
        "accuracy": "maximize",
        "loss": "minimize",
    }
    peft_task = "TOKEN_CLS"

    def encode(self, rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        if not self.tokenizer.is_fast:
            raise InputError("model.name: its tokenizer cannot map tokens to words. Choose another model")
        # As running text, which is what the winner will read. Word by word, RoBERTa would lose the spaces.
        texts = [" ".join(words) for words in rows["tokens"]]
        encoded = self.tokenize(texts, return_offsets_mapping=True, return_token_type_ids=False)
        encoded |= {"labels": [], REFERENCE: []}
        for words, tags, spans in zip(
            rows["tokens"], rows["tags"], encoded.pop("offset_mapping"), strict=True
        ):
            positions = _first_tokens(words, spans)
            tag_at = dict(zip(positions, tags, strict=True))
            encoded["labels"].append([tag_at.get(position, IGNORED_LABEL) for position in range(len(spans))])
            encoded[REFERENCE].append(json.dumps([tags, positions]))
        return encoded

    def load_model(self, source: str, **options: Any) -> Any:
        return self.load_with_head(transformers.AutoModelForTokenClassification, source, options)

    def trainer_parts(self, model: Any) -> dict[str, Any]:
        from trials.tasks.trainers.token_loss import TokenLossTrainer, token_collator

        return {
            "trainer_class": TokenLossTrainer,
            "data_collator": token_collator(self.tokenizer),
            "preprocess_logits_for_metrics": likeliest_label,
            "compute_metrics": self._scores,
            "args": {"remove_unused_columns": False},
        }

    def _scores(self, prediction: Any) -> dict[str, float]:
        from trials.tasks.trainers.token_loss import references_of

        return entity_scores(map(self._tag_names, references_of(prediction), prediction.predictions))

    def _tag_names(self, reference: str, predicted: Any) -> tuple[list[str], list[str]]:
        """True and predicted, for every word. One that the model never saw is predicted as outside."""
        tags, positions = json.loads(reference)
        return (
            [self.labels[tag] for tag in tags],
            [OUTSIDE if position is None else self.labels[predicted[position]] for position in positions],
        )


def _first_tokens(words: Sequence[str], spans: Sequence[tuple[int, int]]) -> list[int | None]:
    """Where each word's first token is. None if it was cut off, or the tokenizer drops its characters."""
    tokens = [position for position, (start, end) in enumerate(spans) if start < end]
    ends = [spans[position][1] for position in tokens]
    positions: list[int | None] = []
    start = 0
    for word in words:
        index = bisect_right(ends, start)
        has_token = bool(word) and index < len(tokens) and spans[tokens[index]][0] < start + len(word)
        positions.append(tokens[index] if has_token else None)
        start += len(word) + 1
    return positions
