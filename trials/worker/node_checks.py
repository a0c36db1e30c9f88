"""Holds the functions that the head node runs on each node before and after a sweep."""

import platform
import shutil
import tempfile
from pathlib import Path

from trials.storage import Storage
from trials.worker.frozen import mirror
from trials.worker.input_staging import INPUTS, node_folder, on_this_node, sees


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


def clean(head: Storage) -> None:
    """Removes this node's mirror of the snapshot, and its copies of a bucket's files."""
    mirror.release(node_folder(head))
    shutil.rmtree(node_folder(head), ignore_errors=True)
