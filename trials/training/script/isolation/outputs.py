"""Tells which of a script's values and folders are outputs. It imports no torch, for the head node."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

CHECKPOINT_PATTERN = "checkpoint-[0-9]*"
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_OUTPUT = re.compile(
    r"(.* )?(out|output|outputs|outfile)"
    r"|(.* )?(out|outputs?|save|saving|export|results?)( .+)? ?(dir|directory|folder|path|root|file)"
    r"|(.* )?(log|logs|logging|run|runs|work|tensorboard|tb) ?(dir|directory|folder)"
    r"|(.* )?save to"
)
_NO_OUTPUT = re.compile(r"\b(held|hold|drop|time|fan) out\b")


def names_an_output(name: str) -> bool:
    """Returns whether an argument or a variable, such as `output_dir` or `SAVE_PATH`, says where to write."""
    words = " ".join(_WORDS.findall(name)).lower()
    return bool(_OUTPUT.fullmatch(words)) and not _NO_OUTPUT.search(words)


def holds_a_run(folder: Path) -> bool:
    """Returns whether a Trainer has saved a model or a checkpoint there."""
    return any(any(folder.glob(each)) for each in ("training_args.bin", CHECKPOINT_PATTERN))


def hard_coded_outputs(source: bytes) -> set[str]:
    """Returns the absolute paths that a script's text gives to outputs, which it may clear at its start."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Running the script reports it.
        return set()
    constants = {
        name: value for node in nodes if isinstance(node, ast.Assign) for name, value in _named(node)
    }
    values = [value for node in nodes for name, value in _named(node) if names_an_output(name)]
    values += [constants[each.id] for each in values if isinstance(each, ast.Name) and each.id in constants]
    return {text for value in values for text in _leading_texts(value) if re.match(r"~?/[^/]", text)}


def _named(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Yields what is assigned, passed by keyword, or given as the default of an option or a variable."""
    match node:
        case ast.Assign(targets=targets, value=value):
            yield from ((ast.unparse(target), value) for target in targets)
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            yield ast.unparse(target), value
        case ast.keyword(arg=str(name), value=value):
            yield name, value
        case ast.Call(func=function, args=[first, *_]) if ast.unparse(function).endswith("Arguments"):
            yield "output_dir", first
        case ast.Call(args=arguments):
            names = (each.value for each in arguments if isinstance(each, ast.Constant))
            yield from ((name, node) for name in names if isinstance(name, str) and "/" not in name)


def _leading_texts(value: ast.expr) -> Iterator[str]:
    """Yields the texts that may begin a path. What is joined to the end of another is no path by itself."""
    match value:
        case ast.Constant(value=str(text)):
            yield text
        case ast.JoinedStr(values=[ast.Constant(value=str(text)), *_]):
            yield text.rpartition("/")[0]
        case ast.BinOp(left=first) | ast.Call(func=ast.Attribute(attr="join"), args=[first, *_]):
            yield from _leading_texts(first)
        case ast.Call(args=arguments, keywords=keywords):
            for each in (*arguments, *(keyword.value for keyword in keywords if keyword.arg == "default")):
                yield from _leading_texts(each)
