"""Turns W&B's parameters into lists of values and ranges."""

import json
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any

from orchestrator.config.schema.search_space import Choice, Range
from orchestrator.converting.sweep_file import Argument, SweepFile, as_number, is_number
from trials.errors import suggestion

NAME = re.compile(r"(?=.{1,150}$)\w[\w-]*(\.[\w-]+){0,19}")
_BOUNDS, _NORMAL = {"min": None, "max": None}, {"mu": 0, "sigma": 1}
# Each distribution's keys, with their defaults. Those in `_QUANTIZED` also exist with the prefix `q_`.
_KEYS: dict[str, dict[str, Any]] = {
    "int_uniform": _BOUNDS,
    "uniform": _BOUNDS,
    "log_uniform": _BOUNDS,
    "log_uniform_values": _BOUNDS,
    "inv_log_uniform": _BOUNDS,
    "inv_log_uniform_values": _BOUNDS,
    "normal": _NORMAL,
    "log_normal": _NORMAL,
    "beta": {"a": 1, "b": 1},
}
_QUANTIZED = ("uniform", "log_uniform", "log_uniform_values", "normal", "log_normal", "beta")
_KEYS |= {f"q_{name}": _KEYS[name] | {"q": 1} for name in _QUANTIZED}
_LISTED = ("constant", "categorical", "categorical_w_probabilities")
_LOG_POINTS = 32

Note = Callable[[str], None]


def read_parameters(file: SweepFile, is_grid: bool) -> list[Argument]:
    """Returns the parameters, nested ones under their dotted names."""
    return list(_parameters(file, file.tree["parameters"], "parameters", "", is_grid))


def _parameters(
    file: SweepFile, node: dict[str, Any], outer: str, prefix: str, is_grid: bool
) -> Iterator[Argument]:
    for key, entry in node.items():
        name, place = prefix + key, f"{outer}.{key}"
        note = partial(file.note, place)
        if not NAME.fullmatch(name):
            note("left out: a name has at most 150 letters, digits, _ and -, with single dots between them")
        elif not isinstance(entry, dict):
            note("left out: it must be a mapping with value, values, or min and max")
        elif isinstance(entry.get("parameters"), dict) and entry["parameters"]:
            file.note_others(entry, place, ["parameters"])
            note(f"W&B passes these as one mapping. Here each has a dotted name, such as {name}.NAME")
            yield from _parameters(file, entry["parameters"], f"{place}.parameters", f"{name}.", is_grid)
        else:
            try:
                space, used = _space(file.values(entry, place), is_grid, note)
            except ValueError as error:
                note(f"left out: {error}")
            except ArithmeticError:
                note("left out: its numbers are too large")
            else:
                file.note_others(entry, place, ["distribution", *used])
                yield Argument(name, place, space)


def _space(entry: dict[str, Any], is_grid: bool, note: Note) -> tuple[Choice | Range, list[str]]:
    """Returns the space, and the keys that it was made from."""
    name = entry.get("distribution")
    if name is None or name in _LISTED:
        if "values" in entry and not (name == "constant" and "value" in entry):
            return _choice(entry["values"], entry.get("probabilities"), note), ["values", "probabilities"]
        if "value" in entry:
            return Choice([entry["value"]]), ["value"]
        if name or not _BOUNDS.keys() <= entry.keys():
            raise ValueError("it needs value, values, or min and max")
        name = "int_uniform" if all(type(as_number(entry[key])) is int for key in _BOUNDS) else "uniform"
    if not isinstance(name, str) or name not in _KEYS:
        raise ValueError(f"W&B has no such distribution. {suggestion(str(name), [*_KEYS, *_LISTED])}")
    numbers = {key: as_number(entry.get(key, default)) for key, default in _KEYS[name].items()}
    for key, number in numbers.items():
        if not is_number(number):
            raise ValueError(f"{name} needs a number as {key}")
        if key in ("q", "a", "b", "sigma") and number <= 0:
            raise ValueError(f"{key} must be above 0")
    return _range(name, numbers, is_grid, note), list(numbers)


def _choice(values: Any, probabilities: Any, note: Note) -> Choice:
    if not isinstance(values, list):
        note("values is no list, and is taken as the one value")
        values = [values]
    if isinstance(probabilities, list) and len(probabilities) == len(values):
        values = [value for value, chance in zip(values, probabilities, strict=True) if chance != 0]
        probabilities = [chance for chance in probabilities if chance != 0]
        is_even = all(chance == probabilities[0] for chance in probabilities)
    else:
        is_even = probabilities is None
    if not is_even:
        note("approximated: probabilities are left out, so each value that could be drawn is as likely")
    if not values:
        raise ValueError("it has no values")
    if len(unique := distinct(values)) < len(values):
        note("a value that is listed twice is tried once")
    return Choice(unique)


