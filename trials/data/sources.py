"""Opens each split of a source, and makes sure that they have the same roles."""

from trials.data.columns import ColumnFinder
from trials.data.readers.files import read_file
from trials.data.table import Table
from trials.errors import SettingError
from trials.spec import DataSource

SPLITS = ("train", "validation", "test")


def open_tables(source: DataSource, finder: ColumnFinder, warnings: list[str]) -> dict[str, Table]:
    """The splits that the source has, with train first."""
    found = _read(source, finder, warnings)
    tables = {split: found[split] for split in SPLITS if split in found}
    for table in tables.values():
        warnings.extend(table.warnings)
        _check_same_roles(tables["train"], table)
        _check_same_roles(table, tables["train"])
    return tables


def _read(source: DataSource, finder: ColumnFinder, warnings: list[str]) -> dict[str, Table]:
    if "train" in source.files:
        return {split: read_file(split, source, finder) for split in source.files}
    # It imports `datasets`, which is slow and which files do without.
    from trials.data.readers.python_sources import read_hub, read_loader

    if source.hub:
        return read_hub(source.hub, source.folder, finder, warnings)
    if source.loader:
        return read_loader(source.loader, source, finder, warnings)
    raise SettingError(
        "data", "there is no training data. Set data.files.train, data.hub.name or data.loader."
    )


def _check_same_roles(table: Table, other: Table) -> None:
    for role, column in table.columns.items():
        if role not in other.columns:
            raise SettingError(
                f"data.columns.{role}",
                f"{other.origin.name}: no column named {column!r}, which {table.origin.name} has. "
                "Give it in every split, or in none.",
            )
