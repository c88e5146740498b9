"""Applies `torch.compile` to a trial's model, with CUDA graphs where they can be replayed."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from raydp.training.loaded_workload import LoadedWorkload, Model


def uses_graphs(workload: LoadedWorkload) -> bool:
    """Returns whether the trial's forward and backward passes are each recorded once, and replayed with one launch.

    A graph is for one shape, and a collate function may give each batch another. A replay also overwrites all that the
    last one computed: the gradients, to which a second micro-batch would have to be added, and what the model has kept.
    """
    settings = workload.settings
    repeats = workload.definition.collate is None and settings.micro_batch is None
    return settings.compile and workload.device.has_graphs and repeats and not _keeps_tensors(workload)


def compiled(model: nn.Module, graphs: bool) -> Model:
    """Returns the compiled form of the model, for training."""
    return torch.compile(model, dynamic=False, mode="reduce-overhead" if graphs else None)


def _keeps_tensors(workload: LoadedWorkload) -> bool:
    """Returns whether a forward pass leaves a new tensor in the model, as a cached table or a running average does."""
    trial = workload.for_trial(workload.settings)
    model = trial.new_model()

    def held() -> dict[int, torch.Tensor]:
        leaves = tree_leaves([vars(module) for module in model.modules()])
        return {id(leaf): leaf for leaf in leaves if torch.is_tensor(leaf)}

    before = held()
    with (
        torch.compiler.set_stance("force_eager"),
        torch.set_grad_enabled(trial.facts.takes_gradients),
        trial.device.autocast(trial.settings.precision),
    ):
        trial.forward(model, trial.example(max(2, trial.settings.forward_batch)))
    return bool(held().keys() - before.keys())
