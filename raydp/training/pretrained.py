"""Keeps a pretrained model in memory, so that a replica's trials and checks do not each read it from disk."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn


def is_pretrained(module: nn.Module) -> bool:
    """Returns whether a module is of the kind that Hugging Face's libraries load with `from_pretrained`."""
    return hasattr(module, "save_pretrained")


class ModelMaker:
    """Calls a workload's `model()`. If that has a pretrained part, it is called once for each seed, and then copied.

    A new head's weights depend on the seed. The tensors that do not are kept only once.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._kept: dict[int, nn.Module] = {}

    def make(self, seed: int) -> Any:
        """Returns a new model. The caller has set the generators to `seed`."""
        if seed not in self._kept:
            model = self._make()
            if not (isinstance(model, nn.Module) and any(map(is_pretrained, model.modules())) and _can_copy(model)):
                return model
            if not self._share_equal_tensors(model):  # it starts from scratch, so each seed would take a whole copy
                self._kept.clear()
            self._kept[seed] = model
        duplicate = copy.deepcopy(self._kept[seed])
        for new, old in zip(duplicate.parameters(), self._kept[seed].parameters(), strict=True):
            vars(new).update(vars(old))  # marks such as `_no_weight_decay`, which a copy loses
        return duplicate

    def _share_equal_tensors(self, model: nn.Module) -> bool:
        """Makes parameters share the memory of an earlier seed's equal ones. Returns whether most of them do."""
        earlier, shared = dict(next(iter(self._kept.values()), nn.Module()).named_parameters()), 0
        for name, parameter in model.named_parameters():
            if name in earlier and earlier[name].dtype == parameter.dtype and torch.equal(earlier[name], parameter):
                parameter.data, shared = earlier[name].data, shared + parameter.nbytes
        return 2 * shared > sum(parameter.nbytes for parameter in model.parameters())


def _can_copy(model: nn.Module) -> bool:
    """Returns whether a copy would be a model of its own. A closure, as a hook may be, would keep to the original."""
    if any(getattr(each, "__closure__", None) and not hasattr(each, "__self__") for each in _attachments(model)):
        return False
    try:
        copy.deepcopy(model, {id(each): each for each in model.parameters()})
    except Exception:  # it holds something such as an open file
        return False
    return not any(each._backward_hooks or nn.parameter.is_lazy(each) for each in model.parameters())


def _attachments(model: nn.Module) -> Iterator[Any]:
    """Yields the attributes of the model's modules, and the items of those that are dicts, as the hooks are."""
    for value in itertools.chain.from_iterable(vars(module).values() for module in model.modules()):
        yield from value.values() if isinstance(value, dict) else [value]
