"""Gives the self-test's rows as a table, and as JSON data."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from orchestrator.report.formatting import aligned
from trials.selftest.results import Row

FORMAT = 1


def progress_line(row: Row) -> str:
    return f"{row.host}: {row.check}: {row.result.status} ({row.seconds:.0f} s)"


def table_lines(rows: Sequence[Row], seconds: float) -> list[str]:
    cells = [[row.host, row.device, row.check, row.result.status, row.result.detail] for row in rows]
    lines = aligned([["machine", "device", "check", "result", "detail"], *cells])
    for row in rows:
        if row.result.advice:
            lines += ["", f"{row.check} on {row.host} ({row.result.status}): {row.result.advice}."]
            lines += textwrap.indent(row.result.log, "    ").splitlines()
    counts = Counter(row.result.status for row in rows)
    return [
        *lines,
        "",
        f"{', '.join(f'{count} {name}' for name, count in counts.items())}, in {seconds:.0f} s.",
    ]


def as_data(rows: Sequence[Row], seconds: float) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "passed": all(row.result.status != "failed" for row in rows),
        "seconds": seconds,
        "rows": [
            {"check": row.check, "machine": row.host, "device": row.device, "seconds": row.seconds}
            | asdict(row.result)
            | {"figures": {name: _finite(value) for name, value in row.result.figures.items()}}
            for row in rows
        ],
    }


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
