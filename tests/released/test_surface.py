"""A program written against a release keeps working. Add a file for each release, and never edit one."""

import json
from pathlib import Path

import pytest

from tests.released.surface import parameters, surface

RELEASES = sorted(Path(__file__).parent.glob("*.json"))


def still_takes(released, now):
    """Whether every call that a released signature allowed is still allowed, and means the same."""
    by_position = [each for each in released if each.startswith("positional")]
    added = [each for each in now if each not in released]
    # A new positional parameter would take a value that went to *args.
    has_rest = any(each.startswith("variadic positional") for each in released)
    return (
        now[: len(by_position)] == by_position
        and set(released) <= set(now)
        and all("=" in each or each.startswith("variadic") for each in added)
        and not (has_rest and any(each.startswith("positional") for each in added))
    )


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_that_was_released_is_gone_or_changed(release):
    now, broken = surface(), {}
    for name, released in json.loads(release.read_text()).items():
        is_call = name.startswith("call ")
        if name not in now or not (still_takes(released, now[name]) if is_call else released == now[name]):
            broken[name] = f"was {released}, is {now.get(name, 'gone')}"
    assert not broken


@pytest.mark.parametrize(
    ("later", "is_kept"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, d=3, *, e=4, c=2, **more: None, True),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(later, is_kept):
    assert still_takes(parameters(lambda a, b=1, *, c=2: None), parameters(later)) == is_kept
