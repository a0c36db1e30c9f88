import ast
import dataclasses
import functools
import linecache
import pickle
import sys
import threading
import uuid
from types import ModuleType

import cloudpickle
import pytest

from orchestrator import ConfigError
from orchestrator.api.pickling.tasks import function_task, task_name
from orchestrator.preflight.snapshot import Snapshot
from trials.importing import import_object
from trials.training.setup.unread_settings import _keys_in

CELL = """
import abc, dataclasses, enum, functools
import numpy, pandas, torch

torch.manual_seed(0)
base = torch.nn.Linear(2, 2).bfloat16()
rows = [{"x": x} for x in torch.arange(6.0)]
frame = pandas.DataFrame({"text": ["a", "b"], "number": numpy.arange(2)})
STOP = {"the", "a", "an"}
Kind = enum.Enum("Kind", "ONE TWO")

@dataclasses.dataclass
class Options:
    width: int = 4

class Head(torch.nn.Module, abc.ABC):
    @property
    def scale(self):
        return 1.5

    @torch.no_grad()
    def forward(self, options):
        return options["gamma"] * self.scale

@functools.cache
def depth(n):
    return n and 1 + depth(n - 1)

def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
    return step

step = counter()
is_wide = lambda settings: settings["model"]["wide"]

def build(settings, seed=1):
    step(), depth(3)
    return base, rows, frame, STOP, Kind.ONE, Options(), Head(), [is_wide for _ in "a"]

unused = "never"
"""


def run_cell(text, monkeypatch, has_source=True):
    """Runs the text as a kernel does, in a module that no other process could import."""
    module, file = ModuleType("cell_0"), f"/cells/{uuid.uuid4().hex}.py"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    if has_source:
        monkeypatch.setitem(linecache.cache, file, (len(text), None, text.splitlines(keepends=True), file))
    exec(compile(text, file, "exec"), vars(module))
    return module


@pytest.fixture
def task_of(monkeypatch):
    return lambda text, **options: function_task(run_cell(text, monkeypatch, **options).build)


def test_a_cell_that_runs_again_gives_the_same_task_from_another_pickle(task_of):
    first, again = task_of(CELL), task_of("# A comment.\n" + CELL.replace('"never"', "5"))
    assert (first.fingerprint, first.source) == (again.fingerprint, again.source)
    assert first.pickle != again.pickle
    assert not cloudpickle.list_registry_pickle_by_value()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("seed(0)", "seed(1)"),
        ("arange(6.0)", "arange(1.0, 7)"),
        ('"a", "b"', '"a", "c"'),
        ("arange(2)", "ones(2, int)"),
        ('"an"', '"or"'),
        ("ONE TWO", "TWO ONE"),
        ("int = 4", "int = 5"),
        ("1.5", "2.5"),
        ("count = 0", "count = 1"),
        ('"wide"]', '"deep"]'),
        ("seed=1", "seed=2"),
        ("* self", "/ self"),
        ("1 + depth", "2 + depth"),
    ],
)
def test_whatever_the_function_uses_is_in_its_fingerprint(task_of, old, new):
    assert task_of(CELL).fingerprint != task_of(CELL.replace(old, new)).fingerprint


def test_the_keys_that_it_may_read_are_found_in_its_source(task_of):
    def keys(task):
        return set(_keys_in(ast.parse(task.source), ("settings",)))

    assert {"gamma", "model.wide"} <= keys(task_of(CELL))
    assert not {"never", "*"} & keys(task_of(CELL))
    assert "*" in keys(task_of(CELL, has_source=False))


def test_it_is_imported_from_the_snapshot_with_classes_that_plain_pickle_finds(
    task_of, tmp_path, monkeypatch
):
    hashes = set()
    for name in ("first", "second"):
        (inputs := tmp_path / "sweeps" / name).mkdir(parents=True)
        snapshot = Snapshot(inputs / "snapshot", [tmp_path / "sweeps"])
        task_of(CELL).add_to(snapshot, tmp_path, inputs)
        snapshot.take()
        hashes.add(snapshot.code_hash())
    assert len(hashes) == 1 and len(snapshot.manifest.copied) == 2
    monkeypatch.delitem(sys.modules, "cell_0")
    *_, options, head, _ = import_object("pickled_task:build", str(tmp_path))({})
    assert head({"gamma": 2}) == 3 and pickle.loads(pickle.dumps(options)).width == 4
    assert dataclasses.fields(options)[0].default_factory is dataclasses.MISSING


def test_the_rows_of_a_tensor_are_pickled_once(task_of):
    cell = "import torch\nrows = list(torch.arange(100_000.0).view(100, -1))\nbuild = lambda _: rows"
    pickled = task_of(cell).pickle
    assert len(pickled) < 500_000
    assert [row[0] for row in pickle.loads(pickled)({})] == list(range(0, 100_000, 1000))


def test_an_importable_function_keeps_its_name_and_is_not_pickled():
    assert task_name(import_object) == "trials.importing:import_object"
    assert function_task(import_object).pickle is None
    assert task_name(functools.partial(import_object, folder="")) == "pickled_task:build"


def test_what_cannot_be_pickled_is_named(monkeypatch):
    cell = run_cell(CELL.replace("1.5", "lock"), monkeypatch)
    cell.lock = threading.Lock()
    with pytest.raises(
        ConfigError, match=r"^task: .* build uses Head uses scale, which cannot be pickled .*lock"
    ):
        function_task(cell.build)
