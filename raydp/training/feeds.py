"""Gives a trial its training batches, step by step."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Protocol

from raydp.training.batches import BatchSampler, LocalBatch, MicroBatch, made_ahead, sample_order, seed_for
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.timer import Lap


class Feed(Protocol):
    """The training batches of one trial on one replica."""

    notes: tuple[str, ...]  # for the user, on what showed during the training

    @property
    def samples(self) -> int | None:
        """The samples that all replicas have been given so far, if the step does not tell."""

    def local_batches(self, steps: range) -> Iterator[tuple[LocalBatch, Iterator[MicroBatch]]]:
        """Yields this replica's part of each of `steps`, with the iterator that its micro-batches come from."""

    def state(self) -> Any:
        """Returns what a checkpoint has to keep. Every rank must call this."""

    def load_state(self, state: Any) -> None:
        """Restores what `state` returned."""

    def catch_up(self) -> Iterator[None]:
        """Does the work that a restored state needs, and yields now and then as a sign of life."""

    def close(self) -> None:
        """Ends any worker processes of its own."""


class ShuffledFeed:
    """A `Feed` for a map-style data set. The order of the samples is computed from the step, so it has no state."""

    samples = None
    notes: tuple[str, ...] = ()

    def __init__(self, workload: LoadedWorkload, sampler: BatchSampler, lap: Lap) -> None:
        self._workload, self._sampler, self._lap = workload, sampler, lap

    def local_batches(self, steps: range) -> Iterator[tuple[LocalBatch, Iterator[MicroBatch]]]:
        """Yields this replica's part of each of `steps`, with the iterator that its micro-batches come from."""
        per_epoch, seed = self._sampler.steps_per_epoch, self._workload.settings.seed
        for epoch in range(steps.start // per_epoch, math.ceil(steps.stop / per_epoch)):
            within = range(max(steps.start, epoch * per_epoch), min(steps.stop, (epoch + 1) * per_epoch))
            # The plan goes to the epoch's end, or the last steps of a short timing would have no loading beside them.
            planned, ahead = itertools.tee(made_ahead(self._plan(range(within.start, (epoch + 1) * per_epoch))))
            wanted = itertools.chain.from_iterable(seeded for _, seeded in ahead)
            order = sample_order(self._sampler.samples, seed, epoch)
            data = self._workload.batches("train", order, wanted, seed_for(seed, epoch), augment=True, lap=self._lap)
            for local, _ in itertools.islice(planned, len(within)):
                yield local, data

    def _plan(self, steps: range) -> Iterator[tuple[LocalBatch, list[tuple[range, int]]]]:
        """Yields this replica's part of each step, with the positions and the seed of each micro-batch."""
        seed = self._workload.settings.seed
        for local in map(self._sampler.local_batch, steps):
            yield local, [(each, seed_for(seed, local.step, each.start)) for each in local.micro_batches]

    def state(self) -> None:
        """Returns nothing."""

    def load_state(self, state: None) -> None:
        """Does nothing."""

    def catch_up(self) -> Iterator[None]:
        """Yields nothing."""
        return iter(())

    def close(self) -> None:
        """Does nothing, as the workers belong to the workload's loader."""
