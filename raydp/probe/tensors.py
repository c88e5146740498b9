"""Reads what the probe needs from a script's tensors, without changing them and without waiting for a device."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

CHECKSUM_VALUES = 1024  # of each tensor
CHECKSUM_TENSORS = 8
MAX_DEPTH = 4

Number = float | torch.Tensor


def arrays_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yields the tensors and NumPy arrays in a batch that have at least one dimension, however they are nested."""
    members: Iterable[Any] = ()
    if isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray":
        yield from [value] if value.ndim else []
    elif isinstance(value, list | tuple):
        members = value
    elif isinstance(value, Mapping):
        members = value.values()
    elif dataclasses.is_dataclass(value):
        members = (getattr(value, field.name, None) for field in dataclasses.fields(value))
    for member in members if depth < MAX_DEPTH else ():
        yield from arrays_in(member, depth + 1)


def rows_of(batch: Any) -> int:
    """Returns the length of the first array in a batch, or 0 if it has none."""
    first = next(arrays_in(batch), None)
    return 0 if first is None else int(first.size(0) if isinstance(first, torch.Tensor) else len(first))


def is_plain(value: Any) -> bool:
    """Returns whether `value` is an ordinary dense tensor, and not a shard, a wrapper or a lazy one."""
    ordinary = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return ordinary and (value.is_cpu or value.is_cuda) and not (value.is_nested or value.is_quantized)


def on_host(value: torch.Tensor) -> Number:
    """Returns a tensor's one value, or from a GPU, a copy that will hold it when the GPU has got that far."""
    return value.item() if value.is_cpu else value.detach().to("cpu", non_blocking=True)


def checksum(tensors: Iterable[Any]) -> list[Number]:
    """Returns numbers whose sum depends on the first few tensors' values and on their order."""
    sums: list[Number] = []
    for tensor in tensors:
        if is_plain(tensor) and tensor.numel() and not tensor.is_complex() and len(sums) < CHECKSUM_TENSORS:
            values = tensor.detach().flatten()[:: tensor.numel() // CHECKSUM_VALUES | 1].double().nan_to_num(0, 0, 0)
            sums.append(on_host(values.abs().cumsum(0).sum()))
    return sums
