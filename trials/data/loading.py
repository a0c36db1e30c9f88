"""Turns a data source into checked splits on disk."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from trials.data.arrow_writer import SplitWriter
from trials.data.columns import ColumnFinder
from trials.data.errors import excerpt
from trials.data.holdout import InputHasher, is_held_out, shared_rows
from trials.data.labels import Labels
from trials.data.sources import SPLITS, open_tables
from trials.data.table import Table
from trials.data.validation import RowChecker
from trials.errors import SettingError
from trials.spec import DataSource, Role, Splits

if TYPE_CHECKING:
    from datasets import Dataset

FINGERPRINT_DIGITS = 16
# Not `data.seed`: a new seed would hold out rows that an earlier model has trained on.
TEST_SEED = "test"


def load_splits(source: DataSource, roles: Sequence[Role], directory: Path) -> Splits:
    """Checks the source, and writes its splits under `directory`. Bad data raises `SettingError`."""
    warnings: list[str] = []
    tables = open_tables(source, ColumnFinder(roles, source.columns), warnings)
    roles = [role for role in roles if role.name in tables["train"].columns]
    checker, hasher = RowChecker(roles, source.decimal, warnings), InputHasher(roles, source.seed)
    labels = checker.labels
    fractions = {"test": source.test_fraction, "validation": source.validation_fraction}
    fractions = {split: fraction for split, fraction in fractions.items() if split not in tables}
    held_out = {split: fraction for split, fraction in fractions.items() if fraction}
    test_hasher = InputHasher(roles, TEST_SEED)

    def split_of(training_row: Sequence[Any], input_hash: int) -> str:
        if "test" in held_out and is_held_out(test_hasher(training_row), held_out["test"]):
            return "test"
        return "validation" if is_held_out(input_hash, held_out.get("validation", 0)) else "train"

    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory) as drafts, ExitStack() as files:
        writers = {
            split: files.enter_context(closing(SplitWriter(Path(drafts, split), roles, labels)))
            for split in SPLITS
            if split in tables or split in held_out
        }
        for split, table in tables.items():
            is_training = split == "train"
            for row in checker.rows(table, is_training):
                input_hash = hasher(row)
                writers[split_of(row, input_hash) if is_training else split].add(row, input_hash)
            if is_training:
                _check_label_count(table, roles, labels)
        for writer in writers.values():
            writer.finish()

        warnings += labels.lookalike_warnings()
        if held_out:
            _check_all_sides(tables["train"], writers, held_out)
            warnings += _held_out_label_warnings(labels, writers["train"])
        for split in list(tables)[1:]:
            warnings += _overlap_warnings(split, tables, writers, hasher)
        for split, writer in writers.items():
            writer.publish(_split_path(directory, split))

    rows = {split: len(writer) for split, writer in writers.items()}
    return Splits(
        str(directory.resolve()),
        rows,
        labels.names(),
        _fingerprint(roles, labels, writers),
        warnings,
        "test" in held_out,
    )


def open_split(splits: Splits, name: str) -> "Dataset":
    """One of the splits in `splits.rows`, memory-mapped."""
    from datasets import Dataset

    if name not in splits.rows:
        raise KeyError(name)
    return Dataset.from_file(str(_split_path(Path(splits.directory), name)))


def _split_path(directory: Path, split: str) -> Path:
    return directory / f"{split}.arrow"


def _check_label_count(train: Table, roles: Sequence[Role], labels: Labels) -> None:
    for role in roles:
        if role.kind in ("class", "tags") and len(labels.first_places) < 2:
            key = f"data.columns.{role.name}"
            raise SettingError(
                key,
                f"{train.origin.name}: training needs at least 2 labels, but column "
                f"{train.columns[role.name]!r} has only {excerpt(list(labels.first_places))}. "
                f"Add rows with another, or set {key} to the right column.",
            )


def _check_all_sides(train: Table, writers: dict[str, SplitWriter], held_out: dict[str, float]) -> None:
    total = sum(len(writers[split]) for split in ("train", *held_out))
    for split, fraction in reversed(held_out.items()):
        seed = ", change data.seed," if split == "validation" else ""
        for side, change in (("train", "Lower"), (split, "Raise")):
            if not len(writers[side]):
                raise SettingError(
                    f"data.{split}_fraction",
                    f"{train.origin.name}: holding out {fraction:g} of its {total:,} rows leaves no {side} "
                    f"rows. {change} data.{split}_fraction{seed} or give {split} data.",
                )


def _held_out_label_warnings(labels: Labels, train: SplitWriter) -> list[str]:
    lost = [label for label in labels.first_places if labels.provisional_id(label) not in train.label_ids]
    if not lost:
        return []
    return [
        f"{labels.first_places[lost[0]]}: every row with a label in {excerpt(lost)} was held out, "
        "so the model cannot learn it. Add rows, or change data.seed."
    ]


def _overlap_warnings(
    split: str, tables: dict[str, Table], writers: dict[str, SplitWriter], hasher: InputHasher
) -> list[str]:
    rows = writers[split]
    shared = shared_rows(rows.input_hashes, writers["train"].input_hashes)
    if not len(shared):
        return []
    example = " | ".join(hasher.inputs(rows.row(int(shared[0]))))
    return [
        f"{tables[split].origin.name}: the training data also has the text of {len(shared):,} of "
        f"these {len(rows):,} rows, such as {excerpt(example)}. {split.capitalize()} scores may be too good."
    ]


def _fingerprint(roles: Sequence[Role], labels: Labels, writers: dict[str, SplitWriter]) -> str:
    content = {
        "roles": [(role.name, role.kind) for role in roles],
        "labels": labels.names(),
        "splits": {split: writer.digest.hexdigest() for split, writer in writers.items()},
    }
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:FINGERPRINT_DIGITS]
