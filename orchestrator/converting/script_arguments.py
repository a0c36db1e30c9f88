"""Lays out the arguments that the script itself must get, as `script.args` and its swept keys."""

import json
from collections import Counter
from dataclasses import replace
from typing import Any

from orchestrator.config.dotted_keys import enclosing_keys, put
from orchestrator.config.schema.search_space import Choice, Range
from orchestrator.config.uris import is_script_secret
from orchestrator.config.validation.script import OVERRIDDEN
from orchestrator.converting.command import Command
from orchestrator.converting.distributions import NAME, distinct
from orchestrator.converting.program import Program
from orchestrator.converting.sweep_file import Argument, SweepFile
from trials.script_values import script_values


def in_effect(command: Command, parameters: list[Argument], file: SweepFile) -> list[Argument]:
    """Returns the arguments in the order of the command line, where a later one overrules an earlier one."""
    flags = [
        [each for each in items if isinstance(each, Argument)] for items in (command.before, command.after)
    ]
    arguments = [*flags[0], *parameters, *flags[1]]
    last = {argument.name: argument for argument in arguments}
    named = {parameter.name for parameter in parameters}
    kept = []
    for argument in arguments:
        # A flag that only the command repeats may be one that appends.
        if (winner := last[argument.name]) is argument or argument.name not in named:
            kept.append(argument)
        else:
            where = "command" if winner.words else winner.place
            file.note(argument.place, f"{argument.name} is left out here: {where} sets it later")
    return kept


def script_arguments(
    command: Command, arguments: list[Argument], program: Program, file: SweepFile
) -> tuple[dict[str, Any] | list[str], dict[str, Choice | Range]]:
    """Returns the config's `script.args`, and the spaces of the arguments that go under `parameters`."""
    places = {argument.place for argument in arguments}
    items = [each for each in command.before + command.after if isinstance(each, str) or each.place in places]
    parameters = [_as_passed(each, command, program, file) for each in arguments if not each.words]
    names = Counter(argument.name for argument in arguments)
    is_mapping = (
        command.prefix == "--"
        and all(isinstance(item, Argument) for item in items)
        and all(
            count == 1 and names.keys().isdisjoint(enclosing_keys(name)[1:]) for name, count in names.items()
        )
    )
    if is_mapping:
        mapping: dict[str, Any] = {}
        for argument in [*(each for each in arguments if each.words), *parameters]:
            if argument.is_fixed:
                put(mapping, argument.name, argument.values[0])
        return mapping, {each.name: each.space for each in parameters if not each.is_fixed}
    words = [word for item in items for word in ([item] if isinstance(item, str) else item.words or ())]
    spaces = _named(parameters, command.prefix, program, file)
    for each in parameters:
        if each.is_fixed or each.name in spaces:
            words += _words(each, command.prefix, each.name in spaces)
    return words, spaces


def _named(
    parameters: list[Argument], prefix: str, program: Program, file: SweepFile
) -> dict[str, Choice | Range]:
    """Returns the parameters that stand beside a list, under `parameters`."""
    spaces: dict[str, Choice | Range] = {}
    within: dict[str, str] = {}  # a name -> one that is it, or lies within it
    for each in sorted(parameters, key=lambda each: each.is_fixed):
        # Only a named argument reaches wandb.config, or has its boolean fitted to the script's parser.
        needs_name = program.uses_wandb or (prefix == "--" and isinstance(each.values[0], bool | dict))
        if each.is_fixed and (not needs_name or _is_secret(each)):
            continue
        outer = enclosing_keys(each.name)
        if not (other := within.get(each.name) or next((name for name in outer if name in spaces), None)):
            spaces[each.name] = each.space
            within |= dict.fromkeys(outer, each.name)
        elif not each.is_fixed:
            file.note(each.place, f"left out: {other} is swept, and one swept name cannot hold another")
    return spaces


def _words(argument: Argument, prefix: str, is_named: bool) -> list[str]:
    """Returns an argument's place in the list. There a trial's value takes the form of the first one."""
    value = argument.values[0]
    if prefix != "--":
        return [f"{prefix}{argument.name}={_text(value)}"]
    if is_named:
        return [f"--{argument.name}={_text(value)}"]
    values = value if isinstance(value, list) else [value]
    if value is None or (len(values) == 1 and _text(values[0]).startswith("-")):
        return [] if value is None else [f"--{argument.name}={_text(values[0])}"]
    return [f"--{argument.name}", *map(_text, values)]


def _text(value: Any) -> str:
    return (
        str(value)
        if isinstance(value, str | bool)
        else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    )


def _as_passed(argument: Argument, command: Command, program: Program, file: SweepFile) -> Argument:
    """W&B passes any value as one word, in Python's spelling. A parser of the script's own expects that."""
    name = argument.identifier
    if not argument.is_fixed and (name in OVERRIDDEN or _is_secret(argument)):
        reason = (
            "the sweep overrides it" if name in OVERRIDDEN else "it looks like a secret, which is not swept"
        )
        file.note(argument.place, f"only its first value is kept: {reason}")
        argument = replace(argument, space=Choice(argument.values[:1]))
    kinds = {type(value) for value in argument.values}
    if kinds & {list, dict} and (program.declares(argument.name) or not all(map(_fits, argument.values))):
        values = [str(value) if isinstance(value, list | dict) else value for value in argument.values]
        argument = replace(argument, space=Choice(distinct(values)))
    elif dict in kinds:
        file.note(argument.place, "W&B passes a mapping as one word. Here each of its keys is an argument")
    elif list in kinds and command.prefix == "--":
        file.note(
            argument.place, "W&B passes a list as one word, here its items follow the flag. Or quote it"
        )
    if type(None) in kinds:
        passed = "passes no argument" if command.prefix == "--" else "is passed as null"
        file.note(argument.place, f"a null {passed}, where W&B passes the text None")
    return argument


def _is_secret(argument: Argument) -> bool:
    return any(is_script_secret(*each) for each in script_values({"args": {argument.name: argument.values}}))


def _fits(value: Any) -> bool:
    """Says whether `script.args` takes a value: each key must be a name, and each item a single value."""
    if isinstance(value, list):
        return bool(value) and not any(item is None or isinstance(item, list | dict) for item in value)
    if isinstance(value, dict):
        is_named = all(NAME.fullmatch(key) and "." not in key for key in value)
        return bool(value) and is_named and all(map(_fits, value.values()))
    return True
