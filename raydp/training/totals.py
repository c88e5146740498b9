"""Adds up a step's loss and weight with as few kernels as possible, and without reading from the device."""

from collections.abc import Sequence
from typing import Any

import torch

from raydp.training.devices import Device

Number = torch.Tensor | float  # a scalar, on the device or on the host
Vector = torch.Tensor | Sequence[float]  # a few scalars: a tensor, unless the device is the host


class Totals:
    """Does arithmetic on scalars. One that the host knows stays a Python number for as long as it can."""

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    def plus(self, total: Number, value: Number) -> Number:
        """Returns the sum of the two, without a gradient."""
        if isinstance(value, torch.Tensor):
            value = value.item() if value.is_cpu else value.detach().to(self._dtype)
        return total + value if isinstance(total, torch.Tensor) or total else value

    def on_device(self, value: Number) -> torch.Tensor:
        """Returns the scalar as a tensor on the device."""
        return value if isinstance(value, torch.Tensor) else self._device.constant(value, self._dtype)

    def vector(self, *values: Any) -> Vector:
        """Returns scalars that have come from `plus` as one vector, which no later step changes."""
        if self._device.is_host:
            return values
        return torch.stack([self.on_device(value) for value in values])
