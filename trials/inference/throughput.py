"""Finds the micro-batch size with the highest throughput, by timing the real work."""

import math
from collections import defaultdict, deque

FIRST_ROWS = 4
MAX_ROWS = 1024
# A size is judged by its best recent time, because warm-up and other programs only ever add time.
TIMES_NEEDED, TIMES_KEPT = 2, 6
EXPLORE_EVERY = 12
# Twice the rows take twice the memory, and must be this much faster to be preferred.
MIN_GAIN = 1.02


def band_of(length: int) -> int:
    """Returns a length's band. Lengths in a band are within a factor of 1.41, and are batched together."""
    return math.ceil(2 * math.log2(max(length, 8)))


class ThroughputTuner:
    """Hill-climbs over the powers of two, separately in each band of lengths."""

    def __init__(self) -> None:
        self._seconds_per_token: dict[int, dict[int, deque[float]]] = defaultdict(dict)
        self._runs: dict[int, int] = defaultdict(int)

    def size(self, band: int, most: int) -> int:
        """Returns the size to run next. It is under twice `most`, the rows that memory allows."""
        times = self._seconds_per_token[band]
        ceiling = min(MAX_ROWS, 1 << (most - 1).bit_length())
        best = min(self._best(band) if times else self._first_guess(band), ceiling)
        neighbours = [size for size in (2 * best, best // 2) if 1 <= size <= ceiling]
        for size in (best, *neighbours):
            if len(times.get(size, ())) < (1 if size == best else TIMES_NEEDED):
                return size
        turn, rest = divmod(self._runs[band], EXPLORE_EVERY)
        return neighbours[turn % len(neighbours)] if neighbours and not rest else best

    def record(self, band: int, size: int, rows: int, tokens: int, seconds: float) -> None:
        """Records a timing. `tokens` excludes padding, so that padding counts against a size."""
        self._runs[band] += 1
        if 2 * rows > size:  # A small remainder says nothing about this size.
            times = self._seconds_per_token[band].setdefault(size, deque(maxlen=TIMES_KEPT))
            times.append(seconds / max(tokens, 1))

    def _best(self, band: int) -> int:
        times = self._seconds_per_token[band]
        return min(times, key=lambda size: min(times[size]) * MIN_GAIN ** math.log2(size))

    def _first_guess(self, band: int) -> int:
        """Returns a size with about as many tokens as are best in the nearest measured band."""
        measured = [other for other, times in self._seconds_per_token.items() if times]
        if not measured:
            return FIRST_ROWS
        nearest = min(measured, key=lambda other: abs(other - band))
        return max(1, int(self._best(nearest) * 2.0 ** math.ceil((nearest - band) / 2)))
