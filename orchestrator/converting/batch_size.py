"""Works out the examples of an optimizer step from the batch of a device, accumulation and the processes."""

import itertools
import math
import re

from orchestrator.config.schema.search_space import Choice, Range, count
from orchestrator.converting.distributions import stepped
from orchestrator.converting.program import Program
from orchestrator.converting.sweep_file import Argument, SweepFile, values_of

FACTORS = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}  # with Trainer's defaults
# What a script might call each factor.
_OTHER_NAMES = {
    "per_device_train_batch_size": re.compile(
        r"(?!.*(eval|val|test)).*(batch|(^|[_.-])bsz?$)", re.IGNORECASE
    ),
    "gradient_accumulation_steps": re.compile(r".*(accum|grad.?acc)", re.IGNORECASE),
}
_CONFIG_FILE = re.compile(r"config(_file|_path)?")
_MAX_PRODUCTS = 1000


def batch_size(
    given: dict[str, Argument], arguments: list[Argument], processes: int, program: Program, file: SweepFile
) -> Choice | Range:
    """Returns the batch sizes. Raises ValueError, with the reason, if a factor is not known."""
    missing = {name: _missing_factor(name, arguments, program) for name in FACTORS if name not in given}
    spaces = {name: Choice([missing[name]]) if name in missing else given[name].space for name in FACTORS}
    place = next(iter(given.values())).place
    if processes > 1 or any(value > 1 or not program.is_read for value in missing.values()):
        terms = [*given, *(f"{value} for {name}" for name, value in missing.items())]
        terms += [f"{processes} processes"] if processes > 1 else []
        file.note(place, f"training.batch_size is {' times '.join(terms)}")
    fewer, more = sorted(spaces.values(), key=count)
    if count(fewer) == 1 and isinstance(more, Range):
        factor = values_of(fewer)[0] * processes
        if factor == 1:
            return more
        if not more.log:
            return stepped(more.min * factor, more.max * factor, (more.step or 1) * factor)
    pairs = count(fewer) * count(more)
    if pairs > _MAX_PRODUCTS or any(isinstance(space, Range) and space.log for space in spaces.values()):
        low, high = (math.prod(end(values_of(each)) for each in spaces.values()) for end in (min, max))
        file.note(place, "approximated: the batch size is a log range from the least product to the greatest")
        return Range(low * processes, high * processes, log=True, integer=True)
    products = sorted({math.prod(pair) * processes for pair in itertools.product(_all(fewer), _all(more))})
    if len(products) < pairs:
        message = (
            f"the {pairs} pairs of batch and accumulation give {len(products)} batch sizes, each tried once"
        )
        file.note(place, message)
    return Choice(products)


def _missing_factor(name: str, arguments: list[Argument], program: Program) -> int:
    for argument in arguments:
        is_other_name = argument.identifier not in FACTORS and _OTHER_NAMES[name].match(argument.name)
        if is_other_name and not program.parses_trainers_names:
            raise ValueError(f"{argument.name} may set {name}")
        if _CONFIG_FILE.fullmatch(argument.identifier):
            raise ValueError(f"the file of {argument.name} may set {name}")
    value = program.own_value(name, FACTORS[name])
    if value is None or not 1 <= value <= 2**20:
        raise ValueError(f"the script works out its own {name}")
    return value


def _all(space: Choice | Range) -> list[float]:
    return (
        space.values if isinstance(space, Choice) else [space.at(step) for step in range(int(count(space)))]
    )
