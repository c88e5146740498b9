"""Trial runs on a few samples, which find out what reading a user's code cannot."""

import copy
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from raydp.training.data import Batch
from raydp.training.metrics import weighted
from raydp.workloads.workload import BatchFunction


def convolution_weights(model: nn.Module) -> list[nn.Parameter]:
    layers = (module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d))
    return [parameter for layer in layers for parameter in layer.parameters() if parameter.dim() == 4]


def to_channels_last(model: nn.Module) -> nn.Module:
    for weight in convolution_weights(model):
        weight.data = weight.data.to(memory_format=torch.channels_last)
    return model


def survives_channels_last(
    model: nn.Module, batch: Batch, samples: int, loss: BatchFunction, score: BatchFunction | None
) -> bool:
    """Code that calls `.view()` on a convolution's output breaks in that layout."""

    def run(candidate: nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, targets = tree_map_only(torch.Tensor, torch.clone, batch)
        outputs = candidate(inputs)
        if score and not candidate.training:
            with torch.no_grad():
                score(outputs, targets)
        flat = torch.cat([leaf.flatten().float() for leaf in tree_leaves(outputs) if torch.is_tensor(leaf)])
        return flat, weighted(loss(outputs, targets), samples)[0]

    try:
        candidate = copy.deepcopy(model).eval()
        with torch.no_grad():
            before, after = run(candidate)[0], run(to_channels_last(candidate))[0]
        run(candidate.train())[1].backward()
        return bool((after - before).norm() <= 0.05 * before.norm())
    except Exception:  # a fault that is not the layout's shows again in the first step
        return False


@torch.no_grad()
def adds_up(measure: BatchFunction, outputs: Any, targets: Any, samples: int) -> bool:
    """False if a loss or score of the whole batch is plainly not that of its parts combined."""
    if samples < 2 or any(
        not torch.is_tensor(leaf) or leaf.shape[:1] != (samples,) for leaf in tree_leaves((outputs, targets))
    ):
        return True

    def of(rows: slice) -> torch.Tensor:
        part = tree_map_only(torch.Tensor, lambda tensor: tensor[rows].clone(), (outputs, targets))
        return torch.tensor([*map(float, weighted(measure(*part), len(range(samples)[rows])))], dtype=torch.float64)

    cut = max(1, samples // 3)
    try:
        whole, parts = of(slice(None)), of(slice(cut)) + of(slice(cut, None))
    except Exception:  # it shows again in training, with its traceback
        return True
    return not (whole[0] / whole[1] - parts[0] / parts[1]).abs() > 1e-3 * (whole[0] / whole[1]).abs() + 1e-5
