"""Puts a sweep's inputs in the storage, with whatever else its nodes cannot see."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.config.fingerprint import digest
from orchestrator.config.uris import redact_text
from orchestrator.preflight.snapshot import Snapshot
from trials.data.readers import shards
from trials.errors import SettingError
from trials.worker import node_checks

NODE_ANSWER_SECONDS = 60


class FileStager:
    def __init__(self, store: ArtifactStore, node_ids: Sequence[str], has_unseen_nodes: bool) -> None:
        """Stages files for `node_ids`, the nodes that may run trials. An embedded Ray has none to ask."""
        self._store = store
        self._node_ids = node_ids
        self._has_unseen_nodes = has_unseen_nodes
        self._places: dict[str, str] = {}

    def check_storage(self) -> None:
        for problem in filter(None, self._ask_nodes(node_checks.storage_problem, self._store.storage)):
            raise SettingError(
                self._store.config_key,
                f"{redact_text(problem)}. Set storage to a folder that every node mounts at the same "
                "path, or to an s3:// URI for which every node has credentials",
            )

    def staged(self, folder: str) -> str:
        """Returns where the workers find a folder that `Inputs` has written, in the storage or outside it."""
        if folder not in self._places:
            entry = self._store.inputs / Path(folder).name
            if not entry.exists():
                shutil.copytree(folder, entry)
            self._store.storage.send(entry)
            self._places[folder] = str(entry)
        return self._places[folder]

    def snapshot(self, snapshot: Snapshot) -> str | None:
        """Returns where the workers find the snapshot, unless it is empty."""
        if not snapshot.manifest.folders:
            return None
        unseen = [text for text in snapshot.manifest.inputs if not self._is_seen(shards.fixed_part(text))]
        code_folders = [folder for folder in snapshot.whole_folders if not self._is_seen(folder)]
        if unseen or code_folders:
            snapshot.complete(unseen, code_folders)
        return self.staged(str(snapshot.directory))

    def local_model(self, path: str) -> str:
        """Returns where the workers find a model's folder that is not in the snapshot, such as a winner."""
        if path not in self._places:
            place = Path(path)
            if not self._is_seen(place):
                entry = self._store.inputs / f"files-{digest(path)}"
                place = shutil.copytree(path, entry / place.name)
                self._store.storage.send(entry)
            self._places[path] = str(place)
        return self._places[path]

    def clean_nodes(self, seconds: float = NODE_ANSWER_SECONDS) -> None:
        self._ask_nodes(node_checks.clean, self._store.storage, seconds)
        node_checks.clean(self._store.storage)

    def _is_seen(self, path: Path) -> bool:
        listing = node_checks.listing(path)
        answers = self._ask_nodes(node_checks.listing, path)
        return not self._has_unseen_nodes and all(each == listing for each in answers)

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
