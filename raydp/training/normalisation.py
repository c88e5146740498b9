"""BatchNorm's running statistics, which gradients do not carry from replica to replica."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from raydp.collectives.protocol import Collective


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """The layers that normalise with the statistics of whatever batch they are given."""
    layers = (module for module in model.modules() if isinstance(module, _BatchNorm))
    return [layer for layer in layers if layer.training or layer.running_mean is None]


@contextmanager
def lone_sample_rule(model: nn.Module) -> Iterator[None]:
    """One value per channel has no variance, so a layer that gets that uses its running statistics."""

    def use_running_statistics(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    layers = [layer for layer in batch_norms(model) if layer.training]
    hooks = [layer.register_forward_pre_hook(use_running_statistics) for layer in layers]
    try:
        yield
    finally:
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            layer.training = True


class PooledStatistics:
    """Makes running statistics the same for any device count, under `micro_batch`.

    Every piece starts from the step's statistics. The step ends with the pieces' results averaged by
    sample count, and counts as one batch.
    """

    def __init__(self, model: nn.Module, collective: Collective, enabled: bool) -> None:
        layers = [module for module in model.modules() if enabled and isinstance(module, _NormBase)]
        self._buffers = [buffer for layer in layers for buffer in layer.buffers(recurse=False)]
        self._collective = collective
        self._start: list[torch.Tensor] = []
        self._change: list[torch.Tensor] = []

    def begin_step(self) -> None:
        self._start = [buffer.clone() for buffer in self._buffers]
        self._change = [torch.zeros_like(buffer, dtype=_dtype_of_change(buffer)) for buffer in self._buffers]

    def end_piece(self, fraction: float) -> None:
        for buffer, start, change in zip(self._buffers, self._start, self._change, strict=True):
            change.add_(buffer - start, alpha=fraction)
            buffer.copy_(start)

    def end_step(self) -> None:
        if not self._buffers:
            return
        flat = torch.cat([change.reshape(-1) for change in self._change])
        self._collective.allreduce(flat)
        for buffer, change in zip(self._buffers, flat.split([each.numel() for each in self._buffers]), strict=True):
            buffer.add_((change if buffer.is_floating_point() else change > 0).view(buffer.shape).to(buffer.dtype))


def _dtype_of_change(buffer: torch.Tensor) -> torch.dtype:
    return torch.promote_types(buffer.dtype, torch.float32)
