"""Searches for the micro-batch size, and partitions rows into micro-batches and among ranks."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

# A row has one length for each sequence that is padded separately, such as a source and a target.
RowLengths = tuple[int, ...]

# A size that passed the probe but failed in training is reduced to at most this share of itself.
BACKOFF_FACTOR = 0.85


def largest_that_fits(fits: Callable[[int], bool], upper: int, guess: int | None = None) -> int:
    """Returns the largest size up to `upper` that fits, or 0, in at most log2(upper) + 2 tries.

    A right `guess` takes two tries. A wrong one costs two more, and does not change the result.
    """
    fitting, failing = 0, upper + 1
    for size in (upper,) if guess is None else (min(guess, upper), guess + 1, upper):
        if fitting < size < failing:
            fitting, failing = (size, failing) if fits(size) else (fitting, size)
    while failing - fitting > 1:
        middle = (fitting + failing) // 2
        if fits(middle):
            fitting = middle
        else:
            failing = middle
    return fitting


def is_collapse(settled: int, min_batch_size: int, batch_size: int) -> bool:
    return settled < min(min_batch_size, batch_size)


@dataclass(frozen=True)
class Capacity:
    """Says how many rows fit at any length, given that `rows` were seen to fit at `length`."""

    rows: int
    length: int
    # This bounds rows * length**2, which is how attention grows. It is infinite until something fails.
    area: float
    # This is a larger number of rows that was seen to fit, with its shorter length.
    shorter: tuple[int, int] | None = None

    @classmethod
    def ample(cls, rows: int, length: int) -> "Capacity":
        return cls(rows, length, math.inf)

    @classmethod
    def tight(cls, rows: int, length: int) -> "Capacity":
        return cls(rows, length, rows * length**2)

    def rows_at(self, length: int) -> int:
        if self.shorter is not None and length < self.length:
            rows, short = self.shorter
            # A row's memory grows at least linearly, so between two lengths it lies under their chord.
            way, span = max(length - short, 0), self.length - short
            return rows * self.rows * span // (self.rows * (span - way) + rows * way)
        if length <= self.length:
            return self.rows
        return max(1, int(min(self.rows, self.area / length**2)))

    def takes_whole(self, rows: int, length: int) -> bool:
        return self.area == math.inf or rows <= self.rows_at(length)

    def after_oom(self, rows: int, length: int) -> "Capacity":
        return replace(self, area=min(self.area, rows // 2 * length**2))


def widest(lengths: Iterable[RowLengths]) -> RowLengths:
    return tuple(map(max, zip(*lengths, strict=True)))


def padded_length(lengths: Iterable[RowLengths]) -> int:
    return sum(widest(lengths))


def even_size(left: int, most: int) -> int:
    """Returns the next micro-batch's size. 64 rows where 20 fit run as 4 x 16, which leaves free slack."""
    return math.ceil(left / math.ceil(left / min(most, left)))


def shard_rows(lengths: Sequence[RowLengths], ranks: int) -> list[list[int]]:
    """Returns each rank's rows. They are assigned in snake order by length, to balance counts and tokens."""
    shards: list[list[int]] = [[] for _ in range(ranks)]
    for at, row in enumerate(sorted(range(len(lengths)), key=lambda row: -sum(lengths[row]))):
        lap, offset = divmod(at, ranks)
        shards[-1 - offset if lap % 2 else offset].append(row)
    return shards


def partition_rows(
    lengths: Sequence[RowLengths], rows_at: Callable[[int], int], rows: Sequence[int] | None = None
) -> list[list[int]]:
    """Splits `rows`, or all rows, into even micro-batches that `rows_at(length)` allows, longest first."""
    order = sorted(range(len(lengths)) if rows is None else rows, key=lambda row: -sum(lengths[row]))
    groups = []
    while order:
        widths, count = lengths[order[0]], 1
        for row in order[1:]:
            wider = tuple(map(max, widths, lengths[row]))
            if count >= rows_at(sum(wider)):
                break
            widths, count = wider, count + 1
        count = even_size(len(order), count)
        groups.append(order[:count])
        order = order[count:]
    return groups
