"""Makes the job's optimizer, and gives its learning rate at each step."""

import math

import torch
from torch import nn

from raydp.core.errors import InputError
from raydp.core.settings import Settings
from raydp.training.loaded_workload import LoadedWorkload

_OWN_OPTIMIZER_SETTINGS = ("optimizer", "momentum", "nesterov", "weight_decay")


def make_optimizer(model: nn.Module, workload: LoadedWorkload) -> torch.optim.Optimizer:
    """Returns the workload's own optimizer if it has one, or else the one that the settings name."""
    settings, lr, device = workload.settings, workload.settings.effective_lr, workload.device
    if workload.definition.optimizer:
        for name in _OWN_OPTIMIZER_SETTINGS:
            if getattr(settings, name) != getattr(Settings, name):
                raise InputError(f"{name}: has no effect, as the workload makes its own optimizer. Pass it in args.")
        own = workload.definition.optimizer(model, lr)
        if isinstance(own, torch.optim.SparseAdam | torch.optim.LBFGS):
            raise InputError(f"Workload: {type(own).__name__} cannot be used: a step has one dense gradient. Try Adam.")
        return own
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    fused = device.fused_optimizers and all(parameter.is_floating_point() for parameter in parameters)
    if settings.optimizer == "sgd":
        # Fused SGD makes all momentum buffers at once, and so fails when a parameter first gets a gradient
        # later than the others. For the same reason it is wrong after a step that loss scaling skipped.
        return torch.optim.SGD(
            parameters,
            lr,
            momentum=settings.momentum,
            nesterov=settings.nesterov,
            weight_decay=settings.weight_decay,
            fused=(fused and not settings.momentum) or None,
        )
    kind = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
    # Without `capturable`, Adam bakes its step count into XLA's graph.
    return kind(parameters, lr, weight_decay=settings.weight_decay, fused=fused or None, capturable=device.lazy)


def rate_factor(settings: Settings, step: int, steps_per_epoch: int) -> float:
    """Returns the learning rate at `step` as a fraction of its peak.

    The schedule spans all epochs. `max_steps` cuts it short, and does not compress it.
    """
    total = settings.epochs * steps_per_epoch
    warmup = round(settings.warmup_epochs * steps_per_epoch)
    if step < warmup:
        return (step + 1) / warmup
    if settings.schedule == "cosine":
        return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    if settings.schedule == "step":
        return 0.1 ** ((step >= total / 2) + (step >= total * 3 / 4))
    return 1.0
