"""Loads a registered model's package as its users will, and asks it for one prediction."""

import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trials.prediction.model_info import InferenceOptions, inference_options

Loader = Callable[[str], Any]
_EXAMPLES = {
    "text": "Does this model answer?",
    "words": ["Does", "this", "model", "answer", "?"],
    "prompt": [{"role": "user", "content": "Does this model answer?"}],
}


def load_problem(load: Loader, folder: Path, weights: Path | None) -> str | None:
    """Says why the package fails. `weights` is the folder in it of a built-in task's model, if it has one."""
    try:
        if weights is None:
            load(str(folder))
            return None
        roles = inference_options(folder / weights, InferenceOptions()).head.roles
        row = {role.name: _EXAMPLES[role.kind] for role in roles if role.required}
        answer = load(str(folder)).predict([row])
    except Exception as error:
        return " ".join(str(error).split())[:300] or type(error).__name__
    return answer["error"][0] if "error" in answer else None


class PackageChecker:
    """Checks a package on a worker. It arrives in pieces, so the worker needs no storage or registry."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir(), f"package-{uuid.uuid4().hex}")
        self._lock = threading.Lock()  # After a timeout, the removal may overtake a piece.
        self._is_removed = False

    def append(self, name: str, piece: bytes) -> None:
        with self._lock:
            if self._is_removed:
                return
            self._folder.mkdir(0o700, exist_ok=True)
            (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(piece)

    def check(self, load: Loader, weights: Path) -> str | None:
        return load_problem(load, self._folder, weights)

    def remove_files(self) -> None:
        with self._lock:
            self._is_removed = True
            shutil.rmtree(self._folder, ignore_errors=True)
