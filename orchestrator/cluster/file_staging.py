"""Gets the user's code and local files to nodes that cannot see them."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.config.fingerprint import digest
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.uris import redact_text
from trials.tasks import is_custom_trainer
from trials.worker import node_checks

MAX_FOLDER_BYTES = 2 * 10**9
NODE_ANSWER_SECONDS = 60
_SKIPPED = ("__pycache__", "node_modules", "mlruns")


class FileStager:
    def __init__(
        self, loaded: LoadedConfig, store: ArtifactStore, node_ids: Sequence[str], has_unseen_nodes: bool
    ) -> None:
        """`node_ids` are the cluster's nodes that may run trials. An embedded Ray has none to ask."""
        self._loaded = loaded
        self._store = store
        self._node_ids = node_ids
        self._has_unseen_nodes = has_unseen_nodes
        self._places: dict[str, str] = {}
        self._sent: set[str] = set()

    def check_storage(self) -> None:
        problems = [
            each for each in self._ask_nodes(node_checks.storage_problem, self._store.storage) if each
        ]
        if problems:
            raise self._loaded.error(
                "storage" if self._loaded.config.storage else "output_dir",
                f"{redact_text(problems[0])}. Set storage to a folder that every node mounts at the same "
                "path, or to an s3:// URI for which every node has credentials",
            )

    def send(self, path: str) -> None:
        if path not in self._sent:
            self._store.storage.send(Path(path))
            self._sent.add(path)

    def code_folder(self) -> str:
        return self._reachable(self._loaded.path.parent, self._copy_code)

    def local_file(self, path: str) -> str:
        """Where the workers find a file or a folder of the head node."""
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

    def _copy_code(self, folder: Path, target: Path) -> None:
        """Git-ignored files go too, unlike in Ray's working_dir, since data often is one."""
        target.mkdir()
        files, size = [], 0
        for path in self._files_under(folder):
            files.append(path)
            if (size := size + path.stat().st_size) > MAX_FOLDER_BYTES:
                raise self._loaded.error(
                    "task",
                    f"other nodes cannot see {folder}, and it holds over {MAX_FOLDER_BYTES // 10**9} GB. "
                    "Give the config and the script a folder of their own, and name the data in data.files",
                )
        for path in files:
            (target / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target / path.relative_to(folder))

    def _files_under(self, folder: Path) -> Iterator[Path]:
        config = self._loaded.config
        outputs = (
            config.output_dir,
            Path(config.storage or config.output_dir),
            config.output_dir / config.name,
        )
        for outer, inner, names in os.walk(folder):
            inner[:] = [
                name
                for name in inner
                if not (name.startswith(".") or name in _SKIPPED or Path(outer, name) in outputs)
                and not Path(outer, name, "pyvenv.cfg").exists()
            ]
            # A built-in task's data is read on the head node.
            wanted = (name for name in names if is_custom_trainer(config.task) or name.endswith(".py"))
            yield from filter(
                Path.is_file, (Path(outer, name) for name in wanted if not name.startswith("."))
            )

    def _ask_nodes(self, question: Any, subject: Any, seconds: float = NODE_ANSWER_SECONDS) -> Iterator[Any]:
        """The answers of the nodes that give one. A trial checks its storage again where it lands."""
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
                raise self._loaded.error(
                    "ray.address",
                    f"a node cannot run trials: {error.cause!r}. Install this project on every node",
                ) from None
            except RayError:
                continue
        return iter(answers)
