"""Turns a data source into checked splits on disk."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from trials.data.arrow_writer import SplitWriter
from trials.data.columns import ColumnFinder
from trials.data.conversations.layouts import LayoutFinder, has_turns, layouts
from trials.data.errors import excerpt
from trials.data.holdout import InputHasher, commonest_count, is_held_out, shared_rows
from trials.data.labels.label_columns import LabelColumnFinder
from trials.data.labels.label_set import Labels
from trials.data.labels.unlabelled import LEFT_OUT, hidden_answer
from trials.data.readers.files import read_files
from trials.data.table import Table, check_same_roles
from trials.data.validation import RowChecker
from trials.errors import SettingError
from trials.spec import DataSource, Role, Splits

if TYPE_CHECKING:
    from datasets import Dataset

SPLITS = ("train", "validation", "test")
FINGERPRINT_DIGITS = 16
# This is not `data.seed`, because a new seed would hold out rows that an earlier model has trained on.
TEST_SEED = "test"
MIN_SHARED_PROMPTS, MAX_SHARE_OF_ONE_PROMPT = 10, 0.1


def load_splits(source: DataSource, roles: Sequence[Role], directory: Path) -> Splits:
    """Checks the source, and writes its splits under `directory`. Bad data raises `SettingError`."""
    warnings: list[str] = []
    tables = _open_tables(source, _finder(source, roles), warnings)
    roles = [role for role in roles if role.required or role.name in tables["train"].columns]
    checker = RowChecker(roles, source.decimal, source.labels, warnings)
    hasher, test_hasher = InputHasher(roles, source.seed), InputHasher(roles, TEST_SEED)
    fractions = {"test": source.test_fraction, "validation": source.validation_fraction}
    held_out = {split: fraction for split, fraction in fractions.items() if fraction and split not in tables}

    def split_of(training_row: Sequence[Any], input_hash: int) -> str:
        if "test" in held_out and is_held_out(test_hasher(training_row), held_out["test"]):
            return "test"
        return "validation" if is_held_out(input_hash, held_out.get("validation", 0)) else "train"

    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory) as temporary:
        with ExitStack() as files:
            writers = {
                split: files.enter_context(closing(SplitWriter(Path(temporary, split), roles)))
                for split in SPLITS
                if split in tables or split in held_out
            }
            for split, table in tables.items():
                for row in checker.rows(table, is_training=split == "train"):
                    input_hash = hasher(row)
                    writers[split_of(row, input_hash) if split == "train" else split].add(row, input_hash)
        if has_turns(roles) and held_out:
            warnings += _shared_prompt_warnings(
                tables["train"], [writers[side] for side in ("train", *held_out)]
            )
        _check_no_side_is_empty(tables["train"], writers, held_out)
        warnings += checker.labels.lookalike_warnings()
        warnings += _held_out_label_warnings(checker.labels, writers["train"])
        warnings += _overlap_warnings(tables, writers, hasher)
        labels = checker.labels.names()
        for split, writer in writers.items():
            writer.publish(directory / f"{split}.arrow", labels)

    rows = {split: len(writer) for split, writer in writers.items()}
    warnings = list(dict.fromkeys(warnings))  # One file may serve as two splits.
    fingerprint = _fingerprint(roles, labels, writers)
    return Splits(str(directory.resolve()), rows, labels, fingerprint, warnings, "test" in held_out)


def open_split(splits: Splits, name: str) -> "Dataset":
    """Returns one of the splits in `splits.rows`, memory-mapped."""
    from datasets import Dataset

    if name not in splits.rows:
        raise KeyError(name)
    return Dataset.from_file(str(Path(splits.directory, f"{name}.arrow")))


def _finder(source: DataSource, roles: Sequence[Role]) -> ColumnFinder:
    if has_turns(roles):
        return LayoutFinder(layouts(roles), source.columns, source.header)
    if roles[-1].kind == "classes":
        return LabelColumnFinder(roles, source.columns, source.header, source.labels or ())
    return ColumnFinder(roles, source.columns, source.header)


def _open_tables(source: DataSource, finder: ColumnFinder, warnings: list[str]) -> dict[str, Table]:
    """Returns the source's splits, with train first. All have the same roles."""
    if "train" in source.files:
        files = {split: [each] if isinstance(each, str) else each for split, each in source.files.items()}
        found = {
            split: read_files(f"data.files.{split}", entries, finder, source.encoding, source.delimiter)
            for split, entries in files.items()
        }
    else:
        # This imports `datasets`, which is slow and which files do without.
        from trials.data.readers.python_sources import read_python_source

        found = read_python_source(source, finder, warnings)
    tables = {split: finder.joined(found[split]) for split in SPLITS if split in found}
    warnings += [warning for table in tables.values() for warning in table.warnings]
    if isinstance(finder, LayoutFinder):
        warnings += finder.warnings.values()
    for split, table in list(tables.items())[1:]:
        if hidden := hidden_answer(table, finder, source.labels or ()):
            place, problem = hidden
            if split != "test":
                fix = f"Give {split} data that has labels."
                raise table.origin.error(
                    f"{problem}, as in every row, which stands for no label. {fix}", place
                )
            warnings.append(f"{table.origin.name}: {LEFT_OUT}")
            del tables[split]
        elif not finder.rows_may_differ:
            check_same_roles(tables["train"], table, "split")
    return tables


def _check_no_side_is_empty(
    train: Table, writers: dict[str, SplitWriter], held_out: dict[str, float]
) -> None:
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


def _shared_prompt_warnings(train: Table, sides: list[SplitWriter]) -> Iterator[str]:
    """Few-shot examples, or a first turn of "Hi", give many conversations one prompt and so one side."""
    count, total = commonest_count(*(side.input_hashes for side in sides)), sum(map(len, sides))
    if count > max(MIN_SHARED_PROMPTS, total * MAX_SHARE_OF_ONE_PROMPT):
        problem = (
            f"{count:,} of its {total:,} rows open with the same prompt, and rows are held out by their "
            "first prompt, so those land on one side. Give the held-out data in files of its own."
        )
        if not all(map(len, sides)):
            raise train.origin.error(problem)
        yield f"{train.origin.name}: {problem}"


def _held_out_label_warnings(labels: Labels, train: SplitWriter) -> Iterator[str]:
    if lost := [label for label in labels.first_places if label not in train.labels]:
        yield (
            f"{labels.first_places[lost[0]]}: every row with a label in {excerpt(lost)} was held out, "
            "so the model cannot learn it. Add rows, or change data.seed."
        )


def _overlap_warnings(
    tables: dict[str, Table], writers: dict[str, SplitWriter], hasher: InputHasher
) -> Iterator[str]:
    for split, table in list(tables.items())[1:]:
        rows = writers[split]
        if len(shared := shared_rows(rows.input_hashes, writers["train"].input_hashes)):
            example = excerpt(" | ".join(hasher.inputs(rows.row(int(shared[0])))))
            yield (
                f"{table.origin.name}: the training data also has the text of {len(shared):,} of these "
                f"{len(rows):,} rows, such as {example}. {split.capitalize()} scores may be too good."
            )


def _fingerprint(roles: Sequence[Role], labels: list[str], writers: dict[str, SplitWriter]) -> str:
    content = {
        "roles": [(role.name, role.kind) for role in roles],
        "labels": labels,
        "splits": {split: writer.digest.hexdigest() for split, writer in writers.items()},
    }
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:FINGERPRINT_DIGITS]
