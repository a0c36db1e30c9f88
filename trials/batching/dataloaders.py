"""Caches one data loader for each evaluation dataset, so that its workers start only once."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from trials.batching.private_torch import stop_workers
from trials.batching.private_transformers import forget_evaluation_loaders

# This is on top of `eval_dataset`. A caller may pass a new dataset each time, and workers must not pile up.
MAX_OTHER_DATASETS = 4


def with_own_generator(loader: Any, seed: int) -> Any:
    """Seeds persistent workers separately, or restarting them on resume would shift the dropout masks."""
    base = getattr(loader, "base_dataloader", loader)
    if isinstance(base, DataLoader) and base.persistent_workers and base.generator is None:
        base.generator = torch.Generator().manual_seed(seed)
    return loader


class LoaderCache:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # The key is the dataset's id, least recently used first. Holding the dataset keeps its id unique.
        self._cached: dict[int, tuple[Any, Any]] = {}

    def get(self, dataset: Any, make: Callable[[], Any]) -> Any:
        args, datasets = self._trainer.args, self._trainer.eval_dataset
        forget_evaluation_loaders(self._trainer)
        if args.dataloader_num_workers == 0:
            return make()
        loader = self._cached.pop(id(dataset))[1] if id(dataset) in self._cached else make()
        self._cached[id(dataset)] = dataset, loader
        pinned = {id(each) for each in (datasets.values() if isinstance(datasets, dict) else [datasets])}
        for key in [key for key in self._cached if key not in pinned][:-MAX_OTHER_DATASETS]:
            stop_workers(self._cached.pop(key)[1])
        return with_own_generator(loader, args.seed)

    def close(self) -> None:
        """Stops the workers of the cached loaders and of the training loader."""
        while self._cached:
            stop_workers(self._cached.popitem()[1][1])
        stop_workers(self._trainer.callback_handler.train_dataloader)
