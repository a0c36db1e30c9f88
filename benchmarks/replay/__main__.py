"""Replays the search against a table of learning curves. docs/speed.md defines the figures."""

import argparse
import json
import statistics
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.replay.measures import AT_ONCE, SEEDS, Baseline, Figures, Search, geometric_mean
from benchmarks.replay.table import Table
from orchestrator.config.schema.registries import SAMPLERS, SCHEDULERS
from orchestrator.config.schema.sections import SchedulerConfig, SearchConfig
from trials.errors import InputError


def summary(runs: list[Figures]) -> dict[str, Any]:
    gaps = [each.test_gap for each in runs if each.test_gap is not None]
    return {
        "speedup": geometric_mean([each.speedup for each in runs]),
        "test_gap": statistics.fmean(gaps) if len(gaps) == len(runs) else None,
        "baseline_speedup": geometric_mean([each.baseline_speedup for each in runs]),
        "runs": [asdict(each) for each in runs],
    }


def signed(number: float | None) -> str:
    return "unknown" if number is None else f"{number:+.4f}"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.replay", description=__doc__)
    parser.add_argument("table", type=Path, metavar="TABLE.csv")
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--earlier", type=Path, metavar="TABLE.csv", help="sweep this table first")
    parser.add_argument("--guess", type=float, metavar="RATE", help="the user's guess of the learning rate")
    parser.add_argument("--usual-rate", type=float, metavar="RATE", help="the usual one for the model")
    parser.add_argument("--method", choices=[name for name in SAMPLERS if name != "grid"])
    parser.add_argument("--scheduler", choices=[name for name in SCHEDULERS if name != "pbt"])
    options = parser.parse_args()
    for name in ("seeds", "guess", "usual_rate"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} is {value}. Give a number above 0")
    return options


def main() -> int:
    options = _options()
    try:
        table = Table(options.table)
        earlier = options.earlier and Table(options.earlier)
        if earlier and not earlier.space.keys() & table.space.keys():
            raise InputError(f"{options.earlier}:1: it has no parameter of {options.table}. Name them alike")
        search = Search(
            SearchConfig(**{"method": options.method} if options.method else {}),
            SchedulerConfig(**{"type": options.scheduler} if options.scheduler else {}),
            options.guess,
            options.usual_rate,
            earlier,
        )
        runs = [Baseline(table, at_once, options.seeds).compare(search.sweep) for at_once in AT_ONCE]
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    result = summary(runs)
    if options.json:
        print(json.dumps(result))
        return 0
    for each in runs:
        print(
            f"{each.at_once} at a time: speedup {each.speedup:.2f}, test gap {signed(each.test_gap)}\n"
            f"  the baseline's own policy gets {each.baseline_speedup:.2f}, and the bound is "
            f"{each.best_speedup:.2f}\n"
            f"  the baseline trains {each.baseline_epochs:g} epochs, and {each.reached:.0%} of our sweeps "
            f"reach its goal of {each.goal:.4f}"
        )
    print(f"speedup {result['speedup']:.2f}, test gap {signed(result['test_gap'])}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
