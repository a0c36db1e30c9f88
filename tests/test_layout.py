"""Holds the source to the rules of its layout that import-linter cannot state."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = sorted(path for package in ("orchestrator", "trials") for path in (ROOT / package).rglob("*.py"))


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    return [(path, name) for path in SOURCE for name in imported_names(path)]


def test_no_folder_holds_more_than_twelve_modules():
    modules = Counter(path.parent for path in SOURCE if path.name != "__init__.py")
    assert max(modules.values()) <= 12, modules.most_common(1)


def test_ray_tune_stays_behind_its_backend(imports):
    importers = {path.name for path, name in imports if name.startswith("ray.tune")}
    # The stock sweep is the baseline of the timings, and so must use Tune directly.
    assert importers == {"tune_backend.py", "private_ray.py", "trainable.py", "stock_sweep.py"}


def test_the_product_imports_no_mocks(imports):
    assert [path for path, name in imports if name.startswith("unittest")] == []


def test_only_the_private_modules_import_a_librarys_private_names(imports):
    private = {
        path for path, name in imports if any(part[:1] == "_" != part[1:2] for part in name.split("."))
    }
    assert [path for path in private if not path.name.startswith("private_")] == []
