"""Takes W&B's `command` apart: the program, what launches it, and the arguments that it is given."""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from orchestrator.config.parsing.env_vars import escape
from orchestrator.config.parsing.scalars import Scalar, shown
from orchestrator.config.schema.script_names import script_refusal
from orchestrator.config.schema.search_space import Choice
from orchestrator.converting.distributions import NAME
from orchestrator.converting.program import locate
from orchestrator.converting.sweep_file import Argument, SweepFile, as_number, is_number

_DEFAULT = ("${env}", "${interpreter}", "${program}", "${args}")
# What each macro puts before a parameter's name.
_PREFIXES = {
    "${args}": "--",
    "${args_no_equals}": "--",
    "${args_no_boolean_flags}": "--",
    "${args_no_hyphens}": "",
    "${args_append_hydra}": "+",
    "${args_override_hydra}": "++",
    "${args_json}": "--",
    "${args_json_file}": "--",
}
_VARIABLE = re.compile(r"\$\{envvar:([A-Za-z_]\w*)\}", re.ASCII)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w{0,99})=(.*)", re.ASCII | re.DOTALL)
_INTERPRETER = re.compile(r"\$\{(env|interpreter)\}|(\S*/)?(env|python[\d.]*)|-u")
_LAUNCHER_MODULE = re.compile(r"(torch\.distributed|accelerate|deepspeed)(\..*)?")
_PROCESSES = re.compile(r"--(?:nproc[_-]per[_-]node|num[_-]processes|num[_-]gpus|nnodes)[= ](\S+)")
_PYTHON_FILE = re.compile(r"(?<![\w./$}-])[\w./-]+\.py\b")
_STAND_IN = "train.py"


@dataclass
class Command:
    program: str = ""
    prefix: str = "--"  # of a parameter's name on the command line
    processes: int = 1
    env: dict[str, str] = field(default_factory=dict)
    before: list[Argument | str] = field(default_factory=list)  # what precedes the parameters
    after: list[Argument | str] = field(default_factory=list)

    @property
    def other_names(self) -> set[str]:
        """Returns the names in the words that are no arguments of the usual form, such as `-seed`."""
        words = [item for item in self.before + self.after if isinstance(item, str)]
        return {word.lstrip("-+~").partition("=")[0].replace("-", "_") for word in words}


def read_command(file: SweepFile) -> Command:
    program, words = file.text("program"), _words(file)
    if "${program}" not in words.values() and program and program not in words.values():
        file.note("program", "left out: command does not use it")
    words = {place: program or word if word == "${program}" else word for place, word in words.items()}
    places, texts = list(words), list(words.values())
    index = next((index for index in range(len(texts)) if _is_program(texts, index, program)), None)
    command = Command()
    if index is None:
        start = next(
            (at for at, text in enumerate(texts) if text[:2] == "--" or text in _PREFIXES), len(texts)
        )
        command.program = _named_in(" ".join(texts[:start]), "command", file)
        index = start
    else:
        command.program, start = _python_file(texts, index, places[index], file), index + 1
    _read_launcher({place: words[place] for place in places[:index]}, command, file)
    _read_arguments({place: words[place] for place in places[start:]}, command, file)
    return command


def _words(file: SweepFile) -> dict[str, str]:
    node = file.tree.get("command")
    if not (isinstance(node, list) and node):
        if node is not None:
            file.note("command", "left out: it must be a list of words")
        return {f"program[{index}]": word for index, word in enumerate(_DEFAULT)}
    words = {}
    for index, item in enumerate(node):
        if isinstance(item, Scalar):
            words[f"command[{index}]"] = file.plain(item, f"command[{index}]")
        else:
            file.note(f"command[{index}]", f"left out: {shown(item)} is no word. Quote it if it is text")
    return words


def _is_program(texts: list[str], index: int, program: str) -> bool:
    text = texts[index]
    if text.startswith("-") or _ASSIGNMENT.fullmatch(text) or (" " in text and text != program):
        return False
    if _is_module(texts, index):
        return not _LAUNCHER_MODULE.fullmatch(text)
    is_named = text in ("${program}", program) and not _INTERPRETER.fullmatch(text)
    return is_named or text.endswith((".py", ".sh"))


def _is_module(texts: list[str], index: int) -> bool:
    is_name = re.fullmatch(r"\w+(\.\w+)*", texts[index]) and not texts[index].endswith(".py")
    return bool(is_name and {"-m", "--module"} & set(texts[max(index - 1, 0) : index]))


def _python_file(texts: list[str], index: int, place: str, file: SweepFile) -> str:
    text = texts[index]
    if _is_module(texts, index):
        stem = text.replace(".", "/")
        path = f"{stem}/__main__.py" if locate(f"{stem}/__main__.py", file.path) else f"{stem}.py"
        file.note(place, f"the module {text} runs as the file {path}, where a relative import fails")
        return path
    if text.endswith(".py"):
        return _with_variables(text, place, file)
    source = ""
    if text.endswith(".sh") and (script := locate(text, file.path)):
        lines = script.read_text(errors="replace").splitlines()
        source = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
    if text != "${program}":
        file.note(
            place, f"left out: {text} is no Python file. Put what it sets under script.args and script.env"
        )
    return _named_in(source, place, file)


