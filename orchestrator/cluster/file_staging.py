"""Copies the user's code and local files to nodes that cannot see them."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.config.fingerprint import digest
from orchestrator.config.uris import redact_text
from trials.errors import SettingError
from trials.worker import node_checks

MAX_FOLDER_BYTES = 2 * 10**9
NODE_ANSWER_SECONDS = 60
_SKIPPED = ("__pycache__", "node_modules", "mlruns")


class FileStager:
    def __init__(self, store: ArtifactStore, node_ids: Sequence[str], has_unseen_nodes: bool) -> None:
        """Stages files for `node_ids`, the nodes that may run trials. An embedded Ray has none to ask."""
        self._store = store
        self._node_ids = node_ids
        self._has_unseen_nodes = has_unseen_nodes
        self._places: dict[str, str] = {}
        self._sent: set[str] = set()

    def check_storage(self) -> None:
        for problem in filter(None, self._ask_nodes(node_checks.storage_problem, self._store.storage)):
            raise SettingError(
                self._store.config_key,
                f"{redact_text(problem)}. Set storage to a folder that every node mounts at the same "
                "path, or to an s3:// URI for which every node has credentials",
            )

    def send(self, path: str) -> None:
        if path not in self._sent:
            self._store.storage.send(Path(path))
            self._sent.add(path)

    def code_folder(self, folder: Path, outputs: Sequence[Path], only_python: bool) -> str:
        """Returns where the workers find the config's folder. A copy leaves out the folders in `outputs`."""
        return self._reachable(folder, partial(_copy_code, outputs=outputs, only_python=only_python))

    def local_file(self, path: str) -> str:
        """Returns where the workers find a file or a folder of the head node."""
        return self._reachable(Path(path), shutil.copytree if Path(path).is_dir() else shutil.copy)

    def clean_nodes(self, seconds: float = NODE_ANSWER_SECONDS) -> None:
        if self._store.storage.bucket is not None:
            node_checks.clean(self._store.storage)
            self._ask_nodes(node_checks.clean, self._store.storage, seconds)

    def _reachable(self, path: Path, copy: Callable[[Path, Path], Any]) -> str:
        if str(path) not in self._places:
            listing = node_checks.listing(path)
            is_seen = all(each == listing for each in self._ask_nodes(node_checks.listing, path))
            if is_seen and not self._has_unseen_nodes:
                self._places[str(path)] = str(path)
            else:
                entry = self._store.inputs / f"files-{digest(str(path))}"
                entry.mkdir()
                copy(path, entry / path.name)
                self.send(str(entry))
                self._places[str(path)] = str(entry / path.name)
        return self._places[str(path)]

    def _ask_nodes(self, question: Any, subject: Any, seconds: float = NODE_ANSWER_SECONDS) -> list[Any]:
        """Returns the answers that arrive in time. A trial checks its storage again on its own node."""
        task = ray.remote(num_cpus=0, max_retries=0)(question)
        asked = [
            task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(subject)
            for node in self._node_ids
        ]
        answers = []
        for answer in ray.wait(asked, num_returns=len(asked), timeout=seconds)[0] if asked else []:
            try:
                answers.append(ray.get(answer))
            except ray.exceptions.RayTaskError as error:
                problem = f"a node cannot run trials: {error.cause!r}. Install this project on every node"
                raise SettingError("ray.address", problem) from None
            except RayError:
                continue
        return answers


def _copy_code(folder: Path, target: Path, outputs: Sequence[Path], only_python: bool) -> None:
    """Copies git-ignored files too, unlike Ray's `working_dir`, because data files often are ignored."""
    target.mkdir()
    files, size = [], 0
    for path in _files_under(folder, outputs):
        if only_python and path.suffix != ".py":
            continue
        files.append(path)
        if (size := size + path.stat().st_size) > MAX_FOLDER_BYTES:
            raise SettingError(
                "task",
                f"other nodes cannot see {folder}, and it holds over {MAX_FOLDER_BYTES // 10**9} GB. "
                "Give the config and the script a folder of their own, and name the data in data.files",
            )
    for path in files:
        (target / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target / path.relative_to(folder))


def _files_under(folder: Path, outputs: Sequence[Path]) -> Iterator[Path]:
    for outer, inner, names in os.walk(folder):
        inner[:] = [
            name
            for name in inner
            if not (name.startswith(".") or name in _SKIPPED or Path(outer, name) in outputs)
            and not Path(outer, name, "pyvenv.cfg").exists()
        ]
        yield from filter(Path.is_file, (Path(outer, name) for name in names if not name.startswith(".")))
