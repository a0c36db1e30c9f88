"""Holds each model that transformers loads from the Hub to the commit that the sweep first loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import hub


def pin_commits(pinned: Mapping[str, str]) -> dict[str, str]:
    """Pins this process's loads, even where a script names no revision. Both maps are by `name@revision`.

    Returns the commits that it has loaded, which grow with each load.
    """
    loaded: dict[str, str] = {}
    cached_files = hub.cached_files

    def at_pinned_commit(path_or_repo_id: Any, filenames: list[str], **options: Any) -> Any:
        if Path(path_or_repo_id).is_dir():
            return cached_files(path_or_repo_id, filenames, **options)
        key = f"{path_or_repo_id}@{options.get('revision') or 'main'}"
        if commit := loaded.get(key) or pinned.get(key):
            options["revision"] = commit
        files = cached_files(path_or_repo_id, filenames, **options)
        if files and (commit := hub.extract_commit_hash(files[0], None)):
            loaded[key] = commit
        return files

    hub.cached_files = at_pinned_commit  # type: ignore[assignment]
    return loaded
