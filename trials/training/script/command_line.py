"""Gives a script its command line, and finds out which arguments it takes."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from trials.batching.patching import replaced
from trials.errors import InputError, suggestion
from trials.training.script.private_names import actions_of, left_by_fire

_ASSIGNMENT = re.compile(r"([+~]*)([\w.@/][\w.@/-]*)=(.*)", re.DOTALL)
_FALSE = "=False"

OwnValue = Callable[[str, str], str]


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Joins the names of nested mappings with dots."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


class CommandLine:
    """Holds the words of `script.args`. `own_value(name, text)` may replace a value, such as an output's."""

    def __init__(self, section: Mapping[str, Any], own_value: OwnValue = lambda name, text: text) -> None:
        listed, named = section.get("argv"), flattened(section.get("args") or {})
        self._own_value = own_value
        self._listed = self._with_own_values(listed or [])
        self._words: dict[str, list[str]] = {}  # by name
        self._switches: dict[str, bool] = {}  # by the word
        self._options: set[str] = set()  # that the script's parsers take
        self.read: set[str] = set()
        has_flags = any(word.startswith("--") for word in self._listed)
        assigns = listed is not None and (any(map(_ASSIGNMENT.fullmatch, listed)) or not has_flags)
        for name, value in named.items():
            has_flag = self._drop_flag(name)
            self._words[name] = (self._assignment if assigns and not has_flag else self._flag)(name, value)

    @property
    def words(self) -> list[str]:
        return [*self._listed, *(word for words in self._words.values() for word in words)]

    def take(self, name: str) -> None:
        """Notes that the script has got an argument's value in another way."""
        self.read.update(self._words.get(name, ()))

    def note_left_over(self) -> None:
        """Call it from the script's stack, on which a parser may be waiting with words that it has read."""
        self.read.difference_update(_untracked(left_by_fire()))

    def refuse_ignored(self, script: str) -> None:
        for name, words in self._words.items():
            if words and self.read.isdisjoint(words):
                raise InputError(f"script.args.{name}: {script} ignores it. {self._advice(name)}")
        for word in self._listed:
            if word not in self.read:
                raise InputError(f"script.args: {script} ignores {word}. {self._advice(word.lstrip('-'))}")

    @contextmanager
    def installed(self, script: str, refuse: Callable[[str], NoReturn]) -> Iterator[None]:
        """Sets `sys.argv`. An error of argparse goes to `refuse`, since its text would reach only the log."""
        parse = argparse.ArgumentParser.parse_known_args

        def parse_known_args(parser: Any, args: Any = None, namespace: Any = None) -> Any:
            given = _untracked(sys.argv)[1:] if args is None else _untracked(args)
            if set(given).isdisjoint(self.words):
                return parse(parser, given, namespace)
            actions = {option: action for action in actions_of(parser) for option in action.option_strings}
            self._options.update(option.lstrip("-") for option in actions)
            fitted = [each for word in given for each in self._fitted(word, actions)]
            # With abbreviations, --lr would set --lr_decay.
            with replaced(parser, "allow_abbrev", False):
                found, left = parse(parser, fitted, namespace)
            self.read.update(set(given) - set(left))
            return found, _Words(left, self.read)

        def error(parser: Any, message: str) -> NoReturn:
            unknown = re.match(r"unrecognized arguments: -*([^\s=]+)", message)
            advice = self._advice(unknown[1]) if unknown else "Set its arguments under script.args"
            refuse(f"script.args: the script's parser says: {message}. {advice}")

        with (
            replaced(sys, "argv", _Words([script, *self.words], self.read)),
            replaced(argparse.ArgumentParser, "parse_known_args", parse_known_args),
            replaced(argparse.ArgumentParser, "error", error),
        ):
            yield

    def _fitted(self, word: str, actions: Mapping[str, argparse.Action]) -> list[str]:
        """Writes a boolean in the way that the parser's action takes it."""
        flag = word.removesuffix(_FALSE)
        if word not in self._switches or flag not in actions:
            return [word]
        action, is_on = actions[flag], self._switches[word]
        if action.nargs != 0:  # `type=bool` takes any text but the empty one for true.
            return [f"{flag}={'' if action.type is bool and not is_on else is_on}"]
        if is_on:
            return [flag]
        negations = (f"--no-{flag[2:]}", f"--no_{flag[2:]}", f"--no{flag[2:]}")
        negation = [each for each in negations if each in actions and actions[each].dest == action.dest][:1]
        is_stuck = not negation and action.const is not None and action.default == action.const
        return [word] if is_stuck else negation  # The parser refuses the word.

    def _flag(self, name: str, value: Any) -> list[str]:
        if value is None:
            return []
        flag = f"--{name}"
        if isinstance(value, bool):
            word = flag if value else flag + _FALSE
            self._switches[word] = value
            return [word]
        texts = [self._text(name, each) for each in (value if isinstance(value, list) else [value])]
        # A value such as -1e-5 would be taken for a flag.
        return [f"{flag}={texts[0]}"] if len(texts) == 1 and texts[0].startswith("-") else [flag, *texts]

    def _assignment(self, name: str, value: Any) -> list[str]:
        word = f"{name}={self._text(name, value)}"
        for each in list(self._listed):
            if (match := _ASSIGNMENT.fullmatch(each)) and match[2] == name:
                self._listed.remove(each)
                word = match[1] + word.lstrip("+~")  # Hydra's + adds a key.
        return [word]

    def _drop_flag(self, name: str) -> bool:
        """Takes a flag and its values out of the list. Returns whether it was there."""
        kept, is_inside = [], False
        for word in self._listed:
            is_value = is_inside and not (word.startswith("--") or _ASSIGNMENT.fullmatch(word))
            is_inside = is_value or word == f"--{name}"
            if not (is_inside or word.startswith(f"--{name}=")):
                kept.append(word)
        was_there, self._listed = kept != self._listed, kept
        return was_there

    def _text(self, name: str, value: Any) -> str:
        if isinstance(value, str):
            return self._own_value(name, value)
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)

    def _with_own_values(self, words: list[str]) -> list[str]:
        def own(before: str, word: str) -> str:
            name, equals, text = word.partition("=")
            if equals:
                return f"{name}={self._own_value(name.lstrip('-+'), text)}"
            is_value = before.startswith("-") and "=" not in before and not word.startswith("-")
            return self._own_value(before.lstrip("-"), word) if is_value else word

        return list(map(own, ["", *words], words))

    def _advice(self, name: str) -> str:
        if self._options:
            return suggestion(name, sorted(self._options - {"h", "help"}))
        return "It takes no such argument from its command line. For a variable, use script.env"


def _untracked(words: Iterable[str]) -> list[str]:
    return list.copy(words) if isinstance(words, list) else list(words)


class _Words(list[str]):
    """Records which words are looked at, for any parser but argparse. Its slices record too."""

    def __init__(self, words: Iterable[str], read: set[str]) -> None:
        super().__init__(words)
        self._read = read

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _Words(found, self._read) if isinstance(index, slice) else self._seen(found)

    def __iter__(self) -> Iterator[str]:
        return map(self._seen, super().__iter__())

    def __contains__(self, word: Any) -> bool:
        if is_there := super().__contains__(word):
            self._seen(word)
        return is_there

    def __add__(self, other: Any) -> Any:
        return _Words(_untracked(self) + _untracked(other), self._read)

    def __radd__(self, other: Any) -> Any:
        return _Words(_untracked(other) + _untracked(self), self._read)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)

    def copy(self) -> list[str]:
        return self[:]

    def pop(self, index: Any = -1) -> str:
        return self._seen(super().pop(index))

    def _seen(self, word: str) -> str:
        self._read.add(word)
        return word
