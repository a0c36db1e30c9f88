"""Remembers the variables and relative paths behind a resolved config, for a config made from it."""

import re
from typing import Any

from ruamel.yaml.scalarstring import PlainScalarString

from orchestrator.config.dotted_keys import map_values
from orchestrator.config.parsing.env_vars import literal_parts
from orchestrator.config.parsing.scalars import Scalar
from orchestrator.config.schema.sections import SHORT_FORMS
from orchestrator.config.uris import without_secrets
from trials.masking.names import MASK

# By a key of the resolved config, its value there and the user's text. The text is None if there was none.
Written = dict[str, tuple[Any, str | None]]

_DERIVED = ("output_dir", "mlflow.tracking_uri")  # Their defaults are paths too.
_PATH = re.compile(r"(sqlite:///)?/")
_LISTED = re.compile(r"parameters\.(.+)\.values\[\d+\]")


def written_forms(tree: dict[str, Any], resolved: dict[str, Any]) -> Written:
    """Pairs the tree, whose variables are not yet filled in, with the config that it has resolved to."""
    scalars = {_shortest(key): each for key, each in _leaves(tree).items() if isinstance(each, Scalar)}
    written: Written = {}
    for key, value in _leaves(resolved).items():
        scalar = scalars.get(_shortest(key))
        if scalar is None or scalar.is_null:
            written |= {key: (value, None)} if key in _DERIVED else {}
        elif scalar.text != value and _can_stand_for(scalar.text, value, key):
            written[key] = value, scalar.text
    return written


def as_written(config: dict[str, Any], written: Written) -> dict[str, Any]:
    """Returns the config with the user's text in place of each value that is still the same."""
    # A listed value may have moved, and a guess, a condition or `start_with` may repeat it.
    listed = [(found[1], *each) for key, each in written.items() if (found := _LISTED.fullmatch(key))]

    def restore(value: Any, key: str) -> Any:
        if key in written and written[key][0] == value:
            text = written[key][1]
            # In quotes, a number would become text, and a script's ~ would not be expanded.
            is_plain = not isinstance(value, str) or str(text).startswith("~")
            return PlainScalarString(text) if text and is_plain else text
        place = re.sub(r"(\.values)?\[\d+\]$|\.guess$", "", key)
        texts = (text for swept, same, text in listed if same == value and place.endswith(f".{swept}"))
        return next(texts, value)

    restored = map_values(restore, config)
    if restored["output_dir"] is None:
        del restored["output_dir"]
    return restored


def with_masked_values(written: Written, config: dict[str, Any]) -> Written:
    """Follows a config that has been masked further. A text that would give its secret away is left out."""
    values, kept = _leaves(config) if written else {}, dict(written)
    for key, (value, text) in written.items():
        if (now := values.get(key, value)) != value:
            kept[key] = now, text
            if text is not None and not _can_stand_for(text, now, key):
                del kept[key]
    return kept


def _can_stand_for(text: str, value: Any, key: str) -> bool:
    parts = literal_parts(text)
    if not isinstance(value, str):  # Ranges move, and in a list the text would need quotes.
        return parts != [text] and "[" not in key and not key.startswith("parameters.")
    if MASK in value:  # The secret must lie wholly in the variables, and not in a default.
        return ":-" not in text and all(part in value for part in parts)
    return (parts != [text] or bool(_PATH.match(value))) and without_secrets(text) == text


def _leaves(tree: dict[str, Any]) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    map_values(lambda value, key: leaves.setdefault(key, value), tree)
    return leaves


def _shortest(key: str) -> str:
    """Gives a key one spelling, whether its section or its list is written in full or in short."""
    key = re.sub(r"\.values(?=\[)|\[0\]", "", key)
    for section, name in SHORT_FORMS.items():
        key = re.sub(rf"^{re.escape(section)}\.{name}(?=$|\[)", section, key)
    return key
