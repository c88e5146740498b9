"""Defines the operations that training needs from a group of replicas, and helpers that are built on them."""

import pickle
from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeVar

import torch

T = TypeVar("T")
Op = Literal["sum", "prod", "max", "min"]
Wait = Callable[[], None]
COMBINE: dict[Op, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


class CollectiveError(RuntimeError):
    """Another rank has left or timed out. The cause is on that rank, and the group cannot be used again."""


class Collective(Protocol):
    """A process group, as one of its ranks sees it.

    Every rank must make the same calls in the same order. Tensors must be contiguous, and are changed in place.
    """

    rank: int
    size: int

    @property
    def host(self) -> "Collective":
        """The same group, for tensors in host memory. Using it never waits for the device."""
        return self

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        """Reduces `tensor` over the ranks with `op`. Every rank gets exactly the same bits."""

    def start_allreduce(self, tensor: torch.Tensor) -> Wait:
        """Starts to sum `tensor` over the ranks, and returns a function that waits for the result.

        The caller must not touch `tensor` in between. A back end that cannot work in the background keeps this
        default, which does all of the work in the returned function.
        """
        return lambda: self.allreduce(tensor)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Copies rank 0's `tensor` to the other ranks."""

    def close(self) -> None:
        """Leaves the group and frees its resources."""


class SingleProcess(Collective):
    """A group of one rank, which has nothing to exchange."""

    rank, size = 0, 1

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        """Leaves `tensor` as it is."""

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Leaves `tensor` as it is."""

    def close(self) -> None:
        """Does nothing, as the group holds no resources."""


def self_test(collective: Collective, device: torch.device) -> None:
    """Checks a small allreduce, and raises if its sum is wrong.

    Some back ends, when badly set up, give each rank its own value back and report no error.
    """
    total = torch.tensor([1.0, collective.rank + 1.0], device=device)
    collective.allreduce(total)
    expected = [collective.size, collective.size * (collective.size + 1) / 2]
    if total.tolist() != expected:
        raise RuntimeError(f"the collective does not add up: a test sum gave {total.tolist()}, not {expected}.")


def gather(collective: Collective, values: Sequence[float]) -> torch.Tensor:
    """Returns every rank's `values` on every rank, as a tensor with one row per rank."""
    rows = torch.zeros(collective.size, len(values), dtype=torch.float64)
    rows[collective.rank] = torch.tensor(values, dtype=torch.float64)
    collective.host.allreduce(rows)
    return rows


def gather_objects(collective: Collective, own: T) -> list[T]:
    """Returns every rank's object on every rank. They are pickled, so their tensors have to be on the host."""
    if collective.size == 1:
        return [own]
    content = bytearray(pickle.dumps(own))
    sizes = gather(collective, [len(content)]).long().flatten().tolist()
    parts = (whole := torch.zeros(sum(sizes), dtype=torch.uint8)).split(sizes)
    parts[collective.rank].copy_(torch.frombuffer(content, dtype=torch.uint8))
    collective.host.allreduce(whole)
    return [pickle.loads(part.numpy().data) for part in parts]


def barrier(collective: Collective) -> None:
    """Waits until every rank has called it. It does not wait for the device."""
    collective.host.allreduce(torch.zeros(1))


def copy_from_first(collective: Collective, tensors: Sequence[torch.Tensor]) -> None:
    """Copies rank 0's `tensors` to the other ranks, with one broadcast per dtype. They may have any strides."""
    if collective.size == 1:
        return
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        group = [tensor.detach() for tensor in tensors if tensor.dtype == dtype and tensor.numel()]
        if group:
            flat = torch.cat([tensor.reshape(-1) for tensor in group])
            collective.broadcast(flat)
            for tensor, values in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(values.view(tensor.shape))
