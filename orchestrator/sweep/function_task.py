"""Lays out a function from `run_sweep`'s caller as a module, which a sweep then treats like any other."""

import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from trials.importing import is_installed
from trials.pickled_function import SUFFIX

if TYPE_CHECKING:
    from orchestrator.preflight.snapshot import Snapshot

MODULE = "pickled_task"
# The code's hash covers this text, and not the pickle, whose bytes differ from one process to the next.
_TEXT = """\
# The fingerprint of the function, with all that it uses, is {fingerprint}.
import trials.pickled_function

{name} = trials.pickled_function.load(__file__)

if False:  # The check for unread settings reads this.
    pass
{source}
"""


@dataclass(frozen=True)
class FunctionTask:
    name: str
    pickle: bytes | None = field(default=None, repr=False)  # None if it is imported from its own module
    fingerprint: str = ""
    source: str = ""

    def add_to(self, snapshot: "Snapshot", config_folder: Path, inputs_folder: Path) -> None:
        """Makes the function importable, here and wherever the snapshot goes."""
        snapshot.add_code(config_folder, only_python=True, max_entries=0)  # It must be the first root.
        # A cluster's nodes lack the caller's `sys.path`, and search only the snapshot's roots.
        inner = [Path(each) for each in sys.path if not is_installed(f"{each}/")]
        if self.pickle is not None:
            module = inputs_folder.resolve() / "function" / f"{MODULE}.py"
            self._write(module, self.pickle)
            snapshot.add_code(module.parent, only_python=True)
            snapshot.add_input(str(module.with_suffix(SUFFIX)))
            sys.path.insert(0, str(module.parent))
        for root in inner:
            if root.is_relative_to(config_folder) and root.is_dir():
                snapshot.add_code(root, only_python=True, max_entries=0)

    def _write(self, module: Path, pickle: bytes) -> None:
        module.parent.mkdir()
        source = textwrap.indent(self.source, "    ")
        module.write_text(_TEXT.format(fingerprint=self.fingerprint, name=self.name, source=source), "utf-8")
        module.with_suffix(SUFFIX).write_bytes(pickle)
