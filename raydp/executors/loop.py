"""Runs a trial in raydp's own training loop."""

from collections.abc import Generator, Iterator

from raydp.cluster.pool import DevicesUnavailable, ReplicaPool
from raydp.cluster.replica_group import GroupError, ReplicaGroup
from raydp.core.errors import InputError
from raydp.core.events import Contended, Event, RanksPlaced, StepTimings, TrialFailed
from raydp.core.spec import TrialSpec

HEADLINE_METRICS = ("test_accuracy", "test_score", "sec_per_epoch")  # those that MLflow's table of trials shows


class LoopExecutor:
    """Takes warm replicas from the pool, has each run `training.loop.train`, and passes on rank 0's events."""

    def __init__(self, pool: ReplicaPool) -> None:
        self._pool = pool

    def run(self, spec: TrialSpec, checkpoint: bytes | None) -> Generator[Event, None, None]:
        """Yields the events of one attempt."""
        try:
            with self._pool.group(spec.resources, spec.settings.timeout_seconds) as group:
                yield RanksPlaced(ranks=group.ranks, versions=group.replicas[0].versions, simulated=group.simulated)
                group.load(spec)
                for event in _train(group, spec, checkpoint):
                    if isinstance(event, StepTimings) and self._pool.is_contended(group):
                        yield Contended()
                    yield event
        except (DevicesUnavailable, InputError) as error:
            yield TrialFailed(reason=str(error))
        except GroupError as error:
            reason, size = str(error), spec.settings.micro_batch or spec.settings.local_batch
            if error.cause == "memory" and size > 1:
                reason += f"\nOut of memory at {size} samples a pass. Set micro_batch: {size // 2} to use less."
            yield TrialFailed(reason=reason, retryable=error.cause == "lost")


def _train(group: ReplicaGroup, spec: TrialSpec, checkpoint: bytes | None) -> Iterator[Event]:
    return group.stream(spec.settings.collective, lambda replica, peers: replica.train(peers, spec, checkpoint))
