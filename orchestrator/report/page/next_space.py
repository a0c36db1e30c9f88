"""Decides from a sweep's results whether one key's values should be widened, narrowed or kept."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.config.schema.search_space import Choice, Range, count, extremes, index_of
from orchestrator.ledger.caveats import EDGE_SHARE
from orchestrator.report.formatting import short_list

MIN_TRIALS = 5  # to change a range
NEAR_EDGE_SHARE, NEAR_EDGE_TRIALS = 0.2, 3
MAX_FACTOR = 10  # by which a log range or a list grows
# Values are dropped only if luck would rank their trials so low less often than this.
MAX_CHANCE, MIN_TRIALS_TO_DROP, MIN_SHARE_TO_DROP = 0.05, 3, 0.1
ROUNDING = 0.2  # A new bound may move by this share of its change, to have fewer digits.
_SIDES = {-1: "lower", 1: "upper"}


@dataclass(frozen=True)
class Result:
    value: Any
    loss: float  # Lower is better, and a trial that diverged has infinity.
    was_stopped: bool = False


@dataclass(frozen=True)
class Limits:
    """Holds what is known of a key beyond its values."""

    highest: float = math.inf
    ceilings: tuple[float, ...] = (1,)  # A fraction that is not above one of these stays under it.
    may_drop_values: bool = True
    accepts: Callable[[float], bool] = lambda value: True


def next_space(
    space: Choice | Range, results: Sequence[Result], limits: Limits
) -> tuple[Choice | Range, str]:
    """Returns the new values and the reason. The first result is the best trial's, whose value stays."""
    if len({result.loss for result in results}) < 2:
        return space, "Too few trials with different scores to say."
    if isinstance(space, Choice):
        return _next_choice(space, results, limits)
    if len(results) < MIN_TRIALS:
        return space, f"Too few trials to say: {len(results)} of the {MIN_TRIALS} that it takes."
    reasons, new = [], space
    for side in _SIDES:
        if _is_at_edge(space, results, side):
            bound, reason = _widened(results, side, _further(space, side, limits))
        elif cut := _cut(space, results, side):
            bound, some = cut
            reason = _about_dropped(some, f"from {bound:g} {'up' if side > 0 else 'down'}")
        else:
            continue
        reasons.append(reason)
        if bound is not None:
            new = replace(new, min=bound) if side < 0 else replace(new, max=bound)
    if count(new) < min(3, count(space)):
        return space, "The range is too short to narrow."
    return new, " ".join(reasons) or "The best trials lie inside, and no part is clearly worse."


def _widened(results: Sequence[Result], side: int, bound: float | None) -> tuple[float | None, str]:
    edge = f"best trial is at the {_SIDES[side]} edge"
    if not _improves_towards(results, side):
        return None, f"The {edge}, but the others show no rise towards it."
    if bound is None:
        return None, f"The {edge}, but values beyond it may not be valid."
    return bound, f"Widened to {bound:g}: the {edge}, and the scores improve towards it."


def _about_dropped(some: Sequence[Result], which: str) -> str:
    stopped = sum(each.was_stopped for each in some)
    note = f" ({stopped:,} stopped early)" if stopped else ""
    trials = f"all {len(some):,} trials {which} are" if len(some) > 1 else f"the trial {which} is"
    return f"Narrowed: {trials} among the worst{note}."


def _place(space: Range, value: float, side: int) -> float:
    """Returns how far the value is from one edge, as a share of the range."""
    low, high = extremes(space)
    scale = math.log if space.log else float
    return abs(scale(value) - scale(high if side > 0 else low)) / (scale(high) - scale(low))


def _is_at_edge(space: Range, results: Sequence[Result], side: int) -> bool:
    gaps = [_place(space, each.value, side) for each in results[:NEAR_EDGE_TRIALS]]
    is_outermost = all(side * each.value <= side * results[0].value for each in results)
    return gaps[0] <= EDGE_SHARE or (gaps[0] if is_outermost else max(gaps)) <= NEAR_EDGE_SHARE


