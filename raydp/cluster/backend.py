"""Forms process groups through ray.util.collective, with raydp's own back end over Gloo or shared memory.

Ray's Gloo back end has no timeout on operations and no asynchronous call, and takes over torch's default group.
"""

from typing import Any

import ray.util.collective as collective
import torch
from ray.util.collective.backend_registry import register_collective_backend
from ray.util.collective.collective_group.base_collective_group import BaseGroup
from ray.util.collective.types import ReduceOp

from raydp.collectives import xla
from raydp.collectives.distributed import Distributed, gloo_group, nccl
from raydp.collectives.protocol import Collective, Op, Wait, barrier, self_test
from raydp.collectives.rendezvous import Rendezvous
from raydp.training.devices import Device

BACKEND = "RAYDP"
_OPS: dict[Op, Any] = {"sum": ReduceOp.SUM, "prod": ReduceOp.PRODUCT, "max": ReduceOp.MAX, "min": ReduceOp.MIN}
_OP_NAMES = {op: name for name, op in _OPS.items()}
_pending: dict[str, Rendezvous] = {}  # Ray gives a back end's constructor only the size, the rank and the name


class _Backend(BaseGroup):
    """Adapts a `Collective` to Ray's back-end interface. It refuses the operations that raydp does not use."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        self.inner = _open(_pending.pop(group_name))

    @classmethod
    def backend(cls) -> str:
        return BACKEND

    @classmethod
    def check_backend_availability(cls) -> bool:
        return bool(torch.distributed.is_available())

    def destroy_group(self) -> None:
        self.inner.close()

    def allreduce(self, tensor: Any, allreduce_options: Any = None) -> None:
        self.inner.allreduce(tensor[0], _OP_NAMES[allreduce_options.reduceOp] if allreduce_options else "sum")

    def broadcast(self, tensor: Any, broadcast_options: Any = None) -> None:
        if broadcast_options and broadcast_options.root_rank != 0:
            self._refuse()
        self.inner.broadcast(tensor[0])

    def barrier(self, barrier_options: Any = None) -> None:
        barrier(self.inner)

    def _refuse(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError(f"{BACKEND} supports only allreduce, barrier, and broadcast from rank 0.")

    reduce = allgather = reducescatter = send = recv = _refuse


register_collective_backend(BACKEND, _Backend)


def _open(rendezvous: Rendezvous) -> Collective:
    if rendezvous.collective == "shm":
        from raydp.collectives.shared_memory import SharedMemory  # it imports modules that only Unix has

        return SharedMemory(rendezvous)
    return Distributed(gloo_group(rendezvous))


class _RayGroup(Collective):
    """A `Collective` for CPU tensors, whose calls go through ray.util.collective."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rank, self.size, self._name = rendezvous.rank, rendezvous.size, rendezvous.name
        _pending[self._name] = rendezvous
        collective.init_collective_group(self.size, self.rank, BACKEND, self._name)  # type: ignore[arg-type]
        self._inner: Collective = collective.get_group_handle(self._name).inner

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        collective.allreduce(tensor, self._name, _OPS[op])

    def start_allreduce(self, tensor: torch.Tensor) -> Wait:
        return self._inner.start_allreduce(tensor)  # ray.util.collective has no asynchronous call

    def broadcast(self, tensor: torch.Tensor) -> None:
        collective.broadcast(tensor, 0, self._name)

    def close(self) -> None:
        collective.destroy_collective_group(self._name)


def join(rendezvous: Rendezvous, device: Device) -> Collective:
    """Joins the process group, checks it with a small allreduce, and returns the collective for `device`."""
    group: Collective = _RayGroup(rendezvous)
    try:
        if rendezvous.collective == "nccl":
            group = nccl(rendezvous, host=group)
        elif device.lazy:
            group = xla.Native(group) if rendezvous.collective == "xla" else xla.Staged(group)
        self_test(group, device.target)
    except BaseException:
        group.close()
        raise
    return group
