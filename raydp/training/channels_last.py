"""Puts convolutions in the `channels_last` memory format, for a model that works in it."""

import copy
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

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

    def outputs_of(candidate: nn.Module) -> torch.Tensor:
        # Each pass has an autocast block of its own, as a block keeps its first casts of the weights.
        with workload.evaluating(candidate), workload.device.autocast(workload.settings.precision):
            result = workload.batch_loss(candidate, example.map(torch.clone))
            if workload.score:
                workload.score(result.outputs, result.targets)
        outputs = result.loss_sum if result.outputs is None else result.outputs
        return torch.cat([leaf.detach().flatten().float() for leaf in tree_leaves(outputs) if torch.is_tensor(leaf)])

    try:
        candidate = copy.deepcopy(model)
        before, after = outputs_of(candidate), outputs_of(to_channels_last(candidate))
        workload.batch_loss(candidate, example.map(torch.clone)).loss_sum.backward()
        return bool((after - before).norm() <= 0.05 * before.norm())
    except Exception:  # an error with another cause shows again in the first step
        return False
