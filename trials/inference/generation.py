"""Runs `model.generate` on groups of prompts that fit, and splits one prompt's beams if it must."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.batching.microbatch.partition import even_size
from trials.batching.state_snapshot import Snapshot
from trials.inference.beams import can_split_beams, generate_with_split_beams
from trials.inference.errors import RowTooLarge
from trials.inference.merge_outputs import join_groups
from trials.inference.request import Request
from trials.inference.token_budget import MAX_TRIES_ALONE, TokenBudget, limit_in_bytes, oom_guard_for

_SIZES_ATTRIBUTE = "generation_sizes"  # The sizes are stored on the model under this name.


@dataclass
class Sizes:
    """Holds two token budgets, because a beam that shares its prompt needs far less than a whole row."""

    whole_rows: TokenBudget = field(default_factory=TokenBudget)
    shared_rows: TokenBudget = field(default_factory=TokenBudget)

    @property
    def oom_count(self) -> int:
        return self.whole_rows.oom_count + self.shared_rows.oom_count


def generate(model: Any, inputs: Any = None, *, memory_limit: int | str | None = None, **options: Any) -> Any:
    """Returns what `model.generate(inputs, **options)` would return with ample memory.

    The sizes that fit are kept on the model for later calls. It raises `RowTooLarge` if even one beam of one
    prompt does not fit.

    Args:
        model: A transformers model that can generate. It may be compiled, or have PEFT adapters.
        inputs: The prompts, as for `model.generate`.
        memory_limit: Bytes, or an amount such as "2GB", that the device may use, including the weights.
        **options: The other arguments of `model.generate`.
    """
    limit = limit_in_bytes(memory_limit)
    sizes = vars(model).setdefault(_SIZES_ATTRIBUTE, {}).setdefault((str(model.device), limit), Sizes())
    request = Request(model, options if inputs is None else {"inputs": inputs, **options})
    guard = oom_guard_for(model, limit)
    with guard.memory.limited():
        return generate_in_groups(request, guard, sizes)


def ooms_survived(model: Any) -> int:
    """Returns how many out-of-memory errors `generate` has recovered from with this model."""
    return sum(sizes.oom_count for sizes in vars(model).get(_SIZES_ATTRIBUTE, {}).values())


def generate_in_groups(request: Request, guard: OomGuard, sizes: Sizes) -> Any:
    if obstacle := request.obstacle or (not request.count and "an empty batch"):
        return _generate_once(request, guard, obstacle)
    budget, length, beams = sizes.whole_rows, request.length, request.rows_per_prompt
    outputs: list[Any] = []
    counts: list[int] = []
    start = failures_alone = 0
    while start < request.count:
        fitting = budget.rows_at(length) // beams
        count = even_size(request.count - start, max(fitting, 1))
        options = request.for_prompts(start, start + count)
        splits_beams = can_split_beams(request) if count == 1 else False
        if splits_beams and not fitting:
            work = partial(generate_with_split_beams, request, options, sizes.shared_rows)
        else:
            work = partial(request.model.generate, **options)
        before = Snapshot(request.model.device) if request.setting("do_sample") else None
        outcome = guard.run(work)
        if before and isinstance(outcome, OomFailure):
            before.restore()  # The retry must sample the same random numbers.
        if not isinstance(outcome, OomFailure):
            budget.worked(count * beams if fitting else 0, length)
            outputs.append(outcome)
            counts.append(count)
            start, failures_alone = start + count, 0
        elif count > 1 or (splits_beams and fitting):
            budget.failed(count * beams, length)
        elif (failures_alone := failures_alone + 1) == MAX_TRIES_ALONE:
            raise RowTooLarge(start, length, guard.cause(nothing_fits=True))
    return outputs[0] if len(outputs) == 1 else join_groups(request, outputs, counts)


def _generate_once(request: Request, guard: OomGuard, obstacle: str) -> Any:
    outcome = guard.run(partial(request.model.generate, **request.options))
    if isinstance(outcome, OomFailure):
        advice = f"A call with {obstacle} cannot be split. Leave it out, or pass fewer prompts."
        outcome.error.add_note(advice)
        raise outcome.error
    return outcome
