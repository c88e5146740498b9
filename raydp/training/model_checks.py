"""Runs a model on a few samples, to find out what reading the user's code cannot."""

import copy
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from raydp.training.devices import HALF
from raydp.training.metrics import weighted
from raydp.workloads.workload import BatchFunction

if TYPE_CHECKING:
    from raydp.training.loaded_workload import LoadedWorkload


def conv_weights(model: nn.Module) -> list[nn.Parameter]:
    """Returns the weights of the model's 2D convolutions."""
    layers = (module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d))
    return [parameter for layer in layers for parameter in layer.parameters() if parameter.dim() == 4]


def to_channels_last(model: nn.Module) -> nn.Module:
    """Changes the memory format of those weights in place, and returns the model."""
    for weight in conv_weights(model):
        weight.data = weight.data.to(memory_format=torch.channels_last)
    return model


def survives_channels_last(workload: "LoadedWorkload", model: nn.Module) -> bool:
    """Returns whether the model works in `channels_last`, where `.view()` on a convolution's output fails."""
    example = workload.example(2)

    @torch.no_grad()
    def outputs_of(candidate: nn.Module) -> torch.Tensor:
        outputs = workload.batch_loss(candidate, batch := example.map(torch.clone)).outputs
        if workload.score:
            workload.score(outputs, batch.targets)
        return torch.cat([leaf.flatten().float() for leaf in tree_leaves(outputs) if torch.is_tensor(leaf)])

    try:
        with workload.device.autocast(workload.settings.precision):
            candidate = copy.deepcopy(model).eval()
            before, after = outputs_of(candidate), outputs_of(to_channels_last(candidate))
            workload.batch_loss(candidate.train(), example.map(torch.clone)).loss_sum.backward()
        return bool((after - before).norm() <= 0.05 * before.norm())
    except Exception:  # an error with another cause shows again in the first step
        return False


def loss_adds_up(workload: "LoadedWorkload", model: nn.Module) -> bool:
    """Returns False if the loss of a whole batch is plainly not that of its parts combined."""
    return _adds_up(workload, model, workload.loss)


def score_adds_up(workload: "LoadedWorkload", model: nn.Module) -> bool:
    """Returns False if the score of a whole batch is plainly not that of its parts combined."""
    return workload.score is None or _adds_up(workload, model, workload.score)


@torch.no_grad()
def _adds_up(workload: "LoadedWorkload", model: nn.Module, function: BatchFunction) -> bool:
    """Applies `function` to a few samples, whole and in two parts, and returns False if the results differ."""
    settings = workload.settings
    batch = workload.example(min(max(2, settings.micro_batch or settings.global_batch // settings.devices), 16))
    with workload.device.autocast(settings.precision):
        outputs = workload.forward(model.eval(), batch)
    model.train()
    outputs = tree_map_only(torch.Tensor, lambda each: each.float() if each.dtype in HALF.values() else each, outputs)
    leaves = tree_leaves((outputs, batch.targets))
    if batch.size < 2 or any(not torch.is_tensor(leaf) or leaf.shape[:1] != (batch.size,) for leaf in leaves):
        return True

    def sum_and_weight(start: int, stop: int) -> torch.Tensor:
        part = tree_map_only(torch.Tensor, lambda tensor: tensor[start:stop].clone(), (outputs, batch.targets))
        return torch.tensor([*map(float, weighted(function(*part), stop - start))], dtype=torch.float64)

    cut = max(1, batch.size // 3)
    try:
        whole, parts = sum_and_weight(0, batch.size), sum_and_weight(0, cut) + sum_and_weight(cut, batch.size)
    except Exception:  # the error shows again in training, with its traceback
        return True
    return not (whole[0] / whole[1] - parts[0] / parts[1]).abs() > 1e-3 * (whole[0] / whole[1]).abs() + 1e-5
