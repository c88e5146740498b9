"""Holds what a replica's process keeps from one trial to the next: its device, its data and its process group."""

import contextlib
import gc
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import ray
import torch

from raydp.cluster import backend, diagnostics
from raydp.cluster.messages import NodeFacts, ReplicaConfig, ReplicaError
from raydp.cluster.nccl_network import NcclLog
from raydp.cluster.node_data import share_on_node
from raydp.cluster.this_node import rank_info, session_folder
from raydp.collectives.distributed import StoreServer
from raydp.collectives.protocol import Collective, CollectiveError, SingleProcess
from raydp.collectives.rendezvous import Rendezvous
from raydp.collectives.request import BenchmarkRequest
from raydp.core.equivalence import Comparison, Equivalence
from raydp.core.errors import InputError
from raydp.core.events import Event, Progress, RankInfo
from raydp.core.hardware import interface_of
from raydp.core.identity import data_key
from raydp.core.network import Network
from raydp.core.settings import Settings
from raydp.core.spec import TrialSpec
from raydp.training import description, loop, tpu, verification
from raydp.training.devices import open_device
from raydp.training.export import export_model
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.loader_workers import LoaderError
from raydp.training.trainer import Trainer
from raydp.workloads.loading import explain, load_workload

# What torch, cuDNN, XLA and NCCL say when they find no memory. NCCL says it only on its last line.
_OUT_OF_MEMORY = (
    "can't allocate memory",
    "out of memory",
    "ALLOC_FAILED",
    "RESOURCE_EXHAUSTED",
    "Failed to CUDA calloc",
)


