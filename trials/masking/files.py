"""Masks the known secrets in the files that are saved with a model, before they are stored."""

import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from trials.masking import known
from trials.masking.known import MIN_LENGTH
from trials.masking.names import MASK, is_wordlike, secrecy
from trials.masking.places import secret_spans, with_masks
from trials.masking.settings import map_named, may_be_a_setting

MAX_TEXT_BYTES = 64 * 2**20
_ARGUMENTS = "training_args.bin"
_CODE = (".py", ".jinja")  # An assignment to a token there is part of the model.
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
    with suppress(UnicodeDecodeError):
        text = path.read_bytes().decode()
        if any(secret in text for secret in known.current().texts):
            changed = _masked_json(text) if path.suffix == ".json" else None
            if (changed := changed or _masked_text(text, path.suffix in _CODE)) != text:
                path.unlink()  # It may be a hard link to one of the user's files.
                path.write_bytes(changed.encode())


def _masked_text(text: str, is_code: bool = False) -> str:
    """A secret of plain words may be a label or a token too, so it is masked only by its place."""
    secrets = known.current()
    for secret in secrets.distinct:
        if secret in text and not is_wordlike(secret):
            text = text.replace(secret, MASK)
    left = {each for each in secrets.texts if len(each) >= MIN_LENGTH and each in text}
    if is_code or not left:
        return text

    def masked_line(line: str) -> str:
        spans = secret_spans(line) if any(each in line for each in left) else []
        return with_masks(line, (span for span in spans if line[slice(*span)] in left))

    return "".join(map(masked_line, text.splitlines(keepends=True)))


def _masked_json(text: str) -> str | None:
    """Keeps the file valid, and also masks a secret that is a plain word or a number, under its key."""
    secrets = known.current()

    def mask(key: str, value: Any) -> Any:
        if str(value) in secrets.texts and secrecy(key, value) and not may_be_a_setting(key, value):
            return MASK
        return _masked_text(value, "template" in key) if isinstance(value, str) else value

    try:
        tree = json.loads(text)
    except ValueError:
        return None
    changed = json.dumps(map_named(mask, tree), indent=2)
    return text if changed == json.dumps(tree, indent=2) else changed + "\n"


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
