"""Holds a group of actors for one attempt at a trial, and turns the group's failure into the attempt's last event."""

from collections.abc import Callable, Generator

from raydp.cluster.pool import DevicesUnavailable, ReplicaPool
from raydp.cluster.replica_group import GroupError, ReplicaGroup
from raydp.core.errors import InputError
from raydp.core.events import Event, RanksPlaced, TrialFailed
from raydp.core.spec import TrialSpec
from raydp.executors.metering import metered


def attempt_on_group(
    pool: ReplicaPool,
    spec: TrialSpec,
    train: Callable[[ReplicaGroup], Generator[Event, None, None]],
    memory_advice: str = "",
) -> Generator[Event, None, None]:
    """Yields `RanksPlaced` and then the events of `train`. `memory_advice` follows an error about memory."""
    try:
        with pool.group(spec.resources, spec.settings.timeout_seconds) as group:
            yield RanksPlaced(ranks=group.ranks, versions=group.replicas[0].versions, simulated=group.simulated)
            yield from metered(group, train(group)) if spec.resources.resource == "GPU" else train(group)
    except (DevicesUnavailable, InputError) as error:
        yield TrialFailed(reason=str(error))
    except GroupError as error:
        out_of_memory = error.cause == "memory"
        reason = f"{error}{memory_advice if out_of_memory else ''}"
        yield TrialFailed(reason=reason, retryable=error.cause == "lost", out_of_memory=out_of_memory)
