"""Losses and scores as `(sum, weight)`, the one form that adds up exactly over pieces and replicas."""

from typing import Any

import torch

from raydp.errors import InputError

Weighted = tuple[torch.Tensor, torch.Tensor | float]


def weighted(value: Any, samples: int, name: str = "loss") -> Weighted:
    """Takes a batch's mean, one value per sample, or `(sum, weight)`."""
    if isinstance(value, tuple | list) and len(value) == 2 and _is_number(value[0]) and _is_number(value[1]):
        total, weight = value
        return _wide(total).reshape(()), weight.detach().reshape(()) if torch.is_tensor(weight) else weight
    if _is_number(value) or (torch.is_tensor(value) and value.shape[0] == samples):
        return _wide(value).mean() * samples, samples
    found = f"shape {tuple(value.shape)}" if torch.is_tensor(value) else f"a {type(value).__name__}"
    raise InputError(
        f"Workload: {name} returned {found} for {samples} samples. "
        "Return the batch's mean, one value per sample, or (sum, weight)."
    )


def accuracy(outputs: Any, targets: Any) -> Weighted | None:
    """Right answers and answers counted, or None unless these are plainly class scores and class indices.

    Negative targets, such as PyTorch's `ignore_index`, are not counted.
    """
    if not (torch.is_tensor(outputs) and torch.is_tensor(targets)) or targets.dtype not in (torch.int64, torch.uint8):
        return None
    if not outputs.is_floating_point() or outputs.dim() != targets.dim() + 1 or outputs.dim() < 2:
        return None
    shape = outputs.shape
    fitting = [dim for dim in {1, len(shape) - 1} if shape[:dim] + shape[dim + 1 :] == targets.shape and shape[dim] > 1]
    if len(fitting) != 1:
        return None
    return (outputs.argmax(fitting[0]) == targets).sum(), (targets >= 0).sum()


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if torch.is_tensor(value) else isinstance(value, int | float)


def _wide(value: torch.Tensor | float) -> torch.Tensor:
    tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
