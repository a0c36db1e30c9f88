"""`model.generate` in groups of prompts that fit, and in parts of one prompt's beams if need be."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.inference.beams import can_split_beams, generate_in_parts
from trials.inference.errors import RowTooLarge
from trials.inference.merge_outputs import join_groups
from trials.inference.request import Request
from trials.inference.token_budget import TRIES_ALONE, TokenBudget, even_part, limit_in_bytes, oom_guard_for

_REMEMBERED = "generation_sizes"  # the model's attribute


@dataclass
class Sizes:
    """Two budgets, as a beam that shares its prompt needs far less than a whole row."""

    whole_rows: TokenBudget = field(default_factory=TokenBudget)
    shared_rows: TokenBudget = field(default_factory=TokenBudget)

    @property
    def oom_count(self) -> int:
        return self.whole_rows.oom_count + self.shared_rows.oom_count


def generate(model: Any, inputs: Any = None, *, memory_limit: int | str | None = None, **options: Any) -> Any:
    """What `model.generate(inputs, **options)` returns with ample memory.

    `memory_limit`, such as "2GB", includes the weights. Raises RowTooLarge if one beam of one prompt does
    not fit. The sizes that worked are kept on the model, for each device and limit.
    """
    limit = limit_in_bytes(memory_limit)
    sizes = vars(model).setdefault(_REMEMBERED, {}).setdefault((str(model.device), limit), Sizes())
    request = Request(model, options if inputs is None else {"inputs": inputs, **options})
    attempts = oom_guard_for(model, limit)
    with attempts.memory.limited():
        return generate_in_groups(request, attempts, sizes)


def ooms_survived(model: Any) -> int:
    """How often `generate` has run out of memory with this model, and gone on in smaller passes."""
    return sum(sizes.oom_count for sizes in vars(model).get(_REMEMBERED, {}).values())


def generate_in_groups(request: Request, attempts: OomGuard, sizes: Sizes) -> Any:
    if obstacle := request.obstacle or (not request.count and "an empty batch"):
        return _generate_once(request, attempts, obstacle)
    budget, length, beams = sizes.whole_rows, request.length, request.rows_per_prompt
    outputs: list[Any] = []
    counts: list[int] = []
    start = failures_alone = 0
    while start < request.count:
        fitting = budget.rows_at(length) // beams
        count = even_part(request.count - start, max(fitting, 1))
        options = request.for_prompts(start, start + count)
        splits_beams = can_split_beams(request) if count == 1 else False
        if splits_beams and not fitting:
            work = partial(generate_in_parts, request, options, sizes.shared_rows)
        else:
            work = partial(request.model.generate, **options)
        outcome = _attempt(request, attempts, work)
        if not isinstance(outcome, OomFailure):
            budget.worked(count * beams if fitting else 0, length)
            outputs.append(outcome)
            counts.append(count)
            start, failures_alone = start + count, 0
        elif count > 1 or (splits_beams and fitting):
            budget.failed(count * beams, length)
        elif (failures_alone := failures_alone + 1) == TRIES_ALONE:
            raise RowTooLarge(start, length, attempts.cause(nothing_fits=True))
    return outputs[0] if len(outputs) == 1 else join_groups(request, outputs, counts)


def _attempt(request: Request, attempts: OomGuard, work: Callable[[], Any]) -> Any:
    """A failed attempt gives its random numbers back, so that it leaves no trace in the draws."""
    if not request.setting("do_sample"):
        return attempts.run(work)
    device = request.model.device
    generator: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    place = () if device.type == "cpu" else (device,)
    state = generator.get_rng_state(*place)
    outcome = attempts.run(work)
    if isinstance(outcome, OomFailure):
        generator.set_rng_state(state, *place)
    return outcome


def _generate_once(request: Request, attempts: OomGuard, obstacle: str) -> Any:
    outcome = attempts.run(partial(request.model.generate, **request.options))
    if isinstance(outcome, OomFailure):
        outcome.error.add_note(
            f"A call with {obstacle} cannot be split. Leave it out, or pass fewer prompts."
        )
        raise outcome.error
    return outcome
