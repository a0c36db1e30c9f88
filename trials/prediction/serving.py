"""Answers MLflow's kinds of input. Registered models import `Served` by its released path."""

from collections.abc import Mapping
from typing import Any

import pandas

from trials.data.columns import folded
from trials.data.conversations.layouts import has_turns
from trials.errors import InputError
from trials.prediction.predictor import Predictor
from trials.prediction.served_prompts import prompt_rows


class Served:
    """Serves a saved model of a built-in task.

    Args:
        folder: The model's folder, with its tokenizer.
    """

    def __init__(self, folder: str) -> None:
        self._predictor = Predictor(folder)
        options = self._predictor.options
        self._roles, self._columns = options.head.roles, options.columns

    def predict(self, given: Any) -> pandas.DataFrame:
        """Returns a row of results for each example.

        Args:
            given: A data frame, a mapping, a text, or a list of texts, pairs, lists of words or mappings.
                A model that reads conversations also takes a list of messages, or a list of such lists.
        """
        if has_turns(self._roles):
            rows = prompt_rows(given, self._columns)
        else:
            rows = list(map(self._by_role, self._examples(given)))
        results = pandas.DataFrame(self._predictor.predict(rows))
        return results.astype(object).where(results.notna(), None) if "error" in results else results

    def _by_role(self, example: Any) -> dict[str, Any]:
        roles = [role.name for role in self._roles]
        example = _plain(example)
        if isinstance(example, Mapping):
            names = {folded(str(name)): name for name in example}
            wanted = {role: (folded(self._columns.get(role, role)), folded(role)) for role in roles}
            found = {
                role: _plain(example[names[name]])
                for role, choices in wanted.items()
                for name in reversed(choices)
                if name in names
            }
            if roles[0] in found:
                return found
            if len(example) > 1 and not all(name.isdigit() for name in names):
                column = self._columns.get(roles[0], roles[0])
                raise InputError(f"the input has no column {column!r}, only {list(example)}")
            values = [_plain(value) for value in example.values()]
            example = values[0] if len(values) == 1 else values
        if self._roles[0].kind == "words":
            return {roles[0]: example.split() if isinstance(example, str) else example}
        texts = example if isinstance(example, list | tuple) else [example]
        if not 1 <= len(texts) <= len(roles):
            raise InputError(f"an example has {len(texts)} texts, but the model takes {' and '.join(roles)}")
        return dict(zip(roles, texts, strict=False))

    def _examples(self, given: Any) -> list[Any]:
        if isinstance(given, Mapping):
            given, role = {name: _plain(column) for name, column in given.items()}, self._roles[0]
            is_table = all(isinstance(column, list) for column in given.values())
            cell = given.get(self._columns.get(role.name), given.get(role.name))
            is_sentence = (
                is_table and role.kind == "words" and any(isinstance(word, str) for word in cell or ())
            )
            given = pandas.DataFrame(given) if is_table and not is_sentence else [given]
        if isinstance(given, pandas.DataFrame):
            return given.to_dict("records")
        given = _plain(given)
        return [given] if isinstance(given, str) else list(given)


def _plain(value: Any) -> Any:
    """Turns the arrays of MLflow's server back into lists."""
    return value.tolist() if hasattr(value, "tolist") else value
