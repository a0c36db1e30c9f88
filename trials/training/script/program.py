"""Runs a file as `__main__`, so that it can be suspended in the middle of a call and perhaps never go on."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from greenlet import GreenletExit, getcurrent, greenlet

from trials.batching.patching import replaced
from trials.training.setup.user_script import is_library

# Each error of torch, such as an OOM, walks this many native frames up the stack.
BACKTRACE_FRAMES = 65


class Program:
    """A greenlet, unlike a thread, leaves the script on the main thread, with its signals and torch's modes.

    An exception could end a script too, but its `except` and `finally` blocks would then run.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._greenlet = greenlet(self._start)
        self._place = os.getpid(), threading.get_ident()
        self._earlier_modules = set(sys.modules)
        self._module = ModuleType("__main__")

    @property
    def is_current(self) -> bool:
        """Says whether the caller is the script's main thread."""
        return (os.getpid(), threading.get_ident()) == self._place and getcurrent() is self._greenlet

    @contextmanager
    def installed(self) -> Iterator[None]:
        main = sys.modules["__main__"]
        sys.modules["__main__"] = self._module
        try:
            with replaced(sys, "path", [str(self._file.parent), *sys.path]):
                yield
        finally:
            sys.modules["__main__"] = main

    def code(self) -> str:
        """Returns the text of the script and of the user's modules that it has imported."""
        new = (sys.modules[name] for name in sys.modules.keys() - self._earlier_modules)
        files = [vars(each).get("__file__") for each in new if type(each) is ModuleType]
        own = (Path(each) for each in files if isinstance(each, str) and not is_library(each))
        return "\n".join(each.read_text(errors="replace") for each in {self._file, *own} if each.is_file())

    def go_on(self, value: Any = None) -> None:
        """Runs the script until it ends or calls `suspend`. The call before that one returns `value`."""
        self._greenlet.parent = getcurrent()
        self._greenlet.switch(value)

    def suspend(self) -> Any:
        assert self._greenlet.parent is not None
        return self._greenlet.parent.switch()

    def fail(self, error: Exception) -> NoReturn:
        """Raises the error from `go_on`, where no handler of the script's can swallow it."""
        if self.is_current and self._greenlet.parent is not None:
            self._greenlet.parent.throw(error)
        raise error

    def unwind(self) -> None:
        """Ends the script and drops its globals, which a cache that holds one of its classes would keep."""
        try:
            if not self._greenlet.dead:
                self._greenlet.throw(GreenletExit)
        finally:
            vars(self._module).clear()

    def _start(self, _: None, frames: int = BACKTRACE_FRAMES) -> None:
        """Puts native frames under the script. Past them, a resumed greenlet's stack is stale: a segfault."""
        partial(self._start, None, frames - 1)() if frames else self._run()

    def _run(self) -> None:
        names = vars(self._module)
        names.update(__file__=str(self._file), __cached__=None)
        exec(compile(self._file.read_bytes(), self._file, "exec", dont_inherit=True), names)
