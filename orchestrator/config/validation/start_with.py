"""Reads `search.start_with`: settings that lie in the space, and may name only some of its keys."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.config.dotted_keys import enclosing_keys, is_within, join
from orchestrator.config.parsing.scalars import as_node, shown
from orchestrator.config.schema.search_space import Params, Space, index_of
from orchestrator.config.schema.sections import SHORT_FORMS, is_short_form
from orchestrator.config.validation.parameters import swept_setting, value_in
from orchestrator.config.validation.type_checker import Checker
from trials.errors import suggestion

_KEY = "search.start_with"
_EXAMPLE = "{training.learning_rate: 3e-4}"


def read_start_with(
    node: Any, space: Space, linked: Collection[str], ever_swept: Collection[str], checker: Checker
) -> list[Params]:
    """Returns each entry by dotted keys, with values as a trial would have them.

    `ever_swept` also has the keys that an override or a condition has taken out of the space.
    """
    errors = checker.errors
    if node is not None and not isinstance(node, list):
        errors.add(_KEY, f"got {shown(node)}, but it must be a list of mappings, as in [{_EXAMPLE}]")
    # Without the whole space, a sound entry would look wrong.
    if not isinstance(node, list) or errors.found_in("parameters"):
        return []
    reader, found = _Reader(space, linked, {*ever_swept, *space, *linked}, checker), {}
    for index, entry in enumerate(node):
        place = f"{_KEY}[{index}]"
        if not (isinstance(entry, dict) and entry):
            got = "an empty mapping" if entry == {} else shown(entry)
            errors.add(place, f"got {got}, but an entry must map swept keys to values, as in {_EXAMPLE}")
        elif params := reader.read(entry, place):
            if (identity := json.dumps(params, sort_keys=True)) in found:
                errors.warn(place, "this repeats an earlier entry, and no setting is tried twice")
            found[identity] = params
    return list(found.values())


@dataclass(frozen=True)
class _Reader:
    space: Space
    linked: Collection[str]
    known: set[str]
    checker: Checker

    def read(self, entry: dict[str, Any], place: str) -> Params:
        errors, params = self.checker.errors, {}
        for key, written_as, node in self._leaves(entry, ""):
            at = join(place, written_as)
            try:
                if key in params:
                    raise ValueError("this key is given twice in the entry. Keep one")
                if key in self.space:
                    setting = swept_setting(key, self.checker.catalog)
                    params[key] = value_in(self.space[key], setting, node, self.checker)
                elif key in self.known and key not in self.linked:
                    errors.warn(at, "this key is no longer swept, so the entry goes without it")
                else:
                    raise ValueError(self._not_sampled(key))
            except ValueError as error:
                errors.add(at, str(error))
        if not errors.found_in(place):
            self._meet_conditions(params, place)
        return {key: params[key] for key in self.space if key in params}

    def _leaves(self, mapping: dict[str, Any], outer: str) -> Iterator[tuple[str, str, Any]]:
        """Yields each value with its key, and the key as written. A swept key's value may be a mapping."""
        for name, node in mapping.items():
            key = join(outer, name)
            if key not in self.known and isinstance(node, dict) and node:
                yield from self._leaves(node, key)
            elif key not in self.known and is_short_form(key, node):
                yield join(key, SHORT_FORMS[key]), key, node
            else:
                yield key, key, node

    def _not_sampled(self, key: str) -> str:
        if key in self.linked:
            return "this key is linked, so its value follows another's. Give the key that its from names"
        if outer := next((each for each in enclosing_keys(key) if each in self.space), None):
            return f"{outer} is swept as a whole. Give it one of its values"
        near = [each for each in self.space if each.endswith(f".{key}") or is_within(each, key)]
        hint = f"Did you mean {near[0]}?" if near else suggestion(key, self.space) if self.space else ""
        return f"this key is not swept. Add it to parameters, or remove it here. {hint}".strip()

    def _meet_conditions(self, params: Params, place: str) -> None:
        """Adds the value that a named key's `when` needs, since another would leave that key out."""
        for key in reversed(list(self.space)):
            for deciding, allowed in self.space[key].when.items() if key in params else ():
                if deciding not in params and len(allowed) == 1:
                    params[deciding] = allowed[0]
                elif deciding not in params or index_of(params[deciding], allowed) is None:
                    values = " or ".join("null" if each is None else shown(as_node(each)) for each in allowed)
                    problem = f"this key is swept only where {deciding} is {values}"
                    self.checker.errors.add(join(place, key), f"{problem}. Set that too, or remove this key")
