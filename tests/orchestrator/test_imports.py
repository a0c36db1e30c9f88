"""The code that makes a sweep's decisions imports no heavy library, so that its tests take seconds."""

import subprocess
import sys

import pytest

HEAVY = {"mlflow", "ray", "torch", "transformers"}
IMPORT_ALL = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


@pytest.mark.parametrize("package", ["orchestrator.ledger", "orchestrator.schedulers", "orchestrator.search"])
def test_a_package_imports_no_heavy_library(package):
    imported = subprocess.check_output([sys.executable, "-c", IMPORT_ALL, package], text=True).split()
    assert any(name.startswith(f"{package}.") for name in imported)
    assert HEAVY.intersection(imported) == set()
