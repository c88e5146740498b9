"""Runs a trial in raydp's own training loop."""

import contextlib
import dataclasses
from collections.abc import Generator

from raydp.cluster.pool import ReplicaPool
from raydp.cluster.replica_group import ReplicaGroup
from raydp.core.events import Contended, Event, StepTimings, TrialFinished
from raydp.core.spec import TrialSpec
from raydp.executors.group import attempt_on_group

HEADLINE_METRICS = ("test_accuracy", "test_score", "sec_per_epoch")  # those that MLflow's table of trials shows


class LoopExecutor:
    """Takes warm replicas from the pool, has each run `training.loop.train`, and passes on rank 0's events."""

    def __init__(self, pool: ReplicaPool) -> None:
        self._pool = pool

    def run(self, spec: TrialSpec, checkpoint: bytes | None) -> Generator[Event, None, None]:
        """Yields the events of one attempt."""
        size = spec.settings.micro_batch or spec.settings.local_batch
        advice = f"\nOut of memory at {size} samples a pass. Set micro_batch: {size // 2} to use less, or auto."
        return attempt_on_group(
            self._pool, spec, lambda group: self._train(group, spec, checkpoint), advice if size > 1 else ""
        )

    def _train(self, group: ReplicaGroup, spec: TrialSpec, checkpoint: bytes | None) -> Generator[Event, None, None]:
        group.load(spec)
        stream = group.stream(spec.settings.collective, lambda replica, peers: replica.train(peers, spec, checkpoint))
        with contextlib.closing(stream):  # which marks replicas that are still training, before the pool has them back
            for event in stream:
                if isinstance(event, StepTimings) and self._pool.is_contended(group):
                    yield Contended()
                if isinstance(event, TrialFinished):
                    finished = event
                else:
                    yield event
        yield dataclasses.replace(finished, network=group.network(spec.settings.collective))
