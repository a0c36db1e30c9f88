"""Moves Trainer's arguments from the script's command line to `training`."""

from dataclasses import dataclass, field, replace

from orchestrator.config.schema.search_space import Choice, Range
from orchestrator.config.schema.training_arguments import refusal
from orchestrator.converting.batch_size import FACTORS, batch_size
from orchestrator.converting.command import Command
from orchestrator.converting.distributions import distinct
from orchestrator.converting.program import Program
from orchestrator.converting.sweep_file import Argument, SweepFile, values_of
from orchestrator.converting.training_fields import (
    FIELDS,
    GROUPS,
    OVERRULED,
    PRECISIONS,
    RENAMED,
    Check,
    boolean,
    whole,
)

_ON_THE_HOST = ("use_cpu", "no_cuda")
_UNFIT = "training does not take all of its values"


@dataclass
class Training:
    spaces: dict[str, Choice | Range] = field(default_factory=dict)  # by the name under `training`
    taken: set[str] = field(default_factory=set)  # the places of the arguments that the script no longer gets
    is_on_cpu: bool = False


@dataclass
class _Candidate:
    argument: Argument
    space: Choice | Range  # in the field's type
    obstacle: str | None  # why it must stay with the script


def move_to_training(
    arguments: list[Argument], command: Command, program: Program, file: SweepFile
) -> Training:
    training, processes = Training(), command.processes
    for argument in arguments:
        _leave_out_if_overruled(argument, program, training, file)
    arguments = [argument for argument in arguments if argument.place not in training.taken]
    candidates = _candidates(arguments, program, training, file)
    others = {argument.identifier for argument in arguments} - {*candidates, *RENAMED}
    others |= {RENAMED[name][0] if name in RENAMED else name for name in command.other_names}
    _keep_groups_together(candidates, others, program)
    factors = {
        name: replace(each.argument, space=each.space)
        for name, each in candidates.items()
        if name in FACTORS and not each.obstacle
    }
    try:
        if factors:
            training.spaces["batch_size"] = batch_size(factors, arguments, processes, program, file)
    except ValueError as error:
        for name in factors:
            candidates[name].obstacle = str(error)
    if processes > 1 and "batch_size" not in training.spaces:
        file.note("command", f"a step had {processes} times the script's batch: set training.batch_size")
    for name, each in candidates.items():
        if each.obstacle:
            file.note(each.argument.place, f"{each.argument.name} stays under script.args: {each.obstacle}")
            continue
        training.taken.add(each.argument.place)
        if name not in FACTORS:
            training.spaces[name] = each.space
    moved = [each.argument.identifier for each in candidates.values() if not each.obstacle]
    unseen = [name for name in moved if not (program.parses_trainers_names or program.takes(name))]
    if unseen and program.is_read:
        file.note("program", f"it never names {', '.join(unseen)}, so only its Trainer gets that")
    return training


def _leave_out_if_overruled(
    argument: Argument, program: Program, training: Training, file: SweepFile
) -> None:
    name = argument.identifier
    if name == "output_dir":
        file.note(argument.place, "each trial writes to a folder of its own, and not to output_dir")
    if name not in OVERRULED.split():
        return
    # A second word after the flag may be a positional argument.
    if program.takes(name) or (len(argument.words or ()) > 2 and name != "report_to"):
        file.note(argument.place, f"the script gets {name}, but not its Trainer: {refusal(name)}")
        return
    training.taken.add(argument.place)
    if name in _ON_THE_HOST and _typed(argument.space, boolean) == Choice([True]):
        training.is_on_cpu = True
    else:
        file.note(argument.place, f"{name} is left out: {refusal(name)}")


def _candidates(
    arguments: list[Argument], program: Program, training: Training, file: SweepFile
) -> dict[str, _Candidate]:
    """Returns the arguments that have one of Trainer's names, by today's name."""
    checks = FIELDS | dict.fromkeys(FACTORS, whole(1, 2**20))
    candidates: dict[str, _Candidate] = {}
    for argument in arguments:
        written = argument.identifier
        name, check = RENAMED.get(written, (written, checks.get(written)))
        if not check:
            continue
        space = _typed(argument.space, check)
        obstacle = program.claim(written) or (None if space else _UNFIT)
        if name != written and program.takes(written):  # The script has done the renaming.
            obstacle = obstacle or "the script takes it under this name"
        winner = _Candidate(argument, space or argument.space, obstacle)
        if loser := candidates.get(name):
            if _rank(loser, name) > _rank(winner, name):
                winner, loser = loser, winner
            if reason := winner.obstacle or loser.obstacle:
                winner.obstacle = reason
                file.note(loser.argument.place, f"{loser.argument.name} stays under script.args: {reason}")
            else:
                training.taken.add(loser.argument.place)
                message = f"{loser.argument.name} is left out: {winner.argument.name} overrules it"
                file.note(loser.argument.place, message)
        candidates[name] = winner
    return candidates


def _rank(candidate: _Candidate, name: str) -> tuple[bool, bool]:
    """Ranks two names for one field as transformers 4 did: any warmup_steps but 0 overrules the ratio."""
    is_old_name = candidate.argument.identifier != name
    is_set = candidate.argument.values not in ([0], ["0"], ["False"], ["false"])
    return is_set, is_old_name != (name == "warmup_steps")


def _typed(space: Choice | Range, check: Check) -> Choice | Range | None:
    """Returns the space in a field's type, or None if the field would refuse or change any value."""
    try:
        if isinstance(space, Choice):
            return Choice(distinct([check(value) for value in space.values]))
        low, high = check(space.min), check(space.max)
        if isinstance(low, bool | str):
            return _typed(Choice([space.min, space.max]), check) if space.integer and space.max == 1 else None
        if space.integer and space.min < 0:  # A max_steps of -1 has no 0 beside it.
            return None
        if not space.integer:
            check(space.at(1) if space.step else space.min + (space.max - space.min) * 0.5**0.5)
    except (ValueError, RecursionError, OverflowError):
        return None
    if not space.integer:
        # Between two whole numbers a range of steps holds only whole numbers.
        return None if type(high) is int else replace(space, min=float(low), max=high)
    if type(high) is int:
        return space
    if (low, high) != (space.min, space.max):
        return Choice([low, high])
    return None if space.log else replace(space, step=space.step or 1)


def _keep_groups_together(candidates: dict[str, _Candidate], others: set[str], program: Program) -> None:
    """Leaves a field to the script if it would overrule a value that the script keeps."""
    for group in (*GROUPS, {*FACTORS, "train_batch_size"}, *({name} for name in others)):
        members = {name: each for name, each in candidates.items() if name in group}
        kept = group & others | {name for name, each in members.items() if each.obstacle}
        is_on = (any(values_of(each.space)) for each in members.values())
        if kept:
            reason = f"the script keeps {min(kept)}"
        elif set(members) in PRECISIONS and all(is_on):
            reason = "a config cannot turn on both precisions"
        elif set(members) == {"num_train_epochs"} and program.own_value("max_steps", -1) not in (-1, 0):
            reason = "under training it would replace the script's max_steps"
        else:
            continue
        for each in members.values():
            each.obstacle = each.obstacle or reason