def _improves_towards(results: Sequence[Result], side: int) -> bool:
    """Compares the two halves of the trials, since a key that does not matter has a best value too."""
    values = sorted({side * each.value for each in results})
    middle = statistics.median(values)
    near = [each.loss for each in results if side * each.value > middle]
    far = [each.loss for each in results if side * each.value < middle]
    return len(values) > 2 and statistics.median(near) < statistics.median(far)


def _further(space: Range, side: int, limits: Limits) -> float | None:
    """Returns a bound half the range's width further out, or None if there is no room."""
    low, high = extremes(space)
    edge = high if side > 0 else low
    if space.log:
        target = edge * min(max(math.sqrt(high / low), 2), MAX_FACTOR) ** side
    else:
        target = edge + side * max((high - low) / 2, space.step or space.integer)
    bound = _within_limits(edge, target, space.integer, limits, space.log)
    if bound is not None and space.step:
        steps = math.floor(abs(bound - edge) / space.step + 1e-9)
        bound = space.at(int(count(space)) - 1 + steps if side > 0 else -steps) if steps else None
    return bound


def _within_limits(
    edge: float, target: float, is_integer: bool, limits: Limits, is_log: bool
) -> float | None:
    """Moves from `edge` towards `target`. Most keys end at 0 or 1, so it goes at most halfway to those."""
    side = 1 if target > edge else -1
    ends = [0, *(limits.ceilings if side > 0 and not is_integer else ())]
    room = min((side * (end - edge) for end in ends if side * (end - edge) >= 0), default=math.inf)
    change = abs(target - edge)
    if not (is_log and side < 0):
        change = min(change, room / 2)
    if side > 0:
        change = min(change, limits.highest - edge)
    if not 0 < change < math.inf:
        return None
    bound = _rounded(edge + side * change, ROUNDING * min(change, room - change))
    if is_integer:
        bound = round(edge + side * change)
    bound = min(bound, limits.highest) if side > 0 else bound
    return bound if bound not in (0, edge) and limits.accepts(bound) else None


def _rounded(value: float, tolerance: float) -> float:
    shorter = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return next((each for each in shorter if abs(each - value) <= tolerance), value)


def _poor_from(results: Sequence[Result]) -> float:
    """Returns the least loss in the worse half. If most trials tie for the worst, it is theirs."""
    losses = [each.loss for each in results]
    median = statistics.median_low(losses)
    return min((loss for loss in losses if loss > median), default=median)


def _are_clearly_worse(some: Sequence[Result], results: Sequence[Result], ways: int = 1) -> bool:
    """Says whether these trials all rank in the worse half, and lower than luck would put them.

    `ways` is the number of such groups that would have been taken for a finding.
    """
    if len(some) < MIN_TRIALS_TO_DROP or any(each is results[0] for each in some):
        return False
    best = min(each.loss for each in some)
    as_bad = sum(each.loss >= best for each in results)
    chance = ways * math.comb(as_bad, len(some)) / math.comb(len(results), len(some))
    return best >= _poor_from(results) and chance <= MAX_CHANCE


def _tail(results: Sequence[Result], side: int) -> tuple[float, list[Result]]:
    """Returns the outermost good value, and the trials beyond it from the inside out."""
    poor = _poor_from(results)
    good = max(side * each.value for each in results if each.loss < poor or each is results[0])
    outer = (each for each in results if side * each.value > good)
    return side * good, sorted(outer, key=lambda each: side * each.value)


