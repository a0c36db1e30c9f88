"""Measures the time and peak memory of loading data, each case in a fresh process.

    python -m benchmarks.data_scale [--rows 100000 1000000] [--formats csv parquet]

Anonymous memory is what the process really holds. RSS also counts mapped files, which the system can
drop. Both include the imports, whose share the `before` columns give. Linux only.
"""

import argparse
import csv
import json
import multiprocessing
import random
import string
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from trials.data.loading import load_splits, open_split
from trials.spec import DataSource, Role

ROLES = (Role("text", "text"), Role("label", "class"))
FORMATS = ("csv", "jsonl", "json", "parquet")
ROW_GROUP_ROWS = 100_000
SAMPLE_SECONDS = 0.01
HEADINGS = ("format", "rows", "file MB", "seconds", "anon before", "anon peak", "RSS before", "RSS peak")


def make_rows(count: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(20_000)]
    for _ in range(count):
        yield {"text": " ".join(rng.choices(words, k=rng.randint(5, 55))), "label": f"c{rng.randrange(77)}"}


def write_file(path: Path, count: int) -> None:
    rows = make_rows(count)
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.schema([(role.name, pa.string()) for role in ROLES])) as parquet:
            while group := list(islice(rows, ROW_GROUP_ROWS)):
                parquet.write_table(pa.Table.from_pylist(group))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, [role.name for role in ROLES])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".jsonl":
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
        else:
            file.writelines(("," if index else "[") + json.dumps(row) for index, row in enumerate(rows))
            file.write("]")


def load(path: Path) -> None:
    """Does the work that is measured."""
    splits = load_splits(DataSource(str(path.parent), {"train": str(path)}), ROLES, path.parent / "splits")
    open_split(splits, "train")


def memory_mb(pid: str) -> tuple[float, float]:
    """Returns the anonymous memory now, and the peak RSS so far."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    anonymous, rss = (int(fields[name].split()[0]) * 1024 / 1e6 for name in ("RssAnon", "VmHWM"))
    return anonymous, rss


def child(path: Path, parent: Connection) -> None:
    import datasets  # noqa: F401  (so that its import is not timed)

    parent.send(memory_mb("self"))
    start = time.perf_counter()
    load(path)
    parent.send(time.perf_counter() - start)
    parent.recv()  # It stays until the last sample is taken.


def measure(path: Path) -> tuple[float, float, float, float, float]:
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    process = context.Process(target=child, args=(path, there))
    process.start()
    there.close()
    anonymous_before, rss_before = here.recv()
    # The kernel keeps no peak of anonymous memory, so it is sampled.
    anonymous_peak, done = anonymous_before, False
    while not done:
        done = here.poll(SAMPLE_SECONDS)
        anonymous, rss_peak = memory_mb(str(process.pid))
        anonymous_peak = max(anonymous_peak, anonymous)
    seconds = here.recv()
    here.send(None)
    process.join()
    return seconds, anonymous_before, anonymous_peak, rss_before, rss_peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", choices=FORMATS, nargs="+", default=FORMATS)
    options = parser.parse_args()
    print("".join(f"{heading:>12}" for heading in HEADINGS))
    for name in options.formats:
        for count in options.rows:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"train.{name}")
                write_file(path, count)
                figures = (path.stat().st_size / 1e6, *measure(path))
            print(f"{name:>12}{count:>12,}" + "".join(f"{figure:>12.1f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
