"""Reads the splits of a Hub dataset, or of the user's loader."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
from huggingface_hub import utils as hub_utils

from trials.data.columns import ColumnFinder, is_answer
from trials.data.labels.unlabelled import LEFT_OUT
from trials.data.readers.arrow import read_dataset
from trials.data.readers.records import read_records
from trials.data.table import Origin, PlacedRow, Table
from trials.errors import InputError, SettingError, suggestion
from trials.importing import import_object
from trials.spec import DataSource, HubSource

SPLIT_NAMES = {
    "train": ("train",),
    "validation": ("validation", "dev", "valid", "val", "eval"),
    "test": ("test",),
}


def read_python_source(source: DataSource, finder: ColumnFinder, warnings: list[str]) -> dict[str, Table]:
    given = source.hub.splits if source.hub else {}
    if source.hub:
        origin, fix = Origin(f"dataset {source.hub.name}", "data.hub"), "Name the splits in data.hub.splits."
        offered = _load_from_hub(origin, source.hub, source.folder)
    elif source.loader:
        origin = Origin(f"loader {source.loader}", "data.loader")
        fix = "Name the splits train, validation and test."
        offered = _call_loader(origin, source.loader, source.folder, source.loader_kwargs)
    else:
        raise SettingError("data", "there is no training data. Set data.files, data.hub or data.loader.")
    chosen = dict(given)
    for split, usual_names in SPLIT_NAMES.items():
        for name in usual_names:
            if name in offered and name not in given.values():
                chosen.setdefault(split, name)
    if "train" not in chosen:
        raise origin.error(f"there is no train split among {list(offered)}. {fix}")
    if not given and (unused := [name for name in offered if name not in chosen.values()]):
        warnings.append(f"{origin.name}: not used: {', '.join(unused)}. {fix}")
    tables = {}
    for split, name in chosen.items():
        split_origin = Origin(f"{origin.name}, split {name}", origin.key)
        if (
            split == "test"
            and isinstance(offered[name], datasets.Dataset | pd.DataFrame)
            and not len(offered[name])
        ):
            warnings.append(f"{split_origin.name}: {LEFT_OUT}")
            continue
        try:
            tables[split] = _read_split(split_origin, offered[name], finder)
        except SettingError as error:
            # A benchmark's test split may lack the column of its answers.
            answers = [f"data.columns.{role.name}" for role in finder.roles.values() if is_answer(role)]
            if split != "test" or error.key not in answers:
                raise
            warnings.append(f"{split_origin.name}: {LEFT_OUT}")
    return tables


def _load_from_hub(origin: Origin, hub: HubSource, folder: str) -> dict[str, Any]:
    path = str(local) if (local := Path(folder, hub.name)).is_dir() else hub.name
    try:
        with _quiet():
            offered = datasets.load_dataset(path, hub.subset, revision=hub.revision)
    except Exception as error:
        fix = "Check data.hub.name, data.hub.subset and data.hub.revision."
        raise origin.error(f"loading failed. {fix} {type(error).__name__}: {error}") from error
    for split, name in hub.splits.items():
        if name not in offered:
            problem = f"{origin.name}: no split named {name!r}. {suggestion(name, offered)}"
            raise SettingError(f"data.hub.splits.{split}", problem)
    return {str(name): data for name, data in offered.items()}


def _call_loader(origin: Origin, reference: str, folder: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        loader = import_object(reference, folder)
    except InputError as error:
        raise SettingError(origin.key, str(error)) from error
    try:
        with _quiet():
            result = loader(**arguments)
    except (Exception, SystemExit) as error:
        problem = "it cannot be called with data.loader_kwargs"
        if frames := traceback.extract_tb(error.__traceback__)[1:]:
            problem = f"it failed at {frames[0].filename}:{frames[0].lineno}"
        raise origin.error(f"{problem}. {type(error).__name__}: {error}") from error
    splits = result if isinstance(result, Mapping) else {"train": result}
    return {str(name): data for name, data in splits.items()}


def _read_split(origin: Origin, data: Any, finder: ColumnFinder) -> Table:
    if isinstance(data, datasets.Dataset):
        return read_dataset(origin, data, finder)
    if isinstance(data, pd.DataFrame):
        return _read_frame(origin, data, finder)
    if isinstance(data, Sequence) and not isinstance(data, str):
        return read_records(origin, partial(origin.numbered, data), finder)
    raise origin.error(f"this is a {type(data).__name__}. Return a Dataset, a DataFrame or a list of dicts.")


def _read_frame(origin: Origin, frame: pd.DataFrame, finder: ColumnFinder) -> Table:
    header = [str(name) for name in frame.columns]
    columns = finder.find(header, origin.name)
    chosen = frame.iloc[:, [header.index(column) for column in columns.values()]]

    def rows() -> Iterator[PlacedRow]:
        for place, cells in origin.numbered(chosen.itertuples(index=False, name=None)):
            yield place, [None if cell is pd.NA else cell for cell in cells]

    return Table(origin, columns, rows)


@contextmanager
def _quiet() -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(datasets.logging.set_verbosity, datasets.logging.get_verbosity())
        datasets.logging.set_verbosity(datasets.logging.CRITICAL)
        if not datasets.are_progress_bars_disabled():
            restore.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        if not hub_utils.are_progress_bars_disabled():
            restore.callback(hub_utils.enable_progress_bars)
            hub_utils.disable_progress_bars()
        yield
