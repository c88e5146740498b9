"""Follows a script's optimizers: which of them sets the pace of the steps, and what they train at what rate."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from .tensors import Number, checksum, is_plain

MAX_RATES = 16


class Optimizers:
    """A step is one update by the leading optimizer. That is the first to update, until another overtakes it."""

    def __init__(self) -> None:
        self.all: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._leader: weakref.ref[Optimizer] | None = None
        self._followed: set[int] = set()  # the optimizers that have updated since the leader did
        self._gradient: tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor], int] | None = None

    def ends_step(self, optimizer: Optimizer) -> bool:
        """Returns whether the update that `optimizer` has just made ends a step."""
        leader = self._leader and self._leader()
        if leader is None or leader is optimizer or id(optimizer) in self._followed:
            self._leader, self._followed = weakref.ref(optimizer), set()
            return True
        self._followed.add(id(optimizer))
        return False

    def rates(self, leader: Optimizer) -> list[float]:
        """Returns the distinct learning rates of all groups. One that is kept on a GPU cannot be read."""
        optimizers = (leader, *self.all) if len(self.all) > 1 else (leader,)
        values = [group.get("lr", "") for optimizer in optimizers for group in optimizer.param_groups]
        return list(dict.fromkeys(float(value) for value in values if _is_readable(value)))[:MAX_RATES]

    def facts(self) -> dict[str, Any]:
        """Returns the size of what is trained, and the learning rates that the optimizers were set up with."""
        trained = {id(each): each for optimizer in self.all for each in parameters(optimizer) if each.requires_grad}
        groups = [group for optimizer in self.all for group in (optimizer.defaults, *optimizer.param_groups)]
        declared = (group.get(name, "") for group in groups for name in ("lr", "initial_lr", "max_lr"))
        return {
            "parameters": sum(each.numel() for each in trained.values()),
            "gradient_bytes": sum(each.numel() * each.element_size() for each in trained.values()),
            "declared_rates": sorted({float(value) for value in declared if _is_readable(value)}),
        }

    def remember_gradient(self, optimizer: Optimizer) -> None:
        """Notes one of the gradients that `optimizer` has just used."""
        used = next((each for each in parameters(optimizer) if is_plain(each) and each.grad is not None), None)
        self._gradient = None
        if used is not None and used.grad is not None:
            self._gradient = weakref.ref(used), weakref.ref(used.grad), used.grad._version

    def gradient_was_kept(self) -> bool:
        """Returns whether the remembered gradient has been neither dropped nor changed, and then forgets it."""
        remembered, self._gradient = self._gradient, None
        if remembered is None:
            return False
        parameter, gradient = remembered[0](), remembered[1]()
        if parameter is None or gradient is None or parameter.grad is not gradient:
            return False
        # A change through `.data` leaves the version as it is. On a GPU, looking at the values would mean waiting.
        return gradient._version == remembered[2] and not (gradient.is_cpu and not gradient.to_dense().any())


def parameters(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """Yields the parameters of all of an optimizer's groups."""
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def weights_checksum(optimizer: Optimizer) -> list[Number]:
    """Returns a checksum of some of the optimizer's trained parameters, or nothing if each rank has only a shard."""
    trained = [each for each in parameters(optimizer) if each.requires_grad]
    if any(not is_plain(each) or hasattr(each, "_fsdp_flattened") or hasattr(each, "ds_id") for each in trained):
        return []
    return checksum(trained[-4:] + trained[:4])


def _is_readable(rate: Any) -> bool:
    return isinstance(rate, float | int) or (isinstance(rate, torch.Tensor) and rate.is_cpu)
