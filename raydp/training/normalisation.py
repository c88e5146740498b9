"""Keeps the buffers of normalisation layers right, as the allreduce of gradients does not carry them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from raydp.collectives.protocol import Collective


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """Returns the layers that normalise with the statistics of whatever batch they are given."""
    layers = (module for module in model.modules() if isinstance(module, _BatchNorm))
    return [layer for layer in layers if layer.training or layer.running_mean is None]


def running_statistics(model: nn.Module) -> list[torch.Tensor]:
    """Returns the buffers of the model's BatchNorm and InstanceNorm layers."""
    return [buffer for layer in model.modules() if isinstance(layer, _NormBase) for buffer in layer.buffers(False)]


def _singular_vectors(model: nn.Module) -> list[torch.Tensor]:
    """Returns the buffers that spectral normalisation moves on at each forward pass, in either of PyTorch's forms."""
    vectors = [each for layer in model.modules() if isinstance(layer, _SpectralNorm) for each in layer.buffers(False)]
    for layer in model.modules():
        hooks = (hook for hook in layer._forward_pre_hooks.values() if isinstance(hook, SpectralNorm))
        vectors += [layer.get_buffer(f"{hook.name}_{side}") for hook in hooks for side in "uv"]
    return vectors


@contextmanager
def lone_sample_rule(model: nn.Module) -> Iterator[None]:
    """Makes a layer use its running statistics when it gets one value per channel, which has no variance."""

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
    """Makes running statistics and spectral norms the same for any device count, when `micro_batch` is set.

    Every micro-batch starts from the statistics that the step began with. At the end of the step their changes are
    averaged by sample count, so the step counts as one batch.
    """

    def __init__(self, model: nn.Module, collective: Collective, enabled: bool) -> None:
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for buffer in (*running_statistics(model), *_singular_vectors(model)) if enabled else ():
            by_dtype.setdefault(buffer.dtype, []).append(buffer)
        self._groups = list(by_dtype.values())  # each is handled as one flat tensor, which takes few kernels
        self._collective = collective
        self._starts: list[torch.Tensor] = []
        self._changes: list[torch.Tensor] = []

    def begin_step(self) -> None:
        """Remembers the statistics as they are now."""
        self._starts = [_flat(buffers) for buffers in self._groups]
        self._changes = [
            torch.zeros_like(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in self._starts
        ]

    def end_micro_batch(self, fraction: float) -> None:
        """Notes the change made by a micro-batch that is `fraction` of the global batch, and undoes it."""
        for buffers, start, change in zip(self._groups, self._starts, self._changes, strict=True):
            change.add_(_flat(buffers) - start, alpha=fraction)
            _fill(buffers, start)

    def end_step(self) -> None:
        """Sums the changes over all replicas, and applies them."""
        if not self._groups:
            return
        flat = torch.cat(self._changes)
        self._collective.allreduce(flat)
        changes = flat.split([len(start) for start in self._starts])
        for buffers, start, change in zip(self._groups, self._starts, changes, strict=True):
            _fill(buffers, start + (change if start.is_floating_point() else change > 0).to(start.dtype))


def _flat(buffers: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([buffer.reshape(-1) for buffer in buffers])


def _fill(buffers: list[torch.Tensor], flat: torch.Tensor) -> None:
    parts = flat.split([buffer.numel() for buffer in buffers])
    torch._foreach_copy_(buffers, [part.view(buffer.shape) for part, buffer in zip(parts, buffers, strict=True)])