class Replica:
    """One replica of the model, in its own process. The driver calls its methods through a `ReplicaGroup`."""

    def __init__(self, config: ReplicaConfig) -> None:
        self._address = ray.util.get_node_ip_address()
        if interface := interface_of(self._address):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        self._nccl_log = NcclLog(Path(session_folder()), f"raydp-nccl-{uuid.uuid4().hex}", os.environ)
        os.environ.update(self._nccl_log.variables)
        self._nccl_log.relay_warnings()
        if config.mesh:
            tpu.join_mesh(*config.mesh)
        self.device = open_device(config.accelerator, config.threads, _own_gpu() if config.accelerator == "cuda" else 0)
        self._store = StoreServer(self._address, session_folder())
        self._group: tuple[str, Collective] | None = None
        self._workload: tuple[object, LoadedWorkload] | None = None
        self._load_seconds = 0.0
        torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports torch's compiler, which takes seconds
        gc.collect()
        gc.freeze()  # or each full collection walks all of torch, in the middle of a timed step

    def rank_info(self) -> tuple[RankInfo, str | tuple[str, int]]:
        """Returns where this replica runs, and the rendezvous store for the groups in which it is rank 0."""
        return rank_info(self.device.name, self.device.threads), self._store.location

    def load(self, spec: TrialSpec) -> float:
        """Loads the trial's workload, and returns how many seconds that took, even if it was for an earlier trial."""
        self._workload_for(spec)
        return self._load_seconds

    def inspect(self, spec: TrialSpec, has_length: bool) -> None:
        """Raises `InputError` if the workload shows that every trial of it would fail."""
        description.check_before_training(self._workload_for(spec), spec.settings, has_length)

    def loader_report(self) -> str:
        """Returns what the loader workers are busy with. Another thread calls it when the working one hangs."""
        loaders = self._workload[1].loaders.values() if self._workload else ()
        for loader in loaders:
            loader.workers.dump_stacks()
        return "\n".join(filter(None, (loader.workers.report() for loader in loaders)))

    def train(self, rendezvous: Rendezvous, spec: TrialSpec, checkpoint: bytes | None) -> Iterator[Event]:
        """Trains the trial with the other ranks. Only rank 0 yields events."""
        with contextlib.closing(Trainer(self._workload_for(spec), spec.settings, self.group(rendezvous))) as trainer:
            yield from (event for event in loop.train(trainer, checkpoint, spec.stop_rule) if rendezvous.rank == 0)

    def verify(self, rendezvous: Rendezvous, spec: TrialSpec, wanted: Comparison) -> Iterator[Progress | Equivalence]:
        """Compares the group's steps with those of one replica. Only rank 0 yields, and the result comes last."""
        events = verification.verify(self._workload_for(spec), spec.settings, self.group(rendezvous), wanted)
        return (event for event in events if rendezvous.rank == 0)

    def export(self, spec: TrialSpec, weights: bytes) -> bytes:
        """Returns the trial's model with these weights, as `torch.save` writes it."""
        return export_model(self._workload_for(spec).for_trial(spec.settings), weights, spec.source.files)

    def network(self) -> Network | None:
        """Returns the network that NCCL last chose in this process."""
        return self._nccl_log.network()

    def facts(self) -> NodeFacts:
        """Returns what `raydp doctor` checks on this node."""
        return diagnostics.node_facts(interface_of(self._address))

    def allreduce(self, peers: Rendezvous, request: BenchmarkRequest, on_host: int, on_device: int) -> Iterator[object]:
        """Runs an allreduce benchmark. Rank 0 yields each size's result, and None now and then as a sign of life."""
        self.device.begin_trial(Settings())  # with the allocator that training has
        yielded_at = time.monotonic()
        for event in diagnostics.benchmark(self.group(peers), self.device, request, on_host, on_device):
            if peers.rank == 0 and (event or time.monotonic() - yielded_at > 1):
                yield event
                yielded_at = time.monotonic()

    def _workload_for(self, spec: TrialSpec) -> LoadedWorkload:
        """Returns the trial's workload. It is loaded again only if the last trial used another."""
        key = spec.source, spec.data, data_key(spec.settings, also=["loader_workers"])
        if self._workload is None or self._workload[0] != key:
            self._workload, began = None, time.monotonic()  # frees the old data before the new is loaded
            workload = load_workload(spec.source, spec.settings, spec.data)
            share_on_node(workload, Path(session_folder()))
            self._workload = (
                key,
                LoadedWorkload(workload, self.device, spec.settings.loader_workers, spec.settings.seed),
            )
            self._load_seconds = time.monotonic() - began
        gc.collect()  # frees the last trial's model, before this one's memory is measured
        return self._workload[1]

    def group(self, rendezvous: Rendezvous) -> Collective:
        """Returns the collective for `rendezvous`. It joins the group, unless it is still in it."""
        if rendezvous.size == 1:
            return SingleProcess()
        if self._group is None or self._group[0] != rendezvous.name:
            self.leave_group()
            self._group = rendezvous.name, backend.join(rendezvous, self.device)
        return self._group[1]

    def leave_group(self) -> None:
        """Leaves the current process group, if there is one."""
        group, self._group = self._group, None
        if group:
            group[1].close()

    def after_call(self, failed: bool) -> None:
        """Leaves the group after a failure, which ends the other ranks' waits, and gives up the device's memory."""
        if failed:
            self.leave_group()
        self.device.release_memory()

    @staticmethod
    def as_error(error: BaseException) -> ReplicaError:
        """Returns the cause and the text of an exception, in a form that can be sent to the driver."""
        if isinstance(error, CollectiveError):
            return ReplicaError(cause="peer", text=str(error))
        if isinstance(error, LoaderError):
            return ReplicaError(cause="workload", text=str(error))
        about_memory = [line for line in str(error).splitlines() if any(map(line.count, _OUT_OF_MEMORY))]
        if about_memory or isinstance(error, torch.OutOfMemoryError | MemoryError):
            return ReplicaError(cause="memory", text=(about_memory or [str(error).partition("\n")[0]])[0][:300])
        return ReplicaError(cause="input" if isinstance(error, InputError) else "workload", text=explain(error))


def _own_gpu() -> int:
    """Returns the index of the GPU that Ray assigned. Replicas see all GPUs, as NCCL's fastest paths need that."""
    assigned = str(ray.get_gpu_ids()[0])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(assigned) if visible else int(assigned)
