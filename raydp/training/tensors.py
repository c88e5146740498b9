"""Compares tensors of any dtype and device."""

import math
from typing import Any

import torch


def as_numbers(value: torch.Tensor | float) -> torch.Tensor:
    """Returns a value as real numbers in fp64 on the host."""
    tensor = value.detach().cpu() if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def norm(tensor: torch.Tensor) -> float:
    """Returns the norm of a tensor's finite values."""
    return float(torch.linalg.vector_norm(as_numbers(tensor).nan_to_num(0.0, 0.0, 0.0)))


def distance(expected: torch.Tensor, found: torch.Tensor, floor: float = 0.0) -> float:
    """Returns the norm of the difference, relative to that of `expected` or to `floor` if that is larger."""
    first, second = as_numbers(expected), as_numbers(found)
    gap = float(torch.linalg.vector_norm(torch.where(first == second, 0.0, first - second)))
    return math.inf if math.isnan(gap) else gap / max(norm(expected), floor, 1e-30)


class ComputedTypes(torch.overrides.TorchFunctionMode):
    """Notes the dtypes that torch's functions return inside the block, and those of them that carry a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.returned, self.with_gradient = set[torch.dtype](), set[torch.dtype]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result):
            self.returned.add(result.dtype)
            self.with_gradient.update([result.dtype] if result.requires_grad else [])
        return result
