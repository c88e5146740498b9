"""Finds out which of a script's `DataLoader`s it trains on, and which batches each backward pass has."""

import weakref
from collections import deque
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from .tensors import Number, arrays_in, checksum, rows_of

CHECKED_BATCHES = 8


class Batch(NamedTuple):
    """Samples that go through the model together."""

    samples: int
    checksum: list[Number]


class Source:
    """One `DataLoader`, with the batches that it has delivered and that have not been trained on yet.

    They wait in a queue because libraries fetch ahead: Accelerate by one batch, and the Trainer by a whole step.
    """

    def __init__(self) -> None:
        self.waiting: deque[Batch] = deque(maxlen=100_000)
        self.length: int | None = None  # the batches in an epoch
        self.drawn = self.epochs = 0
        self.sampler_epoch: int | None = None  # of a shuffling `DistributedSampler`, in this pass over the loader
        self.claimed = 0  # the draws since the last backward pass that a forward pass with gradients has followed
        self.is_claimable = self.was_evaluated = False
        self.began_after = self.last_draw = (0, 0)  # the script's inferences and backward passes at those times


class Loaders:
    """Follows all of the script's loaders. The one that trains is the one whose batches backward passes follow."""

    def __init__(self) -> None:
        self.training: Source | None = None
        self.inferences = self.backward_passes = 0
        self.other_draws = 0  # from loaders that do not train
        self.epoch_length: int | None = None  # in batches; 0 once the script has trained on loaders of two lengths
        self.repeats_order = False  # two epochs of training have had the same shuffle
        self._drawn_before = 0  # from the training loader, at the last step
        self._trained_epoch: tuple[Source, int, int | None] | None = None
        self._recent: list[Source] = []  # that were drawn from since the last backward pass, with the latest first
        self._sources: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()

    def begin_epoch(self, loader: DataLoader[Any]) -> Source:
        """Returns the source of a loader that the script begins to iterate over."""
        source = self._sources.setdefault(loader, Source())
        self._drop_evaluated(source)
        if source is not self.training:  # such as a batch that was drawn only to look at it
            source.waiting.clear()
            source.claimed = 0
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        source.sampler_epoch = sampler.epoch if isinstance(sampler, DistributedSampler) and sampler.shuffle else None
        source.epochs, source.began_after = source.epochs + 1, source.last_draw
        if not (source.drawn or isinstance(loader.dataset, IterableDataset)):
            try:
                source.length = len(loader)
            except Exception:  # the script's own sampler has no length
                source.length = None
        return source

    def drew(self, source: Source, batch: Any, indices: int | None) -> None:
        """Notes a batch. The number of its `indices` is the surest count, as a collate function may do anything."""
        self._drop_evaluated(source)
        sums = checksum(arrays_in(batch)) if source.drawn < CHECKED_BATCHES else []
        source.waiting.append(Batch(samples=indices or rows_of(batch), checksum=sums))
        source.drawn, source.is_claimable = source.drawn + 1, True
        self._recent = [source, *(each for each in self._recent[:8] if each is not source)]

    def end_epoch(self, source: Source) -> bool:
        """Notes that a loader has run out. Returns whether that pass over it was an evaluation."""
        self._drop_evaluated(source)
        inferences, backward_passes = source.began_after
        return source is not self.training and self.backward_passes == backward_passes and self.inferences > inferences

    def claim(self) -> None:
        """Notes a forward pass with gradients. A script may add up the losses of several batches before backward."""
        if (source := self._to_train_on()) and source.is_claimable:
            source.claimed, source.is_claimable = source.claimed + 1, False

    def take(self) -> list[Batch]:
        """Returns the batches that a backward pass trains on. There are none if no new one has come from a loader."""
        source, self._recent = self._to_train_on(), []
        self.backward_passes += 1
        if source is None:
            return []
        before, self._trained_epoch = self._trained_epoch, (source, source.epochs, source.sampler_epoch)
        if before and before[0] is source and before[1] != source.epochs and source.sampler_epoch is not None:
            self.repeats_order |= before[2] == source.sampler_epoch
        count, source.claimed, self.training = min(max(1, source.claimed), len(source.waiting)), 0, source
        return [source.waiting.popleft() for _ in range(count)]

    def end_step(self) -> None:
        """Notes that the optimizer has taken a step."""
        if source := self.training:
            self.epoch_length = source.length if self.epoch_length in (None, source.length) else 0
            self._drawn_before = source.drawn

    def has_drawn(self) -> bool:
        """Returns whether the training loader has delivered a batch since the last step."""
        return bool(self.training and self.training.drawn != self._drawn_before)

    def _to_train_on(self) -> Source | None:
        if self.training and self.training.waiting:
            return self.training
        return min((each for each in self._recent if each.waiting), key=lambda each: each.was_evaluated, default=None)

    def _drop_evaluated(self, source: Source) -> None:
        """Forgets a loader's batches if the model has run since the last of them, but has not trained."""
        inferences, backward_passes = source.last_draw
        if self.backward_passes == backward_passes:
            if self.inferences > inferences and not source.claimed and source.waiting:
                source.waiting.clear()
                source.was_evaluated = True
            self.other_draws += self.training not in (None, source) and bool(source.drawn)
        source.last_draw = self.inferences, self.backward_passes
