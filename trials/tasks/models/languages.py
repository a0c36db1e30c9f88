"""Sets up the language tags of a multilingual translation model, such as NLLB, M2M100 or mBART."""

from collections.abc import Mapping
from typing import Any

from trials.errors import SettingError, suggestion
from trials.spec import Settings

LANGUAGES = ("src_lang", "tgt_lang")
_STARTS_WITH_THE_LAST_LABEL = ("mbart", "plbart")  # That is how these make the decoder's inputs.


def has_language_tags(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "set_tgt_lang_special_tokens")


def check_codes(tokenizer: Any, options: Mapping[str, Any]) -> None:
    """Refuses a language that has no tag, which NLLB would read as an unknown token or a word."""
    if not has_language_tags(tokenizer):
        return
    tags = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab()
    codes = [tag.strip("_") for tag in tags if not tag.startswith("<")]
    for key in LANGUAGES:
        if options.get(key) is not None and (code := str(options[key])).strip("_") not in codes:
            raise SettingError(
                f"model.tokenizer.{key}", f"the tokenizer has no language {code}. {suggestion(code, codes)}"
            )


def check_languages(tokenizer: Any, config: Any, settings: Settings) -> None:
    """Refuses languages that are missing, or that the generation settings contradict."""
    options = settings.get("model.tokenizer") or {}
    missing = [key for key in LANGUAGES if not options.get(key)]
    # A checkpoint for one pair names both, but a tokenizer's default source says nothing about the data.
    has_own_pair = len(missing) == len(LANGUAGES) and tokenizer.tgt_lang not in (None, tokenizer.src_lang)
    if missing and not has_own_pair:
        raise SettingError(
            "model.tokenizer" if options else "model.name",
            f"this model tags each text with its language, and is given no {' and no '.join(missing)}. "
            f"Set model.tokenizer: {{src_lang: ..., tgt_lang: ...}}, with codes such as {tokenizer.src_lang}",
        )
    for name, token in first_tokens(tokenizer, config).items():
        if (given := settings["model.generation"].get(name)) not in (None, token):
            raise SettingError(
                f"model.generation.{name}",
                f"{given} is not how targets in {tokenizer.tgt_lang} begin. Remove it: "
                "model.tokenizer.tgt_lang sets it",
            )


def first_tokens(tokenizer: Any, config: Any) -> dict[str, int | None]:
    """Returns the generation settings with which an output begins as the targets do in training."""
    if not (has_language_tags(tokenizer) and tokenizer.tgt_lang):
        return {}
    first, *_, last = tokenizer(text_target="")["input_ids"]
    start = {"decoder_start_token_id": last} if config.model_type in _STARTS_WITH_THE_LAST_LABEL else {}
    return {"forced_bos_token_id": None if first == tokenizer.eos_token_id else first, **start}
