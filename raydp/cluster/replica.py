"""What lives in a replica's process from one trial to the next: its device, its data and its group."""

import gc
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import ray
import torch

from raydp.cluster import backend, diagnostics
from raydp.cluster.messages import Assignment, NodeFacts, ReplicaConfig, ReplicaError
from raydp.cluster.node_data import share_on_node
from raydp.collectives.distributed import StoreServer
from raydp.collectives.protocol import Collective, CollectiveError, SingleProcess
from raydp.collectives.rendezvous import Rendezvous
from raydp.collectives.request import BenchmarkRequest
from raydp.core.errors import InputError
from raydp.core.events import Equivalence, Event, Progress
from raydp.core.records import RankInfo
from raydp.core.settings import Settings
from raydp.training import description, loop, tpu, verification
from raydp.training.devices import open_device
from raydp.training.export import export_model
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.trainer import Trainer
from raydp.workloads.loading import explain, load_workload


class Replica:
    """Each public generator is a call that the driver can make."""

    def __init__(self, kind: ReplicaConfig) -> None:
        self._address = ray.util.get_node_ip_address()
        if interface := interface_of(self._address):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        if kind.mesh:
            tpu.join_mesh(*kind.mesh)
        self.device = open_device(kind.accelerator, kind.threads, _own_gpu() if kind.accelerator == "cuda" else 0)
        self._store = StoreServer(self._address, _session_folder())
        self._group: tuple[str, Collective] | None = None
        self._task: tuple[object, LoadedWorkload, float] | None = None
        torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports torch's compiler, which takes seconds
        gc.collect()
        gc.freeze()  # or each full collection walks all of torch, in the middle of a timed step

    def introduce(self) -> Iterator[tuple[RankInfo, str | tuple[str, int]]]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        node_id = ray.get_runtime_context().get_node_id()
        seat = RankInfo(socket.gethostname(), self._address, node_id, self.device.name, self.device.threads, cores)
        yield seat, self._store.location

    def load(self, assignment: Assignment) -> Iterator[float]:
        """Yields how long loading took, also when that was in an earlier trial."""
        self.task(assignment)
        assert self._task
        yield self._task[2]

    def inspect(self, assignment: Assignment, factored: bool) -> Iterator[str | None]:
        """Checks the target against the workload. For a factored plan, yields what rules that out."""
        task, settings = self.task(assignment), assignment.settings
        description.check_target(task, settings)
        yield description.dependence_on_devices(task, settings) if factored else None

    def train(self, rendezvous: Rendezvous, assignment: Assignment, checkpoint: bytes | None) -> Iterator[Event]:
        trainer = Trainer(self.task(assignment), assignment.settings, self.group(rendezvous))
        try:
            for event in loop.train(trainer, checkpoint, assignment.stop_rule):
                if rendezvous.rank == 0:
                    yield event
        finally:
            trainer.close()

    def verify(self, rendezvous: Rendezvous, assignment: Assignment, steps: int) -> Iterator[Progress | Equivalence]:
        for event in verification.verify(self.task(assignment), assignment.settings, self.group(rendezvous), steps):
            if rendezvous.rank == 0:
                yield event

    def export(self, assignment: Assignment, weights: bytes) -> Iterator[bytes]:
        yield export_model(self.task(assignment), assignment.settings, weights, assignment.source.files)

    def facts(self) -> Iterator[NodeFacts]:
        yield diagnostics.node_facts(interface_of(self._address))

    def allreduce(
        self, rendezvous: Rendezvous, request: BenchmarkRequest, on_host: int, on_device: int
    ) -> Iterator[object]:
        self.device.begin_trial(Settings())  # with the allocator that training has
        said = time.monotonic()
        for event in diagnostics.benchmark(self.group(rendezvous), self.device, request, on_host, on_device):
            if rendezvous.rank == 0 and (event or time.monotonic() - said > 1):
                yield event
                said = time.monotonic()

    def task(self, assignment: Assignment) -> LoadedWorkload:
        settings = assignment.settings
        samples = settings.data, settings.train_samples, settings.test_samples
        key = assignment.source, repr(settings.args), samples, settings.loader_workers
        if self._task is None or self._task[0] != key:
            self._task = None  # its data goes before the next one's comes
            began = time.monotonic()
            workload = load_workload(assignment.source, settings)
            share_on_node(workload, Path(_session_folder()))
            task = LoadedWorkload(workload, self.device, settings.loader_workers)
            self._task = key, task, time.monotonic() - began
        gc.collect()  # the last trial's model, before this one's memory is measured
        return self._task[1]

    def group(self, rendezvous: Rendezvous) -> Collective:
        if rendezvous.size == 1:
            return SingleProcess()
        if self._group is None or self._group[0] != rendezvous.name:
            self.leave_group()
            self._group = rendezvous.name, backend.join(rendezvous, self.device)
        return self._group[1]

    def leave_group(self) -> None:
        group, self._group = self._group, None
        if group:
            group[1].close()


def raised(error: BaseException) -> ReplicaError:
    if isinstance(error, CollectiveError):
        return ReplicaError("peer", str(error))
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error)
        for phrase in ("can't allocate memory", "out of memory", "ALLOC_FAILED", "RESOURCE_EXHAUSTED")
    ):
        return ReplicaError("memory", str(error).partition("\n")[0][:300])
    return ReplicaError("input" if isinstance(error, InputError) else "workload", explain(error))


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((str(name) for name, entries in interfaces if any(each.address == address for each in entries)), None)


def _session_folder() -> str:
    context = ray.get_runtime_context()
    return f"{context.get_temp_dir()}/{context.get_session_name()}"


def _own_gpu() -> int:
    """Replicas see all of a node's GPUs, as NCCL's fastest paths need that."""
    assigned = str(ray.get_gpu_ids()[0])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(assigned) if visible else int(assigned)
