"""Groups to run the contract on: Ray's replicas, or plain processes that need torch alone."""

import multiprocessing
import os
import tempfile
import traceback
import uuid

from raydp.collectives.distributed import Distributed, gloo_group, nccl
from raydp.collectives.protocol import SingleProcess, self_test
from raydp.collectives.rendezvous import Rendezvous
from raydp.collectives.shared_memory import SharedMemory
from raydp.training.devices import Device, open_device
from tests.support.nodes import as_its_own_host


class LikeAGpu(Device):
    """Takes the paths that a GPU takes: buckets sent during backward, fused SGD, and losses that are read late."""

    is_host, runs_behind = False, True
    bucket_bytes = 100


def _outcome(function, *arguments):
    try:
        function(*arguments)
    except Exception:
        return traceback.format_exc()
    return None


def on_replicas(pool, size, collective, function, *arguments, device=None, accelerator="cpu"):
    """Calls `function(group, device, *arguments)` on each of `size` Ray replicas. Returns their failures."""
    import ray

    from raydp.core.settings import Settings

    def work(actor, rendezvous):
        replica = actor._replica
        try:
            return _outcome(function, replica.group(rendezvous), device or replica.device, *arguments)
        finally:
            replica.leave_group()

    pool.cancelled.clear()
    need = pool.inventory.request(Settings(accelerator=accelerator, devices=size))
    if collective == "auto":
        collective = "xla" if need.resource == "TPU" else "gloo"
    with pool.group(need, 120) as group:
        name, store = uuid.uuid4().hex, group.replicas[0].store
        calls = []
        for rank, member in enumerate(group.replicas):
            member.last_group = None
            calls.append(
                member.actor.__ray_call__.remote(
                    work,
                    Rendezvous(
                        name=name,
                        collective=collective,
                        rank=rank,
                        size=size,
                        own_address=member.info.address,
                        store=store,
                        timeout_seconds=120,
                    ),
                )
            )
        return list(filter(None, ray.get(calls)))


def _serve(connection, rendezvous, accelerator, gpu, variables):
    os.environ.update(variables)
    if accelerator == "simulated":
        from tests.training import simulated
    device = simulated.Simulated(1) if accelerator == "simulated" else open_device(accelerator, 1, gpu)
    if rendezvous.size == 1:
        group = SingleProcess()
    else:
        group = SharedMemory(rendezvous) if rendezvous.collective == "shm" else Distributed(gloo_group(rendezvous))
    group = nccl(rendezvous, group) if rendezvous.collective == "nccl" else group
    group = simulated.LikeNccl(group) if accelerator == "simulated" else group
    self_test(group, device.target)
    while call := connection.recv():
        connection.send(_outcome(call[0], group, device, *call[1:]))
    group.close()


class Processes:
    def __init__(self, accelerator, collective, gpus, timeout=120):
        """One process for each of `gpus`, which on a CPU are only counted."""
        context, name, self._folder = (
            multiprocessing.get_context("spawn"),
            uuid.uuid4().hex,
            tempfile.TemporaryDirectory(),
        )
        self.collective, self.size, self._members = collective, len(gpus), []
        for rank, gpu in enumerate(gpus):
            ours, theirs = context.Pipe()
            rendezvous = Rendezvous(
                name=name,
                collective=collective,
                rank=rank,
                size=len(gpus),
                own_address="127.0.0.1",
                store=self._folder.name,
                timeout_seconds=timeout,
            )
            variables = as_its_own_host() if collective == "nccl" and gpus.count(gpu) > 1 else {}
            process = context.Process(target=_serve, args=(theirs, rendezvous, accelerator, gpu, variables))
            process.start()
            theirs.close()
            self._members.append((process, ours))

    def call(self, function, *arguments, lost=None):
        """The failures. No answer is expected of the rank `lost`."""
        for _, connection in self._members:
            connection.send((function, *arguments))
        answers = [connection.recv() for rank, (_, connection) in enumerate(self._members) if rank != lost]
        return list(filter(None, answers))

    def close(self):
        for process, _ in self._members:
            process.kill()
            process.join()
        self._folder.cleanup()
