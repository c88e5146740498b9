"""Losses and scores as `(sum, weight)`, the one form that adds up exactly over pieces and replicas."""

from typing import Any

import torch

from raydp.core.errors import InputError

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
    """Right answers and answers counted, or None unless these are one row of class scores and one index per sample.

    With more dimensions, only the user knows how they line up. Negative targets, PyTorch's `ignore_index`
    among them, are not counted.
    """
    if not (torch.is_tensor(outputs) and outputs.is_floating_point() and outputs.dim() == 2 and outputs.shape[1] > 1):
        return None
    if not (
        torch.is_tensor(targets) and targets.dtype in (torch.int64, torch.uint8) and targets.shape == outputs.shape[:1]
    ):
        return None
    return (outputs.argmax(1) == targets).sum(), (targets >= 0).sum()


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if torch.is_tensor(value) else isinstance(value, int | float)


def _wide(value: torch.Tensor | float) -> torch.Tensor:
    tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
