"""Makes data loaders deliver each batch's examples, and start their workers as seldom as they can."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from trials.batching.microbatch.batch import Source, count_rows, tensors_in
from trials.batching.microbatch.examples import Collate, Collator, Examples, copied
from trials.batching.private_torch import forget_workers, stop_workers
from trials.batching.private_transformers import forget_evaluation_loaders
from trials.batching.transfers import copy_to_count, note_host_copy

# This is on top of `eval_dataset`. A caller may pass a new dataset each time, and workers must not pile up.
MAX_OTHER_DATASETS = 4
_COPY = "copy_with_examples"


@dataclass(frozen=True)
class _HostTensors:
    """Holds a batch's tensors as they were collated. A loader sends no such object to the device."""

    tensors: list[torch.Tensor | None]


class WithExamples(NamedTuple):
    inputs: Any
    examples: Examples
    on_host: _HostTensors


@dataclass(frozen=True)
class KeepingExamples:
    """Wraps a loader's collator, so that each batch arrives with its examples."""

    collate: Collate

    def __call__(self, examples: Any) -> Any:
        if not isinstance(examples, list):  # The dataset has made the batch itself.
            return self.collate(examples)
        kept = Examples(copied(examples))
        inputs = self.collate(examples)
        return WithExamples(inputs, kept, _HostTensors(list(map(copy_to_count, tensors_in(inputs)))))


def with_own_generator(loader: Any, seed: int) -> Any:
    """Seeds persistent workers separately, or restarting them on resume would shift the dropout masks."""
    base = getattr(loader, "base_dataloader", loader)
    if isinstance(base, DataLoader) and base.persistent_workers and base.generator is None:
        base.generator = torch.Generator().manual_seed(seed)
    return loader


def renew_dataset(loader: Any) -> None:
    """Stops the workers if their copy of the dataset may be stale, as after `set_epoch` or a callback."""
    dataset = getattr(loader, "dataset", None)
    is_table = hasattr(dataset, "features") and not hasattr(dataset, "set_epoch")
    if not (is_table or isinstance(dataset, list | tuple)):
        _stop(loader)


def with_examples(loader: Any) -> Any:
    """Returns a copy that yields `WithExamples`, so that callbacks still get plain batches from the loader.

    A loader that does more than collate lists of examples is returned as it is.
    """
    base = loader.base_dataloader if type(loader) is DataLoaderShard else loader
    if type(base) is not DataLoader or base.batch_sampler is None:
        return loader
    if _COPY not in vars(loader):
        keeping = _shallow_copy(base, collate_fn=KeepingExamples(base.collate_fn))
        forget_workers(keeping)
        vars(loader)[_COPY] = keeping if base is loader else _shallow_copy(loader, base_dataloader=keeping)
    return vars(loader)[_COPY]


class LoadedBatches:
    """Remembers the examples of the batches that a loader has just delivered."""

    def __init__(self, keeps_last_only: bool = False) -> None:
        self._keeps_last_only = keeps_last_only
        self._delivered: list[WithExamples] = []

    def collate_with(self, loader: Any) -> None:
        self._collator = Collator(getattr(loader, "collate_fn", list))

    def clear(self) -> None:
        self._delivered = []

    def unpack(self, delivered: Any) -> Any:
        if not isinstance(delivered, WithExamples):
            return delivered
        self._delivered = [delivered] if self._keeps_last_only else [*self._delivered, delivered]
        sent, collated = list(tensors_in(delivered.inputs)), delivered.on_host.tensors
        if len(sent) == len(collated):  # A batch's class may pin or send itself in any way.
            for tensor, copy in zip(sent, collated, strict=True):
                if copy is not None:
                    note_host_copy(tensor, copy)
        return delivered.inputs

    def source_of(self, inputs: Any) -> Source | None:
        """Finds the batch by its tensors too, because a subclass may have put them in a new container."""
        found = next((each for each in self._delivered if each.inputs is inputs), None)
        if found is None:
            tensors = set(map(id, tensors_in(inputs)))
            shared = [
                (len(tensors.intersection(map(id, tensors_in(each.inputs)))), at)
                for at, each in enumerate(self._delivered)
            ]
            count, at = max(shared, default=(0, 0))
            found = self._delivered[at] if count else None
        return found and Source(found.examples, self._collator)


class UnpackingLoader:
    """Stands in for a loader, and yields what `unpack` makes of each batch with its examples."""

    def __init__(self, loader: Any, unpack: Callable[[Any], Any]) -> None:
        self._loader, self._unpack = loader, unpack

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Passes for the loader with subclasses and callbacks that ask `isinstance`."""
        return self._loader.__class__

    def __iter__(self) -> Iterator[Any]:
        loader = with_examples(self._loader)
        is_stream = isinstance(self._loader, DataLoaderShard) and not has_length(self._loader)
        for delivered in loader:
            inputs = self._unpack(delivered)
            if is_stream and loader.end_of_dataloader and isinstance(delivered, WithExamples):
                # Accelerate tells Trainer the size of a stream's last batch only if it dispatches.
                loader.remainder = max(delivered.examples.count, count_rows(inputs))
            yield inputs

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _shallow_copy(loader: Any, **attributes: Any) -> Any:
    made = object.__new__(type(loader))
    vars(made).update(vars(loader) | attributes)
    return made


def _stop(loader: Any) -> None:
    stop_workers(loader)
    stop_workers(getattr(loader, "__dict__", {}).get(_COPY))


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
            _stop(self._cached.pop(key)[1])
        return with_own_generator(loader, args.seed)

    def close(self) -> None:
        """Stops the workers of the cached loaders and of the training loader."""
        while self._cached:
            _stop(self._cached.popitem()[1][1])
        _stop(self._trainer.callback_handler.train_dataloader)
