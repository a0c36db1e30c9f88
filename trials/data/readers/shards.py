"""Lists the files that a path, a folder or a glob stands for."""

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from trials.data.errors import excerpt
from trials.data.table import Origin

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", *JSON_SUFFIXES, *CONLL_SUFFIXES)
WILDCARD = re.compile(r"[*?[]")
# Spark and `save_to_disk` leave these beside their shards, and people the rest.
NOT_DATA = re.compile(r"[._].*|(dataset_infos?|dataset_dict|state)\.json|(readme|licen[cs]e)\b.*", re.I)
SPLIT_WORDS = {"train": "train(ing)?", "validation": "dev|val|valid|validation", "test": "test"}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def fixed_part(text: str) -> Path:
    """Returns the path if it exists, and else the deepest folder above it that does."""
    return next(path for path in (Path(text), *Path(text).parents) if path.exists())


def matches(text: str) -> list[Path]:
    """Returns the path if it exists, and else what it matches as a glob, with part-2 before part-10."""
    path, root = Path(text), fixed_part(text)
    return [path] if path == root else _glob(root, str(path.relative_to(root)))


def list_shards(origin: Origin, entries: Sequence[str], warnings: list[str]) -> list[Path]:
    """Returns the files of one split, in the order in which they are read."""
    shards: dict[Path, Path] = {}
    for entry in entries:
        for path in _files_of(Origin(entry, origin.key), warnings):
            if (real := path.resolve()) in shards:
                problem = f"this file would be read twice, first as {shards[real]}. Give it once."
                raise origin.error(problem, str(path))
            shards[real] = path
    return list(shards.values())


def _files_of(entry: Origin, warnings: list[str]) -> list[Path]:
    path = Path(entry.name)
    if not path.is_dir() and (path.exists() or not WILDCARD.search(entry.name)):
        return [path]
    root = fixed_part(entry.name)
    found = list(dict.fromkeys(file for match in matches(entry.name) for file in _files_in(match)))
    # A pattern that spells out a name's start, as _part-* does, means what it matches.
    if not NOT_DATA.fullmatch(path.name) or path.is_dir():
        found = [file for file in found if not any(map(NOT_DATA.fullmatch, file.relative_to(root).parts))]
    files = [file for file in found if _format(file)] or found
    files = [file for file in files if not file.is_file() or file.stat().st_size]
    if not files:
        raise entry.error(f"there is no data file here. Check {entry.key}.")
    if skipped := [str(file.relative_to(root)) for file in sorted(set(found) - set(files))]:
        warnings.append(f"{entry.name}: not read, being empty or of another format: {excerpt(skipped)}.")
    if len(splits := _split_names([file.relative_to(root) for file in files])) > 1:
        warnings.append(
            f"{entry.name}: it has files named for {' and '.join(splits)}, and all are read as one split. "
            f"If they are several, narrow {entry.key}."
        )
    if len({str(file).lower().removesuffix(".gz").removesuffix(_format(file)) for file in files}) < len(
        files
    ):
        warnings.append(
            f"{entry.name}: some files differ only in their extension, and all are read. "
            f"If they are copies, narrow {entry.key}."
        )
    return files


def _format(file: Path) -> str:
    return suffix if (suffix := suffix_of(file)) in DATA_SUFFIXES else ""


def _files_in(path: Path) -> Iterator[Path]:
    # A broken link is kept, so that it is reported as a missing file.
    return (each for each in (_glob(path, "**") if path.is_dir() else [path]) if not each.is_dir())


def _glob(root: Path, pattern: str) -> list[Path]:
    # Unlike Path.glob, this follows links to folders and leaves out hidden files.
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in sorted(names, key=_natural_order)]


def _natural_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _split_names(files: list[Path]) -> list[str]:
    names = " ".join(map(str, files)).lower()
    return [split for split, word in SPLIT_WORDS.items() if re.search(f"(?<![a-z])({word})(?![a-z])", names)]