def distinct(values: list[Any]) -> list[Any]:
    first: dict[Any, Any] = {}
    for value in values:
        first.setdefault(value if is_number(value) else json.dumps(value, sort_keys=True), value)
    return list(first.values())


def _range(name: str, numbers: dict[str, Any], is_grid: bool, note: Note) -> Choice | Range:
    shape, is_log = name.removeprefix("q_"), "log" in name
    low, high = _bounds(shape, numbers, note)
    if low > high:
        raise ValueError("min is above max")
    if is_log and low <= 0:
        raise ValueError("a log range needs bounds above 0")
    if not math.isfinite(high - low):
        raise OverflowError
    if name == "int_uniform":
        if low % 1 or high % 1:
            raise ValueError("int_uniform needs whole numbers as bounds")
        return stepped(low, high, 1)
    if name == "q_uniform" and is_grid:
        low, high, step = (Decimal(str(numbers[key])) for key in ("min", "max", "q"))
        last = low + step * max(math.ceil((high - low) / step) - 1, 0)
        note(f"it ends at {last:g}, since W&B's grid leaves out max")
        return stepped(low, last, step)
    if "q" in numbers:
        return _multiples(low, high, Decimal(str(numbers["q"])), is_log, note)
    return Choice([low]) if low == high else Range(float(low), float(high), is_log)


def _bounds(shape: str, numbers: dict[str, Any], note: Note) -> tuple[Any, Any]:
    if shape in ("log_uniform", "inv_log_uniform"):
        exponents = (-numbers["max"], -numbers["min"]) if "inv" in shape else (numbers["min"], numbers["max"])
        low, high = (_rounded(math.exp(exponent)) for exponent in exponents)
        advice = ". If they were meant as values, write those" if 0 < numbers["min"] < 1 else ""
        note(f"to W&B the bounds of {shape} are exponents of e, so it spans {low:g} to {high:g}{advice}")
        return low, high
    if "min" in numbers:
        return numbers["min"], numbers["max"]
    if shape == "beta":
        if numbers["a"] == numbers["b"] == 1:
            return 0, 1
        from scipy.special import betaincinv

        bounds = [betaincinv(float(numbers["a"]), float(numbers["b"]), share) for share in (0.025, 0.975)]
    else:
        bounds = [numbers["mu"] + sigmas * numbers["sigma"] for sigmas in (-2, 2)]
    low, high = (_rounded(math.exp(bound) if shape == "log_normal" else bound) for bound in bounds)
    note(f"approximated: {shape} becomes an even spread over its central 95%, {low:g} to {high:g}")
    return low, high


def _rounded(number: float) -> float:
    return float(f"{number:.10g}")


def _multiples(low: float, high: float, step: Decimal, is_log: bool, note: Note) -> Choice | Range:
    def nearest(number: float) -> Decimal:
        return round(Decimal(str(number)) / step) * step

    first, last = nearest(low), nearest(high)
    if first == last or not is_log:
        note(f"approximated: the multiples of {step} are equally likely, where W&B rounds a draw to one")
        return stepped(first, last, step)
    if step == 1 and first >= 1 and last - first > _LOG_POINTS:
        return Range(int(first), int(last), log=True, integer=True)
    if step % 1 and first > 0 and last - first > _LOG_POINTS * step:
        note(f"approximated: a log range takes no step, so its values are not rounded to multiples of {step}")
        return Range(float(first), float(last), log=True)
    points = (low * (high / low) ** (index / (_LOG_POINTS - 1)) for index in range(_LOG_POINTS))
    note(f"approximated: a log range takes no step, so this lists multiples of {step} on a log scale")
    return Choice(distinct([float(each) if step % 1 else int(each) for each in map(nearest, points)]))


def stepped(low: Any, high: Any, step: Any) -> Choice | Range:
    """Returns every `step` from `low` to `high`, as whole numbers if they all are."""
    kind = float if low % 1 or step % 1 else int
    low, high, step = kind(low), kind(high), kind(step)
    if step > high - low:  # The loader's check is in floats too, where 0.3 - 0.2 is under 0.1.
        return Choice(distinct([low, high]))
    return Range(low, high, integer=kind is int, step=None if step == 1 and kind is int else step)
