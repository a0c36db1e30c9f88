"""Masks the known secrets in the files that are saved with a model, before they are stored."""

import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from trials.masking import known
from trials.masking.names import MASK, Secrecy, is_plain, secrecy
from trials.masking.settings import map_named

MAX_TEXT_BYTES = 64 * 2**20
_ARGUMENTS = "training_args.bin"
# A vocabulary may have a password among its words, and the model needs it as it is.
_VOCABULARY = re.compile(r"tokenizer\.json|merges\.txt|.*vocab.*|.*\.tiktoken")


def mask_files(folder: Path) -> None:
    """Changes text files and Trainer's pickled arguments. Weights and other binary files stay as they are."""
    for path in list(folder.rglob("*")) if known.current().texts else ():
        if path.is_file() and not path.is_symlink() and not _VOCABULARY.fullmatch(path.name):
            (_mask_arguments if path.name == _ARGUMENTS else mask_text_file)(path)


def mask_text_file(path: Path) -> None:
    with path.open("rb") as file:
        if path.stat().st_size > MAX_TEXT_BYTES or b"\0" in file.read(4096):
            return
    secrets = known.current()
    with suppress(UnicodeDecodeError):
        text = path.read_bytes().decode()
        if any(secret in text for secret in secrets.texts):
            changed = _masked_json(text) if path.suffix == ".json" else None
            if (changed := changed or secrets.mask_distinct(text)) != text:
                path.unlink()  # It may be a hard link to one of the user's files.
                path.write_bytes(changed.encode())


def _masked_json(text: str) -> str | None:
    """Keeps the file valid, and also masks a secret that is a plain word or a number, under its key."""
    secrets = known.current()

    def mask(key: str, value: Any) -> Any:
        if str(value) in secrets.texts and secrecy(key, value) and not _may_be_a_setting(key, value):
            return MASK
        return secrets.mask_distinct(value) if isinstance(value, str) else value

    try:
        tree = json.loads(text)
    except ValueError:
        return None
    changed = json.dumps(map_named(mask, tree), indent=2)
    return text if changed == json.dumps(tree, indent=2) else changed + "\n"


def _may_be_a_setting(key: str, value: Any) -> bool:
    """A model's config may need its `token: first`, although the record masks it."""
    return secrecy(key, value) is Secrecy.POSSIBLE and is_plain(str(value))


def _mask_arguments(path: Path) -> None:
    """A pickle gives each text's length first, so it still loads with as many stars in a secret's place."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    changed = dict(entries)
    for name in (each for each in entries if each.endswith(".pkl")):
        for secret in (each.encode(errors="replace") for each in known.current().distinct):
            changed[name] = changed[name].replace(secret, b"*" * len(secret))
    if changed != entries:
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in changed.items():
                archive.writestr(name, content)
