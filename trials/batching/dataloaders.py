"""Keeps one data loader for each evaluation set, so that its workers start once."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from trials.batching.private_torch import stop_workers

# Besides the Trainer's own sets. A caller may pass a new one each time, and workers must not pile up.
MAX_OTHER_SETS = 4


def with_own_generator(loader: Any, seed: int) -> Any:
    """Workers draw their seed when they start, so a resumed run's would shift the dropout masks."""
    base = getattr(loader, "base_dataloader", loader)
    if isinstance(base, DataLoader) and base.persistent_workers and base.generator is None:
        base.generator = torch.Generator().manual_seed(seed)
    return loader


class Loaders:
    def __init__(self) -> None:
        # By the data set's id, least recently used first. Holding the data set keeps its id unique.
        self._kept: dict[int, tuple[Any, Any]] = {}

    def get(self, dataset: Any, make: Callable[[], Any], own_sets: Any) -> Any:
        loader = self._kept.pop(id(dataset))[1] if id(dataset) in self._kept else make()
        self._kept[id(dataset)] = dataset, loader
        own = {id(each) for each in (own_sets.values() if isinstance(own_sets, dict) else [own_sets])}
        for key in [key for key in self._kept if key not in own][:-MAX_OTHER_SETS]:
            stop_workers(self._kept.pop(key)[1])
        return loader

    def close(self) -> None:
        for _, loader in self._kept.values():
            stop_workers(loader)
        self._kept.clear()