def _cut(space: Range, results: Sequence[Result], side: int) -> tuple[float, list[Result]] | None:
    """Returns a bound at the innermost of the outer trials that are all bad, and those trials."""
    good, outer = _tail(results, side)
    # Around a peak, the two tails together are evidence even if neither is alone.
    both = outer + _tail(results, -side)[1]
    has_peak = _are_clearly_worse(both, results, ways=len(both) + 1)
    for value in dict.fromkeys(each.value for each in outer):
        some = [each for each in outer if side * each.value >= side * value]
        if _place(space, value, side) < MIN_SHARE_TO_DROP:
            return None
        if has_peak or _are_clearly_worse(some, results):
            if count(space) == math.inf:
                edge = space.max if side > 0 else space.min
                value = _rounded(value, ROUNDING * min(abs(value - good), abs(edge - value), abs(value)))
            return value, some
    return None


def by_value(space: Choice, results: Sequence[Result]) -> list[list[Result]]:
    groups: list[list[Result]] = [[] for _ in space.values]
    for result in results:
        groups[index_of(result.value, space.values) or 0].append(result)
    return groups


def _next_choice(space: Choice, results: Sequence[Result], limits: Limits) -> tuple[Choice, str]:
    groups = by_value(space, results)
    is_bad = [limits.may_drop_values and _are_clearly_worse(some, results) for some in groups]
    values = [value for value, bad in zip(space.values, is_bad, strict=True) if not bad]
    reasons = []
    if dropped := [each for some, bad in zip(groups, is_bad, strict=True) if bad for each in some]:
        gone = [value for value, bad in zip(space.values, is_bad, strict=True) if bad]
        reasons.append(_about_dropped(dropped, f"with {short_list(gone)}"))
    # Of two values, the best is always at an edge.
    for side in _SIDES if len(space.values) > 2 and lists_numbers(space) else ():
        if results[0].value == side * max(side * each for each in space.values):
            bound, reason = _widened(results, side, _next_value(space, side, limits))
            reasons.append(reason)
            if bound is not None:
                values = [*values, bound] if side > 0 else [bound, *values]
    return replace(space, values=values), " ".join(reasons) or "No value is clearly worse."


def lists_numbers(space: Choice) -> bool:
    """Beside numbers from 0 up, a negative one is taken for a switch, as in `max_steps: -1`."""
    if not all(type(value) in (int, float) for value in space.values):
        return False
    return sum(value < 0 for value in space.values) != 1


def _is_whole(space: Choice) -> bool:
    return all(type(value) is int for value in space.values)


def _is_geometric(first: float, second: float) -> bool:
    return first * second > 0 and max(first / second, second / first) >= 2


def _next_value(space: Choice, side: int, limits: Limits) -> float | None:
    """Continues a list: by the same factor if that is 2 or more, and else by the same difference."""
    edge, inner = sorted(space.values, reverse=side > 0)[:2]
    if is_geometric := _is_geometric(edge, inner):
        target = edge * min(max(edge / inner, 1 / MAX_FACTOR), MAX_FACTOR)
    else:
        target = 2 * edge - inner
    return _within_limits(edge, target, _is_whole(space), limits, is_geometric and edge > 0)


def _between(first: float, second: float, is_whole: bool) -> float:
    """Whole numbers that at most double get the plain middle, as 24 is between 16 and 32."""
    if is_whole and not (first * second > 0 and max(first / second, second / first) > 2):
        return (first + second) // 2
    middle = first * math.sqrt(second / first) if _is_geometric(first, second) else (first + second) / 2
    middle = _rounded(middle, ROUNDING * min(abs(middle - first), abs(middle - second)))
    return round(middle) if is_whole else middle


def around(space: Choice, best: float, limits: Limits) -> Choice | None:
    """Returns a listed number and a new one on each side of it, or None if there is no room for any."""
    values = [best]
    for side in _SIDES:
        beyond = [each for each in space.values if side * each > side * best]
        if not beyond:
            new = _next_value(space, side, limits)
        else:
            new = _between(best, min(beyond, key=lambda each: side * each), _is_whole(space))
        if new is not None and new not in space.values and limits.accepts(new):
            values.append(new)
    return replace(space, values=sorted(values)) if len(values) > 1 else None
