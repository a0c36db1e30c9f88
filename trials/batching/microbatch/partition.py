"""The arithmetic of sizes: what to try, and how to cut a batch into passes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

# One length for each sequence of a row that is padded on its own, such as a source and a target.
RowLengths = tuple[int, ...]

# A size that failed in training although it passed the probe falls at least to this share of itself.
LATE_FALL = 0.85


def largest_that_fits(fits: Callable[[int], bool], upper: int, guess: int | None = None) -> int:
    """The largest size up to `upper` that fits, or 0, in at most log2(upper) + 2 tries.

    A right `guess` takes two tries. A wrong one costs two more, and changes nothing else.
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
    """`rows` were seen to fit at `length`. Longer rows go in smaller passes."""

    rows: int
    length: int
    # Bounds rows * length**2, as attention grows. Infinite while nothing has ever failed to fit.
    area: float
    # More rows that were seen to fit, and their shorter length.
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

    def after_long_pass_failed(self, rows: int, length: int) -> "Capacity":
        return replace(self, area=min(self.area, rows // 2 * length**2))


def pass_length(lengths: Sequence[RowLengths]) -> int:
    """The length of these rows when they are padded together."""
    return sum(map(max, zip(*lengths, strict=True)))


def shard_rows(lengths: Sequence[RowLengths], ranks: int) -> list[list[int]]:
    """Each rank's rows: longest first, back and forth, so that both counts and lengths balance."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    for at, row in enumerate(sorted(range(len(lengths)), key=lambda row: -sum(lengths[row]))):
        lap, rank_info = divmod(at, ranks)
        hands[-1 - rank_info if lap % 2 else rank_info].append(row)
    return hands


def plan_passes(
    lengths: Sequence[RowLengths], rows_at: Callable[[int], int], rows: Sequence[int] | None = None
) -> list[list[int]]:
    """Each of `rows`, or every row, longest first, in even passes that `rows_at(length)` allows."""
    order = sorted(range(len(lengths)) if rows is None else rows, key=lambda row: -sum(lengths[row]))
    passes = []
    while order:
        widths, count = lengths[order[0]], 1
        for row in order[1:]:
            wider = tuple(map(max, widths, lengths[row]))
            if count >= rows_at(sum(wider)):
                break
            widths, count = wider, count + 1
        # 64 rows where 20 fit run as four passes of 16, which leaves slack at no cost.
        count = math.ceil(len(order) / math.ceil(len(order) / count))
        passes.append(order[:count])
        order = order[count:]
    return passes
