"""Predicts one tag for each word, such as its part of a named entity."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from trials.errors import InputError
from trials.spec import Role
from trials.tasks.base import Task
from trials.tasks.heads.base import Columns, Head, Result
from trials.tasks.metrics.base import REFERENCE, Metric
from trials.tasks.metrics.entities import ENTITY_METRICS, OUTSIDE
from trials.tasks.metrics.losses import IGNORED_LABEL, LOSS


class TaggingHead(Head):
    roles = (Role("tokens", "words"),)
    result_names = ("tags",)

    def encode(self, rows: Columns) -> Columns:
        return self.task.encode(rows | {"tags": [[0] * len(words) for words in rows["tokens"]]})

    def results(self, outputs: Any, examples: list[dict[str, Any]]) -> list[Result]:
        return [
            {"tags": self.task.word_tags(example[REFERENCE], predicted)}
            for example, predicted in zip(examples, outputs.argmax(-1).tolist(), strict=True)
        ]


class TokenClassification(Task):
    roles = (*TaggingHead.roles, Role("tags", "tags"))
    metrics: ClassVar[dict[str, Metric]] = {**ENTITY_METRICS, "loss": LOSS}
    head = TaggingHead
    auto_class = "AutoModelForTokenClassification"
    peft_task = "TOKEN_CLS"
    shares_max_length = True

    def encode(self, rows: Columns) -> Columns:
        if not self.tokenizer.is_fast:
            raise InputError("model.name: its tokenizer cannot map tokens to words. Choose another model")
        # The winner will read running text. Word by word, RoBERTa would lose the spaces.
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

    @classmethod
    def recognises(cls, architecture: str, config: dict[str, Any]) -> bool:
        return architecture.endswith("ForTokenClassification")

    def trainer_keywords(self, model: Any) -> dict[str, Any]:
        from trials.tasks.trainers.token_loss import TokenLossTrainer, token_collator

        return super().trainer_keywords(model) | {
            "trainer_class": TokenLossTrainer,
            "data_collator": token_collator(self.tokenizer),
            "args": {"label_names": ["labels"], "remove_unused_columns": False},
        }

    def decode_evaluation(self, prediction: Any) -> tuple[Any, ...]:
        from trials.tasks.trainers.token_loss import as_texts

        references = as_texts(prediction.label_ids)
        answers = [[self.labels[tag] for tag in json.loads(reference)[0]] for reference in references]
        return answers, list(map(self.word_tags, references, prediction.predictions))

    def decode_results(self, rows: Columns, results: Iterable[Result]) -> tuple[Any, ...]:
        answers = [[self.labels[tag] for tag in tags] for tags in rows["tags"]]
        return answers, [result["tags"] for result in results]

    def word_tags(self, reference: str, token_tags: Any) -> list[str]:
        """Returns each word's predicted tag. A word that the model never saw is outside every entity."""
        _, positions = json.loads(reference)
        return [OUTSIDE if position is None else self.labels[token_tags[position]] for position in positions]


def _first_tokens(words: Sequence[str], spans: Sequence[tuple[int, int]]) -> list[int | None]:
    """Finds each word's first token, or None if the word was truncated or the tokenizer drops it."""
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
