"""Finds out which of a script's `DataLoader`s it trains on, and how many samples each backward pass has."""

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler

from .tensors import arrays_in, checksum, rows_of

CHECKED_BATCHES = 8


class Batch(NamedTuple):
    """What a backward pass trains on."""

    samples: int
    checksum: list[torch.Tensor]


class Source:
    """One `DataLoader`, with the batches that it has delivered and that have not been trained on yet.

    They wait in a queue because libraries fetch ahead: Accelerate by one batch, and the Trainer by a whole step.
    """

    def __init__(self) -> None:
        self.waiting: deque[Batch] = deque(maxlen=100_000)
        self.length: int | None = None  # the batches in an epoch
        self.drawn = 0
        self.last_draw = (0, 0)  # the script's inferences and backward passes at that time
        self.sampler_epochs: list[int] = []  # of a shuffling `DistributedSampler`, in the last two passes over it


class Loaders:
    """Follows all of the script's loaders. The one that trains is the one whose batches backward passes follow."""

    def __init__(self) -> None:
        self.training: Source | None = None
        self.inferences = self.backward_passes = 0
        self._latest: Source | None = None  # that was drawn from, since the last backward pass
        self._sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()

    def begin_epoch(self, loader: DataLoader[Any]) -> Source:
        """Returns the source of a loader that the script begins to iterate over."""
        source = self._sources.setdefault(loader, Source())
        self.drop_evaluated(source)
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if isinstance(sampler, DistributedSampler) and sampler.shuffle:
            source.sampler_epochs = [*source.sampler_epochs[-1:], sampler.epoch]
        if not (source.drawn or isinstance(loader.dataset, torch.utils.data.IterableDataset)):
            try:
                source.length = len(loader)
            except Exception:  # the script's own sampler has no length
                source.length = None
        return source

    def drew(self, source: Source, batch: Any, indices: int | None) -> None:
        """Notes a batch. The number of its `indices` is the surest count, as a collate function may do anything."""
        self.drop_evaluated(source)
        sums = checksum(arrays_in(batch)) if source.drawn < CHECKED_BATCHES else []
        source.waiting.append(Batch(samples=indices or rows_of(batch), checksum=sums))
        source.drawn += 1
        self._latest = source

    def drop_evaluated(self, source: Source) -> None:
        """Forgets a source's batches if the model has run since the last of them, and no backward pass has."""
        inferences, backward_passes = source.last_draw
        if self.inferences > inferences and self.backward_passes == backward_passes:
            source.waiting.clear()
        source.last_draw = self.inferences, self.backward_passes

    def take(self) -> Batch | None:
        """Returns the batch that a backward pass trains on, or None if no new batch has come from a loader."""
        source = next((each for each in (self.training, self._latest) if each and each.waiting), None)
        self.backward_passes += 1
        self._latest = None
        self.training = source or self.training
        return source.waiting.popleft() if source else None
