"""Finds and masks the secrets in settings and in the environment."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from trials.masking.known import Secrets
from trials.masking.names import (
    MASK,
    Secrecy,
    has_checksum,
    is_plain,
    is_wordlike,
    looks_random,
    may_name_a_secret,
    secrecy,
)
from trials.masking.places import Span, secret_spans, uri_spans, with_masks
from trials.script_values import FLAG, in_command_line

Change = Callable[[str, Any], Any]

NOTIFY = "notify"
_SWEPT = re.compile(r"(parameters|search\.start_with)\.")
_PART_OF_A_SPACE = ("values", "guess")
_NAMES_A_URI = re.compile(r"(?i)ur[il]$|dsn$")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,30}://")
# These say where a sweep is and what it measures. A secret that is also one of them is none.
_IDENTITY = re.compile(r"name|task|output_dir|mlflow\.experiment|(metric|retrain)\..*")
_MAX_CACHED_LENGTH = 1000


def masked(tree: Any, secrets: Secrets, key: str = "") -> Any:
    """Returns the settings, or the value of `key`, with `***` in place of each secret."""

    def mask(name: str, value: Any) -> Any:
        if name == NOTIFY and isinstance(value, str):  # Apprise's tokens may be anywhere after the scheme.
            scheme = _SCHEME.match(value)
            return (scheme[0] if scheme else "") + MASK
        if has_checksum(value):
            return value
        if _is_secret(name, value):
            return MASK
        if not isinstance(value, str):
            return value
        text = value if _IDENTITY.fullmatch(name) else secrets.mask_distinct(value)
        return with_masks(text, spans) if (spans := _spans(name, text)) else text

    return map_named(mask, tree, key)


def find_secrets(tree: Any, key: str = "") -> Secrets:
    """Returns the secrets in the settings, each in the forms in which a message may quote it."""
    values: list[str] = []
    doubtful: set[str] = set()

    def note(name: str, value: Any) -> Any:
        if has_checksum(value):
            return value
        text = str(value)
        if name == NOTIFY:
            pieces = re.split(r"[/:@?&=#]", text)
            values.extend([text, text.partition("://")[2], *filter(looks_random, pieces)])
        elif _is_secret(name, value) and not _is_a_files_path(name, text):
            # A header's value begins with its scheme, and a private key has several lines.
            parts = [text.partition(" ")[2], *text.splitlines()]
            values.extend([text, *(part for part in parts if not is_plain(part))])
            if may_be_a_setting(name, value):
                doubtful.add(text)
        if isinstance(value, str):
            values.extend(text[start:end] for start, end in _spans(name, text))
        return value

    map_named(note, tree, key)
    found = known_values(values)
    if not (ordinary := found.texts.difference(found.distinct) | doubtful):
        return found
    shown = repr(masked(tree, Secrets(found.texts - ordinary), key))
    return Secrets(found.texts, occurring(ordinary, shown))


def occurring(secrets: Iterable[str], text: str) -> set[str]:
    """Returns those that the text holds. A plain word or number counts only where it stands alone."""
    held = (each for each in secrets if each in text)
    alone = r"(?<![^\W_]){}(?![^\W_])"
    return {each for each in held if not is_plain(each) or re.search(alone.format(re.escape(each)), text)}


def may_be_a_setting(key: str, value: Any) -> bool:
    """Says whether a value that is masked may well be no secret, as in `eot_token: end_of_turn`."""
    return secrecy(key, value) is Secrecy.POSSIBLE and is_wordlike(str(value))


def known_values(values: Iterable[str]) -> Secrets:
    return Secrets(form for value in values if value.strip(MASK) for form in _forms(value))


def environment_secrets(environment: Mapping[str, str]) -> Secrets:
    return find_secrets(dict(environment))


def doubtful_values(tree: Any) -> dict[str, Any]:
    """Returns by key the values that are masked although they may be ordinary settings."""
    found: dict[str, Any] = {}

    def note(name: str, value: Any) -> Any:
        if secrecy(name, value) is Secrecy.POSSIBLE and _is_secret(name, value):
            found[name] = value
        return value

    map_named(note, tree)
    return found


def map_named(change: Change, tree: Any, key: str = "") -> Any:
    """Returns a copy with `change(key, value)` in place of each single value.

    An item of a list has the list's key, and in a command line that of its flag.
    """
    if isinstance(tree, dict):
        is_space = key.startswith("parameters.")
        return {
            name: map_named(change, item, key if is_space and name in _PART_OF_A_SPACE else _join(key, name))
            for name, item in tree.items()
        }
    if not isinstance(tree, list):
        return change(key, tree)
    are_values = key == NOTIFY or _SWEPT.match(key) or may_name_a_secret(key.rpartition(".")[2])
    if not are_values and any(map(_is_option, tree)):
        items = in_command_line(lambda name, item: str(change(_join(key, name), item)), list(map(str, tree)))
        return [
            map_named(change, old, key) if isinstance(old, dict | list) else old if new == str(old) else new
            for old, new in zip(tree, items, strict=True)
        ]
    return [map_named(change, item, key) for item in tree]


def _is_option(item: Any) -> bool:
    return isinstance(item, str) and bool(FLAG.fullmatch(item) or re.match(r"[-+~\w.]++=[^=]", item))


def _is_secret(key: str, value: Any) -> bool:
    """A doubtful value that is swept is taken for an ordinary setting, unless it looks generated."""
    if (level := secrecy(key, value)) is Secrecy.POSSIBLE and _SWEPT.match(key):
        return looks_random(str(value))
    return bool(level)


def _is_a_files_path(key: str, text: str) -> bool:
    """GOOGLE_APPLICATION_CREDENTIALS names a file, which an error may have to name too."""
    return key.lower().endswith("credentials") and text.startswith("/")


def _spans(key: str, text: str) -> list[Span]:
    find = _cached_spans if len(text) <= _MAX_CACHED_LENGTH else _cached_spans.__wrapped__
    return find(key, text)


@lru_cache(4096)  # Each trial of a ledger repeats most of the settings.
def _cached_spans(key: str, text: str) -> list[Span]:
    return uri_spans(text) if _NAMES_A_URI.search(key) else secret_spans(text)


def _forms(value: str) -> Iterator[str]:
    for text in {value, unquote(value), " ".join(value.split())}:
        raw = text.encode(errors="replace")
        yield from (text, repr(text)[1:-1], repr(f'"{text}')[2:-1], repr(raw)[2:-1], ascii(text)[1:-1])
        yield from (json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1])
        yield from (quote(raw), quote(raw, safe=""), quote_plus(raw), shlex.quote(f" {text}")[2:-1])


def _join(outer: str, name: object) -> str:
    return f"{outer}.{name}" if outer and name != "" else outer or str(name)
