"""The public packages need only torch, transformers and accelerate."""

import importlib
import pkgutil
import sys

from tests.trials.batching.fork_server import HIDDEN
from tests.trials.batching.ranks import in_processes


def import_every_module(index):
    for name in ("trials.batching", "trials.inference"):
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if module.name != "trials.inference.predicting.serving":
                importlib.import_module(module.name)
    ours = {name.split(".")[1] for name in sys.modules if name.startswith("trials.")}
    return ours, [name for name in HIDDEN if sys.modules[name] is not None]


def test_they_import_without_the_sweeps_libraries_or_modules():
    assert in_processes(1, import_every_module) == [({"batching", "inference", "units"}, [])]
