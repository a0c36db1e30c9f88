"""Replays every table under each condition that has a target, and prints the tables of docs/speed.md.

DATA_DIR=... python -m benchmarks.replay.targets [CONDITION ...]
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from benchmarks.replay.measures import AT_ONCE, SEEDS, Baseline, Figures, Search, geometric_mean
from benchmarks.replay.record import CURVES, EARLIER
from benchmarks.replay.table import Table
from orchestrator.config.schema.sections import SchedulerConfig

HALVES = {
    "Tuned on": ["banking77", "wnut17", "mts_dialog", "go_emotions_lora", "taskset_gru"],
    "Held out": ["go_emotions", "banking77_lora", "taskset_lstm"],
}
WRONG_BY = 100


def _path(name: str) -> Path:
    folder = Path(os.environ["DATA_DIR"], "curves") if name.startswith("taskset") else CURVES
    return folder / f"{name}.csv"


def _best_rate(table: Table) -> float:
    return table.settings[table.best_scores().argmax()][table.rate_key]


def _with_earlier(name: str, table: Table) -> Search | None:
    path = _path(name + EARLIER)
    return Search(earlier=Table(path)) if path.exists() else None


CONDITIONS: dict[str, Callable[[str, Table], Search | None]] = {
    "cold": lambda name, table: Search(),
    "asha": lambda name, table: Search(scheduler=SchedulerConfig(type="asha")),
    "earlier": _with_earlier,
    "low-guess": lambda name, table: Search(guess=_best_rate(table) / WRONG_BY),
    "high-guess": lambda name, table: Search(guess=_best_rate(table) * WRONG_BY),
}


def _cell(runs: list[Figures], figure: str) -> str:
    return " / ".join(f"{getattr(each, figure):.1f}" for each in runs) or "-"


def _gaps(runs: list[Figures]) -> str:
    return " / ".join(
        "unknown"
        if None in (each.test_gap, each.test_gap_noise)
        else f"{each.test_gap:+.3f} ± {each.test_gap_noise:.3f}"
        for each in runs
    )


def _mean_row(label: str, tables: list[dict[str, list[Figures]]], columns: list[tuple[str, str]]) -> str:
    cells = []
    for condition, figure in columns:
        values = [getattr(each, figure) for table in tables for each in table[condition]]
        # The baseline reaches its own median in only half of its sweeps, so a table may give it 0.
        cells.append(f"**{geometric_mean(values):.1f}**" if values and figure != "baseline_speedup" else "")
    return f"| **{label}** | {' | '.join(cells)} | |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("conditions", nargs="*", metavar="CONDITION", help=f"any of {', '.join(CONDITIONS)}")
    conditions = parser.parse_args().conditions or list(CONDITIONS)
    if unknown := set(conditions) - set(CONDITIONS):
        parser.error(f"no such condition: {', '.join(sorted(unknown))}. Choose from {', '.join(CONDITIONS)}")
    if "DATA_DIR" not in os.environ:
        parser.error("set DATA_DIR to the folder that holds curves/taskset_gru.csv")
    conditions = list(dict.fromkeys(["cold", *conditions]))
    columns = [
        ("cold", "baseline_speedup"),
        *((each, "speedup") for each in conditions),
        ("cold", "best_speedup"),
    ]
    print(
        f"| Table | baseline | {' | '.join(conditions)} | bound | test gap |\n{'|---' * (len(columns) + 2)}|"
    )
    found: dict[str, dict[str, list[Figures]]] = {}
    for half, names in HALVES.items():
        for name in names:
            table = Table(_path(name))
            baselines = [Baseline(table, at_once, SEEDS) for at_once in AT_ONCE]
            searches = {each: CONDITIONS[each](name, table) for each in conditions}
            runs = found[name] = {
                condition: [each.compare(search.sweep) for each in baselines] if search else []
                for condition, search in searches.items()
            }
            cells = (_cell(runs[condition], figure) for condition, figure in columns)
            print(f"| `{name}` | {' | '.join(cells)} | {_gaps(runs['cold'])} |", flush=True)
        print(_mean_row(half, [found[name] for name in names], columns))
    print(_mean_row("All", list(found.values()), columns))


if __name__ == "__main__":
    main()
