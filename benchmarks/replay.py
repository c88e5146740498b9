"""The driver's work for a trial of up to 512 ranks. Ray and MLflow are real; the replicas replay their events."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import ray

from benchmarks.measuring import row
from raydp.cluster.connection import connect
from raydp.cluster.messages import Assignment, ReplicaConfig
from raydp.cluster.placement import Node, ResourceRequest, place
from raydp.cluster.replica_group import ReplicaGroup, ReplicaHandle
from raydp.core.events import Checkpointed, Evaluated, Event, Progress, StepTimings, TrialFinished
from raydp.core.records import RankInfo
from raydp.driver.checkpoints import Checkpoints
from raydp.driver.resolved_job import resolve_job
from raydp.driver.resolver import Fitted
from raydp.driver.trial import TrialRun
from raydp.job.job import load_job
from raydp.report.progress import Display
from raydp.tracking.store import Store
from raydp.tracking.sweep_log import SweepLog
from tests.support.records import started

EPOCH = 250
REPORT = 10  # steps of 100 ms, with a report every second


def events(ranks: int, epochs: int) -> Iterator[Event]:
    yield started(EPOCH * 1024, EPOCH)
    for first in range(0, epochs * EPOCH, EPOCH):
        yield from (Progress(step, (1.0,) * REPORT, (0.1,) * REPORT) for step in range(first, first + EPOCH, REPORT))
        yield StepTimings(
            first, (0.1,) * EPOCH, (1024,) * EPOCH, (True,) * EPOCH, tuple((n / 1e6 + 8,) * 6 for n in range(ranks))
        )
        yield Evaluated(first + EPOCH, {"test_accuracy": 0.5})
        yield Checkpointed(first + EPOCH, bytes(1024))
    yield TrialFinished(epochs * EPOCH, False, b"weights", None, None, False, ())


@ray.remote(num_cpus=0, max_concurrency=1000)
class StandIn:
    """Answers for every rank. As in a real trial, the others' streams stay open and silent while rank 0 reports."""

    def set_pace(self, seconds: float) -> None:
        self._pace = seconds

    async def stream(self, method: str, *arguments: Any) -> AsyncIterator[Any]:
        if method == "load":
            self._over = asyncio.Event()
            yield 0.0
        elif arguments[0].rank == 0:
            for event in events(arguments[0].size, arguments[1].settings.epochs):
                await asyncio.sleep(self._pace)
                yield event
            self._over.set()
        else:
            await self._over.wait()


class Replayed:
    """In place of the pool, on nodes of eight GPUs."""

    actor: Any

    @contextlib.contextmanager
    def team(self, need: ResourceRequest, timeout: float) -> Iterator[ReplicaGroup]:
        nodes = [Node(str(index), f"host{index}", {"GPU": 8, "CPU": 64}) for index in range(need.devices // 8)]
        kind, members = ReplicaConfig("cuda", 8, (("GPU", 1),), (), None), []
        for node in place(need, nodes).nodes:
            members.append(
                ReplicaHandle(self.actor, None, node, kind, RankInfo(node.host, "10.0.0.1", node.id, "GPU", 8, 64))
            )
        yield ReplicaGroup(members, 1, timeout, threading.Event())

    def shares_nodes_with_others(self, team: ReplicaGroup) -> bool:
        return False


def driver_seconds(pool: Replayed, ranks: int, epochs: int) -> float:
    """Of the processor, in all threads, until MLflow has everything."""
    plan = resolve_job(load_job("lenet", [f"devices={ranks}", f"epochs={epochs}", "batch_size=1024", "lr=0.1"]))
    (settings,), quiet = plan.grid, Display(live=False)
    fitted = Fitted(
        plan.trial(settings), settings, Assignment(plan.source, settings), ResourceRequest("cuda", "GPU", ranks), None
    )
    log, began = SweepLog.begin(Store(), "replay", quiet.tell), time.process_time()
    log.trial_began(fitted.trial, {})
    record = TrialRun(fitted, pool, log, Checkpoints(plan.job, quiet.tell, False), quiet).run()
    log.trial_ended(record)
    log.end("FINISHED")
    log.close()
    assert (record.status, record.steps) == ("finished", epochs * EPOCH), record.reason
    return time.process_time() - began


if __name__ == "__main__":
    with connect("local"):
        pool = Replayed()
        pool.actor = StandIn.remote()
        for ranks in (8, 64, 512):
            ray.get(pool.actor.set_pace.remote(0))
            short = min(driver_seconds(pool, ranks, 1) for _ in range(2))
            ray.get(pool.actor.set_pace.remote(1))  # as in life, so that the waits between events count too
            began = time.monotonic()
            paced = driver_seconds(pool, ranks, 1)
            row(ranks, f"{short:.2f} s", f"{paced / EPOCH * 1000:.1f} ms", f"{paced / (time.monotonic() - began):.1%}")
