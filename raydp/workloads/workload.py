"""Defines `Workload`, which describes what to train. Users' models and the built-in ones both use it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from raydp.core.errors import InputError

BatchFunction = Callable[[Any, Any], torch.Tensor | tuple[torch.Tensor, torch.Tensor | float]]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A model, its data and its loss.

    Attributes:
        model: A function that returns a new `nn.Module`. The module is called as `model(input)`.
        train, test, validation: Map-style data sets of `(input, target)`. Either may be nested tuples or dicts.
        loss: `loss(output, target)` returns the batch's mean, one value per sample, or `(sum, weight)`.
        score: A function of the same form as `loss`, which is used in place of accuracy.
        higher_is_better: Whether a higher `score` is a better one.
        collate: A function that turns a list of samples into `(input, target)`.
        augment: A function that changes a batch of inputs on the device, in training only.
        transform: A function that changes a batch of inputs on the device, after `augment`, in evaluation too.
        optimizer: `optimizer(model, lr)` returns the optimizer to use in place of the job's.
    """

    model: Callable[[], nn.Module]
    train: Any
    test: Any
    loss: BatchFunction
    validation: Any = None
    score: BatchFunction | None = None
    higher_is_better: bool = True
    collate: Callable[[list[Any]], tuple[Any, Any]] | None = None
    augment: Callable[[Any], Any] | None = None
    transform: Callable[[Any], Any] | None = None
    optimizer: Callable[[nn.Module, float], torch.optim.Optimizer] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise InputError("Workload: model must make a fresh module for each trial: model=lambda: Net().")
        if isinstance(self.loss, type):
            raise InputError(f"Workload: loss is a class. Pass an instance: loss={self.loss.__name__}().")
        for name in ("loss", "score", "collate", "augment", "transform", "optimizer"):
            member = getattr(self, name)
            if not callable(member) and (member is not None or name == "loss"):
                raise InputError(f"Workload: {name} must be a function, not {type(member).__name__}.")
        if not self.higher_is_better and self.score is None:
            raise InputError("Workload: higher_is_better describes score, and there is no score.")
        for name in ("train", "test", "validation"):
            if (dataset := getattr(self, name)) is not None or name != "validation":
                _check_dataset(name, dataset)


def _check_dataset(name: str, dataset: Any) -> None:
    if isinstance(dataset, DataLoader):
        raise InputError(f"Workload: {name} is a DataLoader. Pass its .dataset: raydp makes the batches.")
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexable or isinstance(dataset, IterableDataset | torch.Tensor | Mapping | str):
        expected = "a map-style data set of (input, target), such as TensorDataset(inputs, targets)"
        raise InputError(f"Workload: {name} must be {expected}, not {type(dataset).__name__}.")
    if len(dataset) == 0:
        raise InputError(f"Workload: {name} has no samples.")
