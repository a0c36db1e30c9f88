"""Keeps text such as `</s>` from being read as a special token, for the models that would fail on it."""

import re
from collections.abc import Iterable
from typing import Any

# This key of a tokenizer's config is saved with it, so each model reads texts as it did in training.
AS_TEXT = "special_tokens_as_text"
_STRUCTURAL = ("bos_token", "eos_token", "pad_token", "cls_token", "sep_token")


def counts_end_tokens(model: Any) -> bool:
    """Returns whether all rows of a batch need as many end tokens, as for BART's and T5's classifiers."""
    is_classifier = type(model).__name__.endswith("ForSequenceClassification")
    return is_classifier and getattr(model.config, "is_encoder_decoder", False)


def encode_texts(tokenizer: Any, texts: dict[str, list[str]], **options: Any) -> dict[str, list[Any]]:
    """Tokenizes columns. Only rows with such text are redone, so others keep markers like `<mask>`."""
    encoded = dict(tokenizer(**texts, **options))
    if not (tokens := _read_as_text(tokenizer)):
        return encoded
    pattern = re.compile("|".join(map(re.escape, tokens)))
    for at, row in enumerate(zip(*texts.values(), strict=True)):
        if any(map(pattern.search, row)):
            alone = {name: [text] for name, text in zip(texts, row, strict=True)}
            for name, values in _spelled_out(tokenizer, alone, tokens, options).items():
                encoded[name][at] = values
    return encoded


def as_text_notices(tokenizer: Any, cells: Iterable[Any]) -> list[str]:
    """Names such a token in the cells, since rows that were joined with `[SEP]` mean it as one."""
    text = "\n".join(map(str, cells))
    return [
        f"{token} in a row is read as plain text, which `predict` does and a plain tokenizer does not. "
        "If it is meant as the token, set model.tokenizer.split_special_tokens: false"
        for token in _read_as_text(tokenizer)
        if token in text
    ][:1]


def _read_as_text(tokenizer: Any) -> list[str]:
    tokens = [str(token) for name in _STRUCTURAL if (token := getattr(tokenizer, name))]
    return tokens if tokenizer.init_kwargs.get(AS_TEXT) else []


def _spelled_out(
    tokenizer: Any, row: dict[str, list[str]], tokens: list[str], options: Any
) -> dict[str, Any]:
    batch = tokenizer(**row, **options, split_special_tokens=True)
    encoded = {name: values for name, (values,) in batch.items()}
    if tokenizer.is_fast and tokenizer.unk_token_id is not None:
        # A vocabulary that has the token as an ordinary piece yields it all the same.
        special = tokenizer.convert_tokens_to_ids(tokens)
        encoded["input_ids"] = [
            tokenizer.unk_token_id if token in special and text is not None else token
            for token, text in zip(encoded["input_ids"], batch.sequence_ids(0), strict=True)
        ]
    return encoded
