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
from raydp.cluster.messages import ReplicaConfig
from raydp.cluster.placement import place
from raydp.cluster.replica_group import ReplicaGroup, ReplicaHandle
from raydp.collectives.rendezvous import Rendezvous
from raydp.core.events import Checkpointed, Evaluated, Event, Progress, RankInfo, StepTimings, TrialFinished
from raydp.core.identity import identify
from raydp.core.resources import Node, ResourceRequest
from raydp.core.spec import TrialSpec
from raydp.driver.checkpoints import Checkpoints
from raydp.driver.resolved_job import resolve_job
from raydp.driver.trial import TrialRun
from raydp.executors.loop import LoopExecutor
from raydp.job.job import load_job
from raydp.report.progress import ProgressDisplay
from raydp.tracking.store import Store
from raydp.tracking.sweep_log import SweepLog
from tests.support.records import started

EPOCH = 250
REPORT = 10  # steps of 100 ms, with a report every second


def events(ranks: int, epochs: int) -> Iterator[Event]:
    yield started(EPOCH * 1024, EPOCH)
    for first in range(0, epochs * EPOCH, EPOCH):
        yield from (
            Progress(first_step=step, losses=(1.0,) * REPORT, learning_rates=(0.1,) * REPORT)
            for step in range(first, first + EPOCH, REPORT)
        )
        yield StepTimings(
            first_step=first,
            seconds=(0.1,) * EPOCH,
            samples=(1024,) * EPOCH,
            steady=(True,) * EPOCH,
            parts=tuple((n / 1e6 + 8,) * 6 for n in range(ranks)),
        )
        yield Evaluated(step=first + EPOCH, metrics={"test_accuracy": 0.5})
        yield Checkpointed(step=first + EPOCH, state=bytes(1024))
    yield TrialFinished(step=epochs * EPOCH, weights=b"weights")


@ray.remote(num_cpus=0, max_concurrency=1000)
class StandIn:
    """Answers for every rank. As in a real trial, the others' streams stay open and silent while rank 0 reports."""

    def set_pace(self, seconds: float) -> None:
        self._pace = seconds

    def load(self, spec: TrialSpec) -> float:
        self._over = asyncio.Event()
        return 0.0

    def train(self, peers: Rendezvous, spec: TrialSpec, checkpoint: None) -> Iterator[Event]:
        return events(peers.size, spec.settings.epochs)

    async def stream(self, work: Any, peers: Rendezvous | None = None) -> AsyncIterator[Any]:
        if peers is None:
            yield work(self)[0]
        elif peers.rank == 0:
            for event in work(self, peers):
                await asyncio.sleep(self._pace)
                yield event
            self._over.set()
        else:
            await self._over.wait()


class Replayed:
    """In place of the pool, on nodes of eight GPUs."""

    actor: Any

    @contextlib.contextmanager
    def group(self, need: ResourceRequest, timeout: float) -> Iterator[ReplicaGroup]:
        nodes = [
            Node(id=str(index), host=f"host{index}", resources={"GPU": 8, "CPU": 64})
            for index in range(need.devices // 8)
        ]
        kind, members = ReplicaConfig(accelerator="cuda", threads=8, bundle=(("GPU", 1),), env=(), mesh=None), []
        for node in place(need, nodes).nodes:
            members.append(
                ReplicaHandle(
                    actor=self.actor,
                    reservation=None,
                    node=node,
                    config=kind,
                    info=RankInfo(
                        host=node.host, address="10.0.0.1", node_id=node.id, device="GPU", threads=8, cores=64
                    ),
                )
            )
        yield ReplicaGroup(members, 1, timeout, threading.Event())

    def is_contended(self, group: ReplicaGroup) -> bool:
        return False


def driver_seconds(pool: Replayed, ranks: int, epochs: int) -> float:
    """Of the processor, in all threads, until MLflow has everything."""
    job = resolve_job(load_job("lenet", [f"devices={ranks}", f"epochs={epochs}", "batch_size=1024", "lr=0.1"]))
    (settings,), gpus = job.spec.grid, ResourceRequest(accelerator="cuda", resource="GPU", devices=ranks)
    spec = TrialSpec(trial=identify(settings, (), job.source), settings=settings, source=job.source, resources=gpus)
    log, began = SweepLog.begin(Store(), "replay"), time.process_time()
    checkpoints = Checkpoints(job.spec, resuming=False)
    checkpoints.sweep_id = log.sweep_id
    log.on_start(spec.trial, {})
    run = TrialRun(spec, LoopExecutor(pool), checkpoints, [log, ProgressDisplay()])
    run.run()
    log.on_end(record := run.record())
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
