"""What training needs from a group of replicas."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import torch

Op = Literal["sum", "prod", "max", "min"]
Wait = Callable[[], None]
COMBINE: dict[Op, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


class CollectiveError(RuntimeError):
    """A peer is gone or late. The cause is on another rank, and this group cannot be used again."""


class Collective(Protocol):
    """Every rank makes the same calls in the same order. Tensors are contiguous, and change in place."""

    rank: int
    size: int

    @property
    def host(self) -> "Collective":
        """The same ranks, for tensors in host memory. Using it never waits for the device."""

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        """Combines over the ranks, leaving the same bits on each."""

    def start_allreduce(self, tensor: torch.Tensor) -> Wait:
        """Sums in the background. Leave `tensor` alone until the returned function has been called."""

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Copies rank 0's values to the others."""

    def close(self) -> None: ...


class SingleProcess:
    """A group of one."""

    rank, size = 0, 1

    @property
    def host(self) -> Collective:
        return self

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        pass

    def start_allreduce(self, tensor: torch.Tensor) -> Wait:
        return lambda: None

    def broadcast(self, tensor: torch.Tensor) -> None:
        pass

    def close(self) -> None:
        pass


def self_test(collective: Collective, device: torch.device) -> None:
    """Some back ends, badly set up, hand each rank its own value back and report no error."""
    probe = torch.tensor([1.0, collective.rank + 1.0], device=device)
    collective.allreduce(probe)
    expected = [collective.size, collective.size * (collective.size + 1) / 2]
    if probe.tolist() != expected:
        raise RuntimeError(f"the collective does not add up: a test sum gave {probe.tolist()}, not {expected}.")


def gather(collective: Collective, values: Sequence[float]) -> torch.Tensor:
    """Every rank's `values`, one row per rank, on every rank."""
    rows = torch.zeros(collective.size, len(values), dtype=torch.float64)
    rows[collective.rank] = torch.tensor(values, dtype=torch.float64)
    collective.host.allreduce(rows)
    return rows


def barrier(collective: Collective) -> None:
    collective.host.allreduce(torch.zeros(1))


def copy_from_first(collective: Collective, tensors: Sequence[torch.Tensor]) -> None:
    """Gives `tensors` rank 0's values, whatever their types and strides, with one call per dtype."""
    if collective.size == 1:
        return
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        group = [tensor.detach() for tensor in tensors if tensor.dtype == dtype and tensor.numel()]
        if group:
            flat = torch.cat([tensor.reshape(-1) for tensor in group])
            collective.broadcast(flat)
            for tensor, values in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(values.view(tensor.shape))
