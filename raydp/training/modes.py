"""Switches a model between training and evaluation, without undoing the modes that its author chose."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from raydp.training.pretrained import is_pretrained


def left_in_eval_mode(model: nn.Module) -> list[str]:
    """Returns the names of the outermost submodules that are in eval mode inside a model that is not."""
    if not model.training:
        return []
    names: list[str] = []
    for name, child in model.named_children():
        names += [f"{name}.{inner}" for inner in left_in_eval_mode(child)] if child.training else [name]
    return names


def start_training(model: nn.Module) -> nn.Module:
    """Puts a new model in training mode, and returns it. A submodule that was left in eval mode stays so.

    A model that is wholly in eval mode, as `from_pretrained` returns one, was not frozen on purpose. Nor was such a
    model inside another, if it has parameters to train.
    """
    for module in model.modules():
        if is_pretrained(module) and not module.training and any(each.requires_grad for each in module.parameters()):
            module.train()
    frozen = [module for module in model.modules() if model.training and not module.training]
    model.train()  # which a model may override, to freeze parts of itself
    for module in frozen:
        module.training = False
    return model


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval mode, and afterwards gives each submodule the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)
        for module, training in modes:
            module.training = training
