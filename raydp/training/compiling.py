"""Applies `torch.compile` to a trial's model, with CUDA graphs where they can be replayed."""

import torch
from torch import nn

from raydp.training.loaded_workload import LoadedWorkload, Model


def uses_graphs(workload: LoadedWorkload) -> bool:
    """Returns whether the trial's forward and backward passes are each recorded once, and replayed with one launch.

    A graph is for one shape, and a collate function may give each batch another. A replay also overwrites the last
    one's gradients, to which a second micro-batch would have to be added.
    """
    settings = workload.settings
    repeats = workload.definition.collate is None and settings.micro_batch is None
    return settings.compile and workload.device.has_graphs and repeats


def compiled(model: nn.Module, workload: LoadedWorkload) -> Model:
    """Returns the compiled form of the model, for training."""
    torch.compiler.reset()  # earlier trials would use up the limit on recompiles, and this one would run eagerly
    return torch.compile(model, dynamic=False, mode="reduce-overhead" if uses_graphs(workload) else None)
