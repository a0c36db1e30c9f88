"""Gets the splits of a hub data set, or of the user's loader."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub import utils as hub_utils

from trials.data.columns import ColumnFinder, is_answer
from trials.data.readers.objects import read_object
from trials.data.table import Origin, Table
from trials.errors import InputError, SettingError, suggestion
from trials.importing import import_object
from trials.spec import DataSource, HubSource

SPLIT_NAMES = {
    "train": ("train",),
    "validation": ("validation", "dev", "valid", "val", "eval"),
    "test": ("test",),
}


def read_hub(hub: HubSource, folder: str, finder: ColumnFinder, warnings: list[str]) -> dict[str, Table]:
    origin = Origin(f"data set {hub.name}", "data.hub")
    local = Path(folder, hub.name)
    try:
        with _quiet():
            offered = datasets.load_dataset(
                str(local) if local.is_dir() else hub.name, hub.subset, revision=hub.revision
            )
    except Exception as error:
        raise origin.error(
            f"loading failed. Check data.hub.name, data.hub.subset and data.hub.revision. {_cause(error)}"
        ) from error
    for split, name in hub.splits.items():
        if name not in offered:
            raise SettingError(
                f"data.hub.splits.{split}",
                f"{origin.name}: no split named {name!r}. {suggestion(name, offered)}",
            )
    return _tables(origin, offered, hub.splits, "Name the splits in data.hub.splits.", finder, warnings)


def read_loader(
    reference: str, source: DataSource, finder: ColumnFinder, warnings: list[str]
) -> dict[str, Table]:
    origin = Origin(f"loader {reference}", "data.loader")
    try:
        loader = import_object(reference, source.folder)
    except InputError as error:
        raise SettingError(origin.key, str(error)) from error
    try:
        with _quiet():
            result = loader(**source.loader_kwargs)
    except (Exception, SystemExit) as error:
        raise origin.error(_loader_failure(error)) from error
    offered = result if isinstance(result, Mapping) else {"train": result}
    return _tables(origin, offered, {}, "Name the splits train, validation and test.", finder, warnings)


def _tables(
    origin: Origin,
    offered: Mapping[str, Any],
    given: Mapping[str, str],
    naming_fix: str,
    finder: ColumnFinder,
    warnings: list[str],
) -> dict[str, Table]:
    by_name = {str(name): data for name, data in offered.items()}
    chosen = dict(given)
    for split, usual_names in SPLIT_NAMES.items():
        for name in usual_names:
            if name in by_name and name not in given.values():
                chosen.setdefault(split, name)
    if "train" not in chosen:
        raise origin.error(f"there is no train split among {list(by_name)}. {naming_fix}")
    unused = [name for name in by_name if name not in chosen.values()]
    if unused and not given:
        warnings.append(f"{origin.name}: not used: {', '.join(unused)}. {naming_fix}")
    tables = {}
    for split, name in chosen.items():
        split_origin = Origin(f"{origin.name}, split {name}", origin.key)
        if split == "test" and _is_unlabelled(split_origin, by_name[name], finder):
            warnings.append(f"{split_origin.name}: it has no labels, so it is left out.")
        else:
            tables[split] = read_object(split_origin, by_name[name], finder)
    return tables


def _is_unlabelled(origin: Origin, data: Any, finder: ColumnFinder) -> bool:
    """Benchmarks hide their test answers behind -1 or an empty value, or leave the column out."""
    answers = [name for name, role in finder.roles.items() if is_answer(role)]
    try:
        table = read_object(origin, data, finder)
    except SettingError as error:
        return error.key in [f"data.columns.{name}" for name in answers]
    indices = [index for index, name in enumerate(table.columns) if name in answers]
    return bool(indices) and all(_is_hidden(cells[index]) for _, cells in table.rows() for index in indices)


def _is_hidden(cell: Any) -> bool:
    if isinstance(cell, list):
        return all(map(_is_hidden, cell))
    return cell is None or (isinstance(cell, int | float | str) and cell in (-1, ""))


def _loader_failure(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    if not frames:
        return f"it cannot be called with data.loader_kwargs. {_cause(error)}"
    return f"it failed at {frames[0].filename}:{frames[0].lineno}. {_cause(error)}"


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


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