def _named_in(shell_text: str, place: str, file: SweepFile) -> str:
    """Returns the one Python file that a shell's text names, or else a stand-in."""
    if len(found := set(_PYTHON_FILE.findall(shell_text))) == 1:
        return str(PurePosixPath(*found))
    file.note(place, f"no one Python file is named, so task is {_STAND_IN}. Set it to your training script")
    return _STAND_IN


def _read_launcher(words: dict[str, str], command: Command, file: SweepFile) -> None:
    launcher: dict[str, str] = {}
    for place, word in words.items():
        if not launcher and (assignment := _ASSIGNMENT.fullmatch(word)):
            name = assignment[1]
            reason = (
                "W&B is off in a trial" if name.startswith("WANDB_") else script_refusal("script.env", name)
            )
            if reason:
                file.note(place, f"{name} is left out: {reason}")
            else:
                command.env[name] = _with_variables(assignment[2], place, file)
        elif launcher or not _INTERPRETER.fullmatch(word):
            launcher[place] = word
    text = " ".join(launcher.values())
    if text in ("", "-m"):
        return
    message = f"`{text}` is left out: the sweep starts the script itself"
    counts = _PROCESSES.findall(text)
    if counts and all(re.fullmatch(r"[1-9][0-9]{0,3}", count) for count in counts):
        for count in counts:
            command.processes *= int(count)
        if command.processes > 1:
            message += f". For {command.processes} devices a trial, set resources.workers"
    elif re.search(r"torchrun|torch\.distributed|accelerate|deepspeed", text):
        message += ". The batch size is that of one process: multiply it by the number that you ran"
    if re.search(r"mixed[_-]precision|config[_-]file", text):
        message += ". For its mixed precision, set training.bf16 or training.fp16"
    file.note(next(iter(launcher)), message)


def _read_arguments(words: dict[str, str], command: Command, file: SweepFile) -> None:
    macros = [word for word in words.values() if word in _PREFIXES]
    command.prefix = _PREFIXES[macros[0]] if macros else "--"
    if not macros:
        message = "W&B gave the parameters only to wandb.config. A trial has them on its command line too"
        file.note("command", message)
    items, flag = command.before, None
    for place, word in words.items():
        if word in _PREFIXES and items is command.before:
            _note_macro(word, place, flag, command, file)
            items, flag = command.after, None
        elif re.fullmatch(r"\$\{.*\}", word) and not _VARIABLE.match(word):
            file.note(
                place, f"{word} is left out: W&B has no such macro, or the parameters are passed already"
            )
        elif command.prefix != "--" and (override := _override(word, place, file)):
            items.append(override)
            flag = None
        else:
            flag = _add_word(_with_variables(word, place, file), place, flag, items)


def _override(word: str, place: str, file: SweepFile) -> Argument | None:
    """Reads a `name=value` word, which Hydra may mark with + or ++."""
    name, equals, _ = word.lstrip("+").partition("=")
    if not (equals and NAME.fullmatch(name)):
        return None
    word = _with_variables(word, place, file)
    return Argument(name, place, Choice([_as_written(word.partition("=")[2])]), [word])


def _note_macro(macro: str, place: str, flag: Argument | None, command: Command, file: SweepFile) -> None:
    if macro == "${args_no_boolean_flags}":
        file.note(place, "a false parameter is passed as false, where W&B left it to the script's default")
    elif "json" in macro:
        left_out = macro
        if flag and flag.words == [f"--{flag.name}"] and not flag.name.startswith("do_"):
            left_out = f"--{flag.name} {macro}"
            command.before.pop()
        file.note(
            place, f"{left_out} is left out: the script gets each parameter as --NAME VALUE, not as JSON"
        )


def _add_word(word: str, place: str, flag: Argument | None, items: list[Argument | str]) -> Argument | None:
    """Adds a word to the items. Returns the flag that a next word would be a value of."""
    name, equals, text = word[2:].partition("=")
    if word.startswith("--") and NAME.fullmatch(name):
        items.append(flag := Argument(name, place, Choice([_as_written(text) if equals else True]), [word]))
        return None if equals else flag
    is_option = word.startswith("-") and not is_number(as_number(word))
    if not (flag and flag.words) or is_option or (flag.words[1:] and "=" in word):
        items.append(word)
        return None
    flag.words.append(word)
    if len(flag.words) == 2:
        flag.space = Choice([_as_written(word)])
    elif len(flag.words) == 3:
        flag.space = Choice([[*flag.values, _as_written(word)]])
    else:
        flag.values[0].append(_as_written(word))
    return flag


def _as_written(text: str) -> str | float:
    """Returns a number only where the script would get the very same text from it."""
    return number if str(number := as_number(text)) == text else text


def _with_variables(word: str, place: str, file: SweepFile) -> str:
    parts = _VARIABLE.split(word)
    for name in parts[1::2]:
        file.note(place, f"the variable {name} must be set, where W&B would fall back on the text {name}")
    return "".join(f"${{{part}}}" if index % 2 else escape(part) for index, part in enumerate(parts))
