"""Finds a config's secrets, and compares configs that were stored without them."""

import os
import re
from typing import Any

from orchestrator.config.dotted_keys import is_within, join, map_values
from orchestrator.config.parsing.env_vars import substitute
from orchestrator.config.parsing.errors import ConfigErrors
from orchestrator.config.swept_secrets import SweptMasks, without_checksums
from trials.masking import known
from trials.masking.known import Secrets
from trials.masking.names import MASK
from trials.masking.settings import environment_secrets, find_secrets, masked

_SWEPT_VALUES = re.compile(r"parameters\.(.+)\.values")
# The first release masked these keys whatever they held, and these options of a URI.
_FIRST_RELEASES_KEY = re.compile(r"(?i)[._](password|secret|api_key)$|(\.|hf_|auth_|access_|api_)token$")
_FIRST_RELEASES_OPTION = re.compile(r"(?i)((?:password|passwd|pwd|token|secret)(?:=|%3D))(\\\*){3}")


def written_secrets(tree: dict[str, Any], pinned: dict[str, Any], errors: ConfigErrors) -> Secrets:
    """Returns the secrets of a config that is not checked yet, so that its errors cannot quote them."""
    texts = map_values(lambda node, _: node and node.text, substitute(tree | pinned, "", errors.scratch()))
    # Every config has this word, and it is many a database's password.
    found = find_secrets(texts) | environment_secrets(os.environ)
    return found | Secrets(public=["mlflow"])


def with_masks_of(stored: Any, today: Any, key: str = "") -> Any:
    """Returns today's masked config, with the stored value wherever only the masking differs.

    An earlier release stored some secrets in clear, and masked what is none, as in `/@me/`.
    """
    if isinstance(stored, dict) and isinstance(today, dict):
        return {name: with_masks_of(stored.get(name), each, join(key, name)) for name, each in today.items()}
    if isinstance(stored, list) and (swept := _SWEPT_VALUES.fullmatch(key)):
        shown = SweptMasks(known.current(), {swept[1]: stored}).values(swept[1], stored)
    else:
        shown = masked(stored, known.current(), key)
    # It also gave several swept values one mask, of which no checksum can be had.
    compared = without_checksums(today) if without_checksums(shown) == shown else today
    return stored if _is_same(key, shown, compared) else today


def _is_same(key: str, stored: Any, today: Any) -> bool:
    if isinstance(stored, list) and isinstance(today, list) and len(stored) == len(today):
        return all(_is_same(key, *pair) for pair in zip(stored, today, strict=True))
    if not isinstance(stored, str) or MASK not in stored or not isinstance(today, str) or stored == today:
        return type(stored) is type(today) and stored == today
    if stored == MASK:  # A swept value must be found again by its mask.
        return bool(_FIRST_RELEASES_KEY.search(key)) and not is_within(key, "parameters")
    # It masked a password up to the last @, and an option up to the next one.
    pattern = re.escape(stored).replace(re.escape(f":{MASK}@"), r":\S*@")
    return bool(re.fullmatch(_FIRST_RELEASES_OPTION.sub(r"\1[^&;\\s]*", pattern), today))
