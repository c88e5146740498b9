"""Decides which samples each replica takes at each step. Nothing is padded or dropped, for any device count."""

import hashlib
import itertools
import math
import random
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

T = TypeVar("T")
PLANNED_STEPS = 32


def made_ahead(items: Iterable[T]) -> Iterator[T]:
    """Returns the same items, but makes several at a time.

    Planning many steps in a row is far faster, because a step evicts the planning code from the processor's caches.
    """
    remaining = iter(items)
    return itertools.chain.from_iterable(iter(lambda: list(itertools.islice(remaining, PLANNED_STEPS)), []))


def seed_for(*key: int) -> int:
    """Returns a 32-bit seed that depends on `key` alone, so that no generator's state has to be saved."""
    return int.from_bytes(hashlib.blake2b(struct.pack(f"<{len(key)}q", *key), digest_size=4).digest(), "little")


def seed_numpy_and_random(seed: int) -> None:
    """Seeds the global generators of NumPy and of Python's `random`."""
    np.random.seed(seed ^ 0x5BD1E995)  # with the same number as torch, it would draw the same bits
    random.seed(seed)


def seed_host(seed: int) -> None:
    """Seeds all the generators that a data set or a collate function may draw from."""
    torch.default_generator.manual_seed(seed)
    seed_numpy_and_random(seed)


def sample_order(samples: int, seed: int, epoch: int) -> torch.Tensor:
    """Returns the shuffled sample indices of an epoch. NumPy promises that `RandomState`'s streams never change."""
    return torch.from_numpy(np.random.RandomState([seed, epoch]).permutation(samples))


def even_part(whole: range, rank: int, size: int) -> range:
    """Cuts `whole` into `size` consecutive parts, and returns that of `rank`. Lower ranks get the remainder."""
    each, remainder = divmod(len(whole), size)
    start = rank * each + min(rank, remainder)
    return whole[start : start + each + (rank < remainder)]


@dataclass(frozen=True, kw_only=True)
class LocalBatch:
    """A replica's part of one global batch. Ranges are positions in the epoch's order."""

    step: int
    global_batch: range
    micro_batches: tuple[range, ...]  # one forward and backward pass each; none if the replica gets nothing
    ends_epoch: int = 0  # the number of the epoch whose last step this is, counted from 1


class MicroBatch(NamedTuple):
    """The samples of one forward and backward pass. Only `LoadedWorkload` and its metrics look inside."""

    inputs: Any
    targets: Any
    size: int

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "MicroBatch":
        """Returns the micro-batch with `function` applied to each of its tensors."""
        inputs, targets = tree_map_only(torch.Tensor, function, (self.inputs, self.targets))
        return MicroBatch(inputs=inputs, targets=targets, size=self.size)


class BatchResult(NamedTuple):
    """What the model made of a micro-batch. Its mean loss is `loss_sum / weight`."""

    loss_sum: torch.Tensor
    weight: torch.Tensor | float
    outputs: Any
    targets: Any  # as the metrics get them


@dataclass(frozen=True, kw_only=True)
class BatchSampler:
    """Divides each global batch among the `size` replicas, and gives the positions that belong to `rank`."""

    samples: int
    batch_size: int
    micro_batch: int | None
    rank: int
    size: int

    @property
    def steps_per_epoch(self) -> int:
        """Returns the number of steps in an epoch. The last one may have a short batch."""
        return math.ceil(self.samples / self.batch_size)

    def local_batch(self, step: int) -> LocalBatch:
        """Returns this replica's part of the global batch of `step`."""
        start = step % self.steps_per_epoch * self.batch_size
        batch = range(start, min(start + self.batch_size, self.samples))
        ends_epoch = (step + 1) // self.steps_per_epoch if batch.stop == self.samples else 0
        parts = self._micro_batches(batch, self.rank)
        return LocalBatch(step=step, global_batch=batch, micro_batches=parts, ends_epoch=ends_epoch)

    def cut(self, samples: int) -> tuple[range, ...]:
        """Returns this replica's micro-batches in a batch of so many samples."""
        return self._micro_batches(range(samples), self.rank)

    def _micro_batches(self, batch: range, rank: int) -> tuple[range, ...]:
        if self.micro_batch is None:
            part = even_part(batch, rank, self.size)
            return (part,) if part else ()
        starts = even_part(batch[:: self.micro_batch], rank, self.size)
        return tuple(range(start, min(start + self.micro_batch, batch.stop)) for start in starts)

    @property
    def uneven(self) -> bool:
        """Returns whether some replicas get more of a full batch than others."""
        batch = self.local_batch(0).global_batch
        first, last = (sum(map(len, self._micro_batches(batch, rank))) for rank in (0, self.size - 1))
        return first != last

    @property
    def has_lone_sample(self) -> bool:
        """Returns whether any replica ever gets a micro-batch of one sample."""
        batches = (self.local_batch(step).global_batch for step in (0, self.steps_per_epoch - 1))
        return any(
            len(positions) == 1
            for batch in batches
            for rank in range(self.size)
            for positions in self._micro_batches(batch, rank)
        )

    def evaluation_batches(self, samples: int, most: int | None = None) -> Iterator[range]:
        """Yields this replica's part of a held-out set, in micro-batches that are no larger than those of training."""
        length = min(
            self.micro_batch or math.ceil(self.batch_size / self.size), most or self.batch_size, self.batch_size
        )
        for start in even_part(range(0, samples, length), self.rank, self.size):
            yield range(start, min(start + length, samples))
