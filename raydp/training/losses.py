"""Handles a loss that is one of PyTorch's own class losses, or a module with parameters."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from raydp.workloads.workload import BatchFunction

_CLASS_LOSSES: dict[Any, type[nn.CrossEntropyLoss | nn.NLLLoss]] = {
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
}


class ClassLoss(nn.Module):
    """PyTorch's mean cross-entropy or NLL as `(sum, weight)`, with the denominator that PyTorch would use.

    With `weight` or `ignore_index`, that is not the number of samples, so the replicas' means cannot be averaged.
    """

    def __init__(self, loss: nn.CrossEntropyLoss | nn.NLLLoss, may_have_label: Callable[[int], bool]) -> None:
        super().__init__()
        self._counts_all = loss.weight is None and not may_have_label(loss.ignore_index)  # so no kernel has to count
        self.loss = copy.copy(loss)  # a score may use the original
        self.loss.reduction = "sum"

    def forward(self, outputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Returns the summed loss, and the total weight of the targets that count."""
        total = self.loss(outputs, targets)
        if targets.is_floating_point():  # class probabilities, for which PyTorch divides by the number of rows
            return total, targets.numel() // targets.shape[1]
        if self._counts_all:
            return total, targets.numel()
        counted = (labels := targets.long()) != self.loss.ignore_index
        return total, (counted if self.loss.weight is None else self.loss.weight[labels * counted] * counted).sum()

    __call__ = forward  # skips `Module.__call__`, which costs 1% of a tiny step


def exact(function: BatchFunction, may_have_label: Callable[[int], bool]) -> BatchFunction:
    """Returns a `ClassLoss` in place of PyTorch's own mean class loss, and any other function as it is."""
    plain = function if isinstance(function, functools.partial) else functools.partial(function)
    module = next((kind(**plain.keywords) for own, kind in _CLASS_LOSSES.items() if plain.func is own), function)
    is_pytorchs = any(type(module) is kind for kind in _CLASS_LOSSES.values())  # a subclass may compute anything
    if is_pytorchs and isinstance(module, nn.CrossEntropyLoss | nn.NLLLoss) and module.reduction == "mean":
        return ClassLoss(module, may_have_label)
    return function


def trained_parameters(loss: nn.Module) -> list[nn.Parameter]:
    """Returns the parameters of a loss to train. Those of a network in eval mode, such as a teacher, are left out."""
    own = (parameter for module in loss.modules() if module.training for parameter in module.parameters(recurse=False))
    return [parameter for parameter in dict.fromkeys(own) if parameter.requires_grad]


class IgnoredLabels(torch.overrides.TorchFunctionMode):
    """Notes each `ignore_index` that is passed to one of PyTorch's functions inside the block."""

    def __init__(self) -> None:
        super().__init__()
        self.labels: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and isinstance(kwargs.get("ignore_index"), int):
            self.labels.add(kwargs["ignore_index"])
        return function(*args, **kwargs or {})


@contextmanager
def lending_tensors(duplicate: nn.Module, original: nn.Module) -> Iterator[None]:
    """Gives `original` the parameters and buffers of its `duplicate`, inside the block.

    A trial trains a copy of the loss, but the workload's `score` and `optimizer` functions refer to the original.
    """
    pairs = list(zip(duplicate.modules(), original.modules(), strict=True))
    own = [(module._parameters, module._buffers) for _, module in pairs]
    for lender, module in pairs:
        module._parameters, module._buffers = lender._parameters, lender._buffers
    try:
        yield
    finally:
        for (_, module), (parameters, buffers) in zip(pairs, own, strict=True):
            module._parameters, module._buffers = parameters, buffers
