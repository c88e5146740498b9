"""Forms groups through ray.util.collective, on back ends of our own: Gloo, and shared memory.

Ray's own Gloo has no timeout on operations and no asynchronous call, and takes over torch's default group.
"""

import abc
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

_OPS: dict[Op, Any] = {"sum": ReduceOp.SUM, "prod": ReduceOp.PRODUCT, "max": ReduceOp.MAX, "min": ReduceOp.MIN}
_OP_NAMES = {op: name for name, op in _OPS.items()}
_pending: dict[str, Rendezvous] = {}  # Ray gives a back end's constructor only the size, the rank and the name


class _Backend(BaseGroup):
    """The operations that raydp uses. Ray's other ones are refused."""

    name: str

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        self.inner = self.open(_pending.pop(group_name))

    @abc.abstractmethod
    def open(self, rendezvous: Rendezvous) -> Collective: ...

    @classmethod
    def backend(cls) -> str:
        return cls.name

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
        raise NotImplementedError(
            f"{self.backend()} allreduces, broadcasts from rank 0, and waits. It does nothing else."
        )

    reduce = allgather = reducescatter = send = recv = _refuse


class _Gloo(_Backend):
    name = "RAYDP_GLOO"

    def open(self, rendezvous: Rendezvous) -> Collective:
        return Distributed(gloo_group(rendezvous))


class _Shm(_Backend):
    name = "RAYDP_SHM"

    def open(self, rendezvous: Rendezvous) -> Collective:
        from raydp.collectives.shared_memory import SharedMemory  # it imports what only Unix has

        return SharedMemory(rendezvous)


for _backend in (_Gloo, _Shm):
    register_collective_backend(_backend.name, _backend)


class _RayGroup:
    def __init__(self, rendezvous: Rendezvous, backend: Any) -> None:
        self.rank, self.size, self._name = rendezvous.rank, rendezvous.size, rendezvous.name
        _pending[self._name] = rendezvous
        collective.init_collective_group(self.size, self.rank, backend, self._name)
        self._inner: Collective = collective.get_group_handle(self._name).inner

    @property
    def host(self) -> Collective:
        return self

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        collective.allreduce(tensor, self._name, _OPS[op])

    def start_allreduce(self, tensor: torch.Tensor) -> Wait:
        return self._inner.start_allreduce(tensor)  # ray.util.collective has no word for this

    def broadcast(self, tensor: torch.Tensor) -> None:
        collective.broadcast(tensor, 0, self._name)

    def close(self) -> None:
        collective.destroy_collective_group(self._name)


def join(rendezvous: Rendezvous, device: Device) -> Collective:
    group: Collective = _RayGroup(rendezvous, _Shm.name if rendezvous.collective == "shm" else _Gloo.name)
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
