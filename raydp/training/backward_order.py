"""Finds the order in which backward finishes a model's gradients, so that they can be sent in that order."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from raydp.collectives.protocol import Collective, gather


def parameters_behind(loss: torch.Tensor) -> list[nn.Parameter]:
    """Returns the parameters in the loss's autograd graph, in the order in which backward would finish them.

    Autograd runs the operations from the last to the first, so a gradient is whole at the parameter's first use.
    """
    first_use = dict[nn.Parameter, int]()
    for node in _operations(loss):
        for earlier, _ in node.next_functions:
            if isinstance(leaf := getattr(earlier, "variable", None), nn.Parameter):
                first_use[leaf] = min(node._sequence_nr(), first_use.get(leaf, sys.maxsize))
    return sorted(first_use, key=first_use.__getitem__, reverse=True)


def hides_layers(loss: torch.Tensor) -> bool:
    """Returns whether some layers are missing from the loss's graph, as those under a reentrant checkpoint are."""
    return any(node.name() == "CheckpointFunctionBackward" for node in _operations(loss))


def in_backward_order(modules: nn.Module, names: Sequence[str], collective: Collective) -> list[nn.Parameter]:
    """Returns the parameters to train, in the order of rank 0's `names`. Any others follow, the last defined first."""
    turn_of = {name: turn for turn, name in enumerate(names)}
    named = list(modules.named_parameters())[::-1]
    turns = gather(collective, [turn_of.get(name, len(names)) for name, _ in named])[0].tolist()
    in_order = sorted(zip(turns, named, strict=True), key=lambda each: each[0])
    return [parameter for _, (_, parameter) in in_order if parameter.requires_grad]


def _operations(loss: torch.Tensor) -> Iterator[Any]:
    pending: list[Any] = [loss.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node
