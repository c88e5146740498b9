"""Makes the job's optimizer, or checks the workload's own."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from raydp.core.errors import InputError
from raydp.core.settings import OPTIMIZER_SETTINGS, Settings
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.losses import trained_parameters

_SCHEDULE_REMEDY = "For a schedule, give the workload a scheduler, or set the job's schedule."


def make_optimizer(model: nn.Module, workload: LoadedWorkload) -> torch.optim.Optimizer:
    """Returns the workload's own optimizer if it has one, or else the one that the settings name.

    The parameters of the loss get a group of their own, unless the workload's optimizer has them already. Those that
    it lacks and that are in eval mode are frozen.
    """
    of_loss = trained_parameters(workload.loss_module)
    if not _trainable(model) + of_loss:
        raise InputError("Workload: the model has no parameters to train.")
    if workload.definition.optimizer:
        optimizer = _own_optimizer(model, workload)
    else:
        optimizer = _named_optimizer(model, _trainable(model) or of_loss, workload)
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for parameter in workload.loss_module.parameters():
        parameter.requires_grad &= id(parameter) in held or id(parameter) in map(id, of_loss)
    if missing := [parameter for parameter in of_loss if id(parameter) not in held]:
        optimizer.add_param_group({"params": missing, "lr": max(_rates(optimizer))})
        if isinstance(optimizer, torch.optim.Adagrad):  # which in older versions of torch makes its state only once
            start = optimizer.defaults["initial_accumulator_value"]
            optimizer.state.update(torch.optim.Adagrad(missing, initial_accumulator_value=start).state)
    if not workload.definition.optimizer:
        _start_momentum_at_zero(optimizer)
    return optimizer


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Any], is_ours: bool) -> None:
    """Restores an optimizer. One that raydp has made stays fused, even if it was not when it was saved."""
    if is_ours:
        groups = [group | {"fused": optimizer.defaults["fused"]} for group in state["param_groups"]]
        state = state | {"param_groups": groups}
    optimizer.load_state_dict(state)
    for parameter, saved in optimizer.state.items():  # fused kernels need the state in the parameter's memory format
        for name, value in saved.items():
            if torch.is_tensor(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
                saved[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    if is_ours:
        _start_momentum_at_zero(optimizer)


def _start_momentum_at_zero(optimizer: torch.optim.Optimizer) -> None:
    """Gives fused SGD the momentum buffers that it lacks. A first step from zero is the same as one from none.

    By itself it makes them all in its first step. It would then fail when a parameter gets its first gradient later
    than the others, and go on from uninitialised memory if loss scaling has skipped that step.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["fused"] and group.get("momentum") else ():
            if optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def own_settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Returns the job's settings that describe an optimizer. Where its groups differ, one is a list."""
    described: dict[str, Any] = {"optimizer": type(optimizer).__name__.lower()}
    for name in ("momentum", "nesterov", "weight_decay"):
        default = getattr(Settings, name)
        values = sorted({type(default)(group.get(name) or default) for group in optimizer.param_groups})
        described[name] = values if len(values) > 1 else values[0]
    return described


def optimizer_notes(optimizer: torch.optim.Optimizer, model: nn.Module, workload: LoadedWorkload) -> Iterator[str]:
    """Yields a note for each way in which the workload's own optimizer does not do what the job seems to say."""
    if not (make := workload.definition.optimizer) or workload.definition.scheduler:  # which has changed the rates
        return
    if any("initial_lr" in group for group in optimizer.param_groups):
        yield f"The scheduler that the workload's optimizer function makes is never stepped. {_SCHEDULE_REMEDY}"
    if (lr := workload.settings.effective_lr) not in _rates(optimizer):
        with workload.with_trained_loss():
            if set(_rates(make(model, 2 * lr))) == set(_rates(optimizer)):
                yield f"The workload's optimizer ignores the lr that it is given, and uses {max(_rates(optimizer)):g}."


def with_fresh_groups(state: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Returns an optimizer's saved `state`, with any groups of `optimizer` that it lacks added as they are now."""
    saved = state["param_groups"]
    return state | {"param_groups": [*saved, *optimizer.state_dict()["param_groups"][len(saved) :]]}


def _own_optimizer(model: nn.Module, workload: LoadedWorkload) -> torch.optim.Optimizer:
    settings = workload.settings
    for name in settings.changed(OPTIMIZER_SETTINGS):
        raise InputError(f"{name}: has no effect, as the workload makes its own optimizer. Pass it in args.")
    assert workload.definition.optimizer
    with workload.with_trained_loss():
        optimizer = workload.definition.optimizer(model, settings.effective_lr)
    if not hasattr(optimizer, "param_groups"):
        found = type(optimizer).__name__
        raise InputError(f"Workload: optimizer() returned {found}, not an optimizer alone. {_SCHEDULE_REMEDY}")
    if isinstance(optimizer, torch.optim.SparseAdam | torch.optim.LBFGS):
        name = type(optimizer).__name__
        raise InputError(f"Workload: {name} cannot be used: a step has one dense gradient. Try Adam.")
    known = set(map(id, (*model.parameters(), *workload.loss_module.parameters())))
    for group in optimizer.param_groups:
        if any(id(parameter) not in known for parameter in group["params"]):
            raise InputError(
                "Workload: optimizer() holds parameters that are neither those of the model that it was given nor "
                "the loss's, so the replicas could not share them. Put them in the model, or in a loss module."
            )
        rate, peak = float(group["lr"]), float(group.get("max_lr", group.get("initial_lr", group["lr"])))
        if not math.isclose(rate, peak):
            raise InputError(
                f"Workload: optimizer() makes a scheduler, which raydp never steps, so the learning rate would stay "
                f"at {rate:g} and not {peak:g}. {_SCHEDULE_REMEDY}"
            )
    if not any(_rates(optimizer)):
        raise InputError("Workload: optimizer() sets every learning rate to 0, so nothing would be learnt.")
    return optimizer


def _named_optimizer(model: nn.Module, trained: list[nn.Parameter], workload: LoadedWorkload) -> torch.optim.Optimizer:
    settings, lr, device = workload.settings, workload.settings.effective_lr, workload.device
    # The loss's parameters join the optimizer later, so they have to suit it too.
    fused = all(each.dtype in device.fused_dtypes for each in (*trained, *_trainable(workload.loss_module))) or None
    spared = set(map(id, _biases_and_norms(model))) if settings.no_decay else set()
    groups: list[dict[str, Any]] = [
        {"params": [each for each in trained if id(each) not in spared]},
        {"params": [each for each in trained if id(each) in spared], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if settings.optimizer == "sgd":
        fused = None if device.is_host else fused  # on a CPU, SGD's plain kernels are the faster ones
        return torch.optim.SGD(
            groups, lr, settings.momentum, nesterov=settings.nesterov, weight_decay=settings.weight_decay, fused=fused
        )
    kind = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
    options: dict[str, Any] = {"betas": tuple(settings.betas)} if settings.betas else {}
    options |= {"eps": settings.eps} if settings.eps else {}
    # Without `capturable`, Adam bakes its step count into XLA's graph.
    return kind(groups, lr, weight_decay=settings.weight_decay, fused=fused, capturable=device.lazy, **options)


def _biases_and_norms(model: nn.Module) -> Iterator[nn.Parameter]:
    """Yields the parameters that `no_decay` spares. Normalisation layers have no common class, so names decide."""
    yield from (parameter for name, parameter in model.named_parameters() if "bias" in name)
    for module in model.modules():
        if "norm" in type(module).__name__.lower():
            yield from module.parameters(recurse=False)


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _rates(optimizer: torch.optim.Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]
