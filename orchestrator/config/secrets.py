"""Finds a config's secrets, and compares configs that were stored without them."""

import os
import re
from pathlib import Path
from typing import Any

from orchestrator.config.dotted_keys import is_within, join, map_values
from orchestrator.config.parsing.env_vars import substitute
from orchestrator.config.parsing.errors import ConfigErrors
from orchestrator.config.swept_secrets import SweptMasks, without_checksums
from trials.masking import known
from trials.masking.known import Secrets
from trials.masking.names import MASK, is_wordlike, looks_random, secrecy
from trials.masking.settings import (
    doubtful_values,
    environment_secrets,
    find_secrets,
    map_named,
    masked,
    may_be_a_setting,
    occurring,
)

_SWEPT_VALUES = re.compile(r"parameters\.(.+)\.values")
# The first release masked these keys whatever they held, and these options of a URI.
_FIRST_RELEASES_KEY = re.compile(r"(?i)[._](password|secret|api_key)$|(\.|hf_|auth_|access_|api_)token$")
_FIRST_RELEASES_OPTION = re.compile(r"(?i)((?:password|passwd|pwd|token|secret)(?:=|%3D))(\\\*){3}")


def written_secrets(tree: dict[str, Any], folder: Path, errors: ConfigErrors) -> Secrets:
    """Returns the secrets of a config that is not checked yet, so that its errors cannot quote them."""
    filled = _texts(substitute(tree, "", errors.scratch()))
    _warn_of_masks(filled, errors)
    own, inherited = find_secrets(filled), environment_secrets(os.environ)
    # A name that the config spells out is a setting, whatever variable holds it too.
    public = occurring(filter(is_wordlike, inherited.texts - own.texts), repr(masked(_texts(tree), own)))
    # Masking a folder's name would break the stored paths, and others would give it away.
    paths = [each for name, each in os.environ.items() if each.startswith("/") and not secrecy(name, each)]
    names = (each for each in own.texts | inherited.texts if not looks_random(each))
    public |= occurring(names, " ".join([str(folder), *paths]))
    # Every config has the word mlflow, and it is many a database's password.
    return own | inherited | Secrets(public={*public, "mlflow"})


def _warn_of_masks(texts: dict[str, Any], errors: ConfigErrors) -> None:
    for key, value in doubtful_values(texts).items():
        if may_be_a_setting(key, value):
            effect = "it is masked like a secret, so --resume and retrain do not notice a change to it"
            errors.warn(key, f"{effect}. If it is a setting, give it another name")

    def check(key: str, text: str | None) -> None:
        """Finds a stored config that is run as it is. MLflow's password may come from the environment."""
        is_stored = text and MASK in text and not is_within(key, "mlflow")
        if is_stored and masked(str(text).replace(MASK, "some-secret"), Secrets(), key) == text:
            errors.warn(key, f"trials would get {MASK}, which is the mask of a secret. Put the secret back")

    map_named(check, texts)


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


def _texts(tree: dict[str, Any]) -> Any:
    return map_values(lambda node, _: node and node.text, tree)
