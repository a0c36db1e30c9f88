import argparse
import random
import sys
from dataclasses import dataclass

import click
import pytest
from transformers import HfArgumentParser

from trials.errors import InputError
from trials.training.script.command_line import CommandLine


def refuse(problem):
    raise InputError(problem)


def parsed(parse, args=None, argv=None):
    line = CommandLine({"args": args, "argv": argv})
    with line.installed("train.py", refuse):
        found = parse()
    line.refuse_ignored("train.py")
    return found


def parser_with(*options, **keywords):
    parser = argparse.ArgumentParser()
    parser.add_argument(*options, **keywords)
    return parser


@pytest.mark.parametrize(
    ("args", "argv", "words"),
    [
        ({"lr": 1e-5, "name": "a b; $c"}, None, ["--lr", "1e-05", "--name", "a b; $c"]),
        (
            {"optim": {"lr": -1e-5}, "sizes": [1, 2], "none": None},
            None,
            ["--optim.lr=-1e-05", "--sizes", "1", "2"],
        ),
        ({"lr": 0.1, "on": True}, ["model=bert", "+lr=3"], ["model=bert", "+lr=0.1", "on=true"]),
        ({"sizes": [1, 2]}, [], ["sizes=[1,2]"]),
        ({"lr": 0.1, "n": 2}, ["go", "--lr", "3", "--fast"], ["go", "--fast", "--lr", "0.1", "--n", "2"]),
        ({"lr": 0.1, "n": 2}, ["--lr=3", "a=1"], ["a=1", "--lr", "0.1", "n=2"]),
    ],
)
def test_words(args, argv, words):
    assert CommandLine({"args": args, "argv": argv}).words == words


@pytest.mark.parametrize("value", [True, False])
@pytest.mark.parametrize(
    "keywords",
    [
        {"action": "store_true"},
        {"action": argparse.BooleanOptionalAction, "default": True},
        {"type": bool, "default": True},
        {"type": lambda text: text.lower() == "true"},
    ],
)
def test_a_boolean_suits_the_action(keywords, value):
    assert parsed(parser_with("--fast", **keywords).parse_args, {"fast": value}).fast is value


def test_a_flag_that_cannot_be_turned_off_is_refused():
    with pytest.raises(InputError, match="--fast"):
        parsed(parser_with("--fast", action="store_true", default=True).parse_args, {"fast": False})


def test_values_survive_hf_argument_parser():
    @dataclass
    class Options:
        rate: float = 0
        name: str = ""
        on: bool = True
        off: bool = False

    rng, parser = random.Random(0), HfArgumentParser(Options)
    for _ in range(100):
        name = "".join(rng.choices("-= a'\"$\\ü1", k=rng.randint(0, 5))).replace("--", "-x")
        rate = rng.choice((-1, 1)) * 10 ** rng.uniform(-9, 3)
        args = {"rate": rate, "name": name, "on": rng.random() < 0.5, "off": rng.random() < 0.5}
        assert parsed(parser.parse_args_into_dataclasses, args) == (Options(**args),)


@pytest.mark.parametrize("method", ["parse_args", "parse_known_args"])
def test_an_unknown_argument_is_refused_and_never_an_abbreviation(method):
    with pytest.raises(InputError, match=r"Did you mean rate_2\?"):
        parsed(lambda: getattr(parser_with("--rate_2"), method)(), {"rate": 1})


@pytest.mark.parametrize(("args", "argv"), [({"rate": 1}, None), (None, ["rate=1"])])
def test_a_script_without_a_parser_is_refused(args, argv):
    with pytest.raises(InputError, match=r"train\.py ignores .* use script\.env"):
        parsed(lambda: (sys.argv[0], len(sys.argv)), args, argv)


def test_other_parsers_count():
    command = click.command()(click.option("--rate", type=float)(lambda rate: rate))
    assert parsed(lambda: command.main(standalone_mode=False), {"rate": 0.5}) == 0.5
    assert parsed(lambda: sys.argv[2], {"rate": 0.5}) == "0.5"
    assert parsed(lambda: dict(each.split("=") for each in sys.argv[1:]), {"a": 1}, []) == {"a": "1"}
    assert parsed(lambda: list(parser_with("--b").parse_known_args()[1]), {"a": 1}) == ["--a", "1"]
