"""Holds the functions that the head node runs on each node, outside any trial."""

import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from trials.storage import Storage
from trials.worker.frozen import mirror
from trials.worker.input_staging import INPUTS, node_folder, on_this_node, sees

_LIST_GPUS = ["nvidia-smi", "--query-gpu=name,memory.total,mig.mode.current", "--format=csv,noheader"]
_SECONDS_TO_LIST = 30


def storage_problem(head: Storage) -> str | None:
    node = f"the node {platform.node()}"
    try:
        if not sees(head):
            return f"the storage is not shared: {node} cannot see {head.bucket or head.root}"
        storage = on_this_node(head)
        with tempfile.TemporaryDirectory(dir=storage.root / INPUTS) as written:
            storage.send(Path(written))
            storage.discard(Path(written))
    except OSError as error:
        return f"{node} cannot use the storage: {error}"
    return None


def listing(path: Path) -> list[tuple[str, int]] | None:
    """Lists enough of a file or a folder to tell whether two nodes see the same one."""
    try:
        files = [each for each in path.iterdir() if each.is_file()] if path.is_dir() else [path]
        # Logs and databases beside a config grow while the nodes are asked.
        stable = {each for each in files if each == path or each.suffix == ".py"}
        return sorted((each.name, each.stat().st_size if each in stable else 0) for each in files)
    except OSError:
        return None


def gpu_kinds() -> set[str] | None:
    """Returns each different name and memory among this node's GPUs, or None if that cannot be told."""
    try:
        listed = subprocess.run(
            _LIST_GPUS, capture_output=True, text=True, check=True, timeout=_SECONDS_TO_LIST
        )
    except (OSError, subprocess.SubprocessError):
        return None
    gpus = [line.strip().rpartition(", ") for line in listed.stdout.splitlines()]
    # MIG cuts a GPU into parts of any size, and some GPUs do not report their memory.
    is_known = gpus and all(kind.endswith("MiB") and mig != "Enabled" for kind, _, mig in gpus)
    return {kind for kind, _, _ in gpus} if is_known else None


def clean(head: Storage) -> None:
    """Removes this node's mirror of the snapshot, and its copies of a bucket's files."""
    mirror.release(node_folder(head))
    shutil.rmtree(node_folder(head), ignore_errors=True)
