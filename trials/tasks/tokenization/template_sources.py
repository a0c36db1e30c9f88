"""Reads the template that `model.chat_template` names: the built-in one, a file, or another model's."""

import hashlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo

from trials.errors import SettingError

KEY = "model.chat_template"
BUILT_IN = "plain"
CHOICES = f"Set {KEY} to {BUILT_IN}, which suits any vocabulary, to a .jinja file, or to a model that has one"
# The space after "Assistant:" belongs to the answer, since most tokenizers join it to the next word.
_PLAIN = r"""{%- for message in messages %}
    {{- message.role | capitalize + ': ' + message.content | trim }}
    {{- eos_token + '\n' if message.role == 'assistant' else '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:' }}
{%- endif %}"""


def _located(text: str, info: ValidationInfo) -> str:
    """Makes a path absolute, from the config's folder. A name stays as it is."""
    path = Path(os.path.normpath(Path(str(info.context), os.path.expanduser(text))))  # noqa: PTH111
    if text != BUILT_IN and path.exists():
        return str(path)
    if text.startswith((".", "/", "~")) or text.endswith((".jinja", ".j2")) or text.count("/") > 1:
        raise ValueError(f"{path} does not exist")
    return text


TemplateSource = Annotated[str, AfterValidator(_located)]


def read_template(source: str, tokenizer: Any) -> str | dict[str, str]:
    """Returns the template for a tokenizer. Some models have several, by name."""
    if source == BUILT_IN:
        adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        return "{{- bos_token }}\n" * adds_bos + _PLAIN
    if not Path(source).is_file():
        return _of_model(source)
    try:
        return Path(source).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SettingError(KEY, f"cannot read {source}: {error}. Save it as UTF-8") from None


@cache  # A sweep asks again for each trial.
def path_or_fingerprint(source: str) -> str:
    """Hashes a Hub model's template, which may change under its name."""
    if source == BUILT_IN or Path(source).is_absolute():
        return source
    return hashlib.sha256(json.dumps(_of_model(source), sort_keys=True).encode()).hexdigest()[:16]


def _of_model(name: str) -> str | dict[str, str]:
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise SettingError(KEY, f"cannot load a tokenizer from {name}: {cause}. {CHOICES}") from None
    if not tokenizer.chat_template:
        raise SettingError(KEY, f"{name} has no chat template. {CHOICES}")
    return tokenizer.chat_template
