"""Recovers the source of pickled functions, in which a trial looks for the settings that they may read."""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from orchestrator.api.pickling.fingerprint import codes_in
from trials.importing import is_installed

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def source_of(definitions: Sequence[Any], build: Callable[..., Any]) -> str:
    """Returns the user's functions as one module that compiles, without comments and in a fixed order."""
    functions_in = functools.cache(_functions_in)
    texts: set[str] = set()
    for function in (each for each in definitions if isinstance(each, FunctionType)):
        code = function.__code__
        if not is_installed(code.co_filename):
            found = functions_in(code.co_filename).get((code.co_name, code.co_firstlineno))
            texts.update(map(ast.unparse, found) if found else _without_source(code, build))
    return "\n".join(sorted(texts))


def _functions_in(file: str) -> dict[tuple[str, int], list[_Function]]:
    """Returns a file's functions, or a notebook cell's, by name and first line."""
    found: dict[tuple[str, int], list[_Function]] = {}
    with suppress(SyntaxError):  # The file has changed since it ran.
        for node in ast.walk(_WithoutNonlocal().visit(ast.parse("".join(linecache.getlines(file))))):
            if isinstance(node, _Function):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                found.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
    return found


class _WithoutNonlocal(ast.NodeTransformer):
    """Lets an inner function compile without the one around it."""

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.AST:
        return ast.Pass()


def _without_source(code: CodeType, build: Callable[..., Any]) -> Iterator[str]:
    """Stands in for a function typed at a prompt. If it has the settings, it may read any of them."""
    names = ("settings", *list(inspect.signature(build).parameters)[:1])
    for each in codes_in(code):
        yield from (repr(value) for value in each.co_consts if isinstance(value, str))
        if any(name.endswith(names) for name in (*each.co_varnames, *each.co_freevars, *each.co_names)):
            yield "settings[key]"
