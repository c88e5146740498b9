"""Forms groups through ray.util.collective, on a Gloo back end of our own.

Ray's own has no timeout on operations and no asynchronous call, and takes over torch's default group.
"""

from typing import Any

import ray.util.collective as collective
import torch
from ray.util.collective.backend_registry import register_collective_backend
from ray.util.collective.collective_group.base_collective_group import BaseGroup
from ray.util.collective.types import ReduceOp

from raydp.collectives import xla
from raydp.collectives.distributed import Distributed, gloo_group, nccl
from raydp.collectives.meeting import Meeting
from raydp.collectives.protocol import Collective, Op, Wait, barrier, prove
from raydp.training.devices import Device

_GLOO = "RAYDP_GLOO"
_OPS: dict[Op, Any] = {"sum": ReduceOp.SUM, "prod": ReduceOp.PRODUCT, "max": ReduceOp.MAX, "min": ReduceOp.MIN}
_OP_NAMES = {op: name for name, op in _OPS.items()}
_meetings: dict[str, Meeting] = {}  # Ray gives a back end's constructor only the size, the rank and the name


class _GlooBackend(BaseGroup):
    """The operations that raydp uses. Ray's other ones are refused."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        self.inner: Collective = Distributed(gloo_group(_meetings.pop(group_name)))

    @classmethod
    def backend(cls) -> str:
        return _GLOO

    @classmethod
    def check_backend_availability(cls) -> bool:
        return bool(torch.distributed.is_gloo_available())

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


register_collective_backend(_GLOO, _GlooBackend)


class _RayGroup:
    def __init__(self, meeting: Meeting, backend: Any) -> None:
        self.rank, self.size, self._name = meeting.rank, meeting.size, meeting.name
        _meetings[self._name] = meeting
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


def join(meeting: Meeting, device: Device) -> Collective:
    group: Collective = _RayGroup(meeting, _GLOO)
    try:
        if meeting.collective == "nccl":
            group = nccl(meeting, host=group)
        elif device.lazy:
            group = xla.Native(group) if meeting.collective == "xla" else xla.Staged(group)
        prove(group, device.target)
    except BaseException:
        group.close()
        raise
    return group
