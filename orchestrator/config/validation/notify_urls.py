"""Reads the Apprise URLs under `notify`. No error quotes one, since any part of it may be a token."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.config.parsing.env_vars import substitute
from orchestrator.config.parsing.errors import ConfigErrors, SourceMap, UnreadableError
from orchestrator.config.parsing.scalars import Scalar
from orchestrator.config.parsing.yaml_tree import parse, read_text
from orchestrator.config.validation.overrides import apply_overrides

KEY = "notify"
MAX_URLS, MAX_URL_LENGTH = 20, 2000
_EXAMPLE = "slack://TOKEN_A/TOKEN_B/TOKEN_C or json://host/path"


def checked_urls(node: Any, errors: ConfigErrors) -> list[str]:
    """Returns the URLs of a node whose variables are filled in, and records what is wrong with them."""
    entries = _entries(node, errors)
    if len(entries) > MAX_URLS:
        errors.add(KEY, f"got {len(entries):,} URLs, but the most is {MAX_URLS}")
        return []
    for place, url in entries.items():
        if len(url) > MAX_URL_LENGTH:
            errors.add(place, f"a URL can have at most {MAX_URL_LENGTH:,} characters")
        elif not _is_known_to_apprise(url):
            problem = "Apprise cannot use this URL, which is not shown because it may hold a token"
            errors.add(place, f"{problem}. Write one such as {_EXAMPLE}, with all the parts of its service")
    return list(entries.values())


def peek_urls(path: Path, text: str | None, overrides: Sequence[str]) -> list[str]:
    """Returns the unchecked URLs of a config file or its text, whatever else is wrong with it."""
    try:
        tree, lines = parse(text or read_text(path, []))
    except UnreadableError:
        return []
    if not isinstance(tree, dict):
        return []
    errors = ConfigErrors(SourceMap(str(path), lines))
    tree = {KEY: tree.get(KEY, [])}
    apply_overrides(tree, [each for each in overrides if each.partition("=")[0].strip() == KEY], errors)
    entries = _entries(substitute(tree.get(KEY), KEY, errors), errors)
    return [url for url in entries.values() if len(url) <= MAX_URL_LENGTH][:MAX_URLS]


def _entries(node: Any, errors: ConfigErrors) -> dict[str, str]:
    """Returns each URL by its place. An empty one, as an unset `${URL:-}` gives, stands for none."""
    items = {f"{KEY}[{at}]": each for at, each in enumerate(node)} if isinstance(node, list) else {KEY: node}
    entries = {}
    for place, item in items.items():
        if isinstance(item, dict | list):
            errors.add(place, f"give one URL or a list of URLs, such as {_EXAMPLE}")
        elif isinstance(item, Scalar) and item.text.strip() and not errors.found_in(place):
            entries[place] = item.text.strip()
    return entries


def _is_known_to_apprise(url: str) -> bool:
    from apprise import Apprise

    logging.getLogger("apprise").disabled = True  # It quotes what it cannot parse.
    try:
        return Apprise().add(url)
    except Exception:  # Each service has a parser of its own.
        return False
