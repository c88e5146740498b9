"""Defines `Workload`, which describes what to train. Users' models and the built-in ones both use it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from raydp.core.errors import InputError
from raydp.core.metric import HELD_OUT, stored_name

BatchFunction = Callable[[Any, Any], torch.Tensor | tuple[torch.Tensor, torch.Tensor | float]]
_FUNCTIONS = ("loss", "step", "score", "collate", "augment", "transform", "optimizer", "scheduler")


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A model, its data, and what it is trained and judged by.

    Attributes:
        model: A function that returns a new `nn.Module`.
        train, test, validation: Map-style data sets or `IterableDataset`s. One of the last two may be left out.
        loss: `loss(model(input), target)` returns the batch's mean, one value per sample, or `(sum, weight)`.
            Without it, a batch that is a mapping goes to `model(**batch)`, and the model's own loss is used.
        step: `step(model, batch)` takes the place of both calls. It returns what `loss` would, or a mapping that has
            that as `loss`, and for the metrics `logits` and `labels`.
        metrics: By name, functions of a whole held-out set's outputs and targets, or torchmetrics objects.
        score: A function of the same form as `loss`, which is used in place of accuracy.
        higher_is_better: Whether a higher `score` is a better one.
        collate: A function that turns a list of samples into a batch.
        augment: A function that changes a batch of inputs on the device, in training only.
        transform: A function that changes a batch of inputs on the device, after `augment`, in evaluation too.
        optimizer: `optimizer(model, lr)` returns the optimizer to use in place of the job's.
        scheduler: `scheduler(optimizer, total_steps)` returns the `LRScheduler` to use in place of the job's schedule.
    """

    model: Callable[[], nn.Module]
    train: Any
    test: Any = None
    loss: BatchFunction | None = None
    validation: Any = None
    step: Callable[[Any, Any], Any] | None = None
    metrics: Mapping[str, Any] | None = None
    score: BatchFunction | None = None
    higher_is_better: bool = True
    collate: Callable[[list[Any]], Any] | None = None
    augment: Callable[[Any], Any] | None = None
    transform: Callable[[Any], Any] | None = None
    optimizer: Callable[[nn.Module, float], torch.optim.Optimizer] | None = None
    scheduler: Callable[[torch.optim.Optimizer, int], torch.optim.lr_scheduler.LRScheduler] | None = None

    def __post_init__(self) -> None:
        if problems := [*_function_problems(self), *_metric_problems(self), *_data_problems(self)]:
            raise InputError("\n".join(f"Workload: {problem}" for problem in problems))


def _function_problems(workload: Workload) -> Iterator[str]:
    if isinstance(workload.model, nn.Module) or not callable(workload.model):
        yield "model must make a fresh module for each trial: model=lambda: Net()."
    if isinstance(workload.loss, type):
        yield f"loss is a class. Pass an instance: loss={workload.loss.__name__}()."
    if workload.loss is not None and workload.step is not None:
        yield "step takes the place of loss. Keep one of them."
    for name in _FUNCTIONS:
        if (member := getattr(workload, name)) is not None and not callable(member):
            yield f"{name} must be a function, not {type(member).__name__}."
    if isinstance(workload.optimizer, type) and workload.optimizer.__module__.startswith("torch.optim"):
        name = workload.optimizer.__name__
        yield f"optimizer is called with the model: optimizer=lambda model, lr: {name}(model.parameters(), lr)."
    for name, arguments in (("step", "model, batch"), ("scheduler", "optimizer, total_steps")):
        if not _takes_two(getattr(workload, name)):
            yield f"{name} must take two arguments: {name}({arguments})."
    if not workload.higher_is_better and workload.score is None:
        yield "higher_is_better describes score, and there is no score. For one of the metrics, set it in the job."


def _metric_problems(workload: Workload) -> Iterator[str]:
    if not isinstance(workload.metrics, Mapping | None):
        yield f"metrics must be a dict such as {{'f1': function}}, not {type(workload.metrics).__name__}."
        return
    taken = {"", "loss", "score"}
    for name, metric in (workload.metrics or {}).items():
        if (stored := stored_name(str(name))) in taken or len(stored) > 100:
            yield f"metrics cannot have the name {name!r}, as it is taken, empty or too long."
        if isinstance(metric, type):
            yield f"metrics[{name!r}] is a class. Pass an instance: {metric.__name__}()."
        elif not callable(metric):
            yield f"metrics[{name!r}] must be a function or a torchmetrics object, not {type(metric).__name__}."
        elif not _takes_two(metric):
            yield f"metrics[{name!r}] must take two arguments: the outputs and the targets."
        taken.add(stored)


def _takes_two(function: Any) -> bool:
    """Returns False if the signature of `function` shows that it cannot be called with two arguments."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return True
    try:
        return bool(signature.bind(None, None))
    except TypeError:
        return False


def _data_problems(workload: Workload) -> Iterator[str]:
    held_out = [name for name in HELD_OUT if getattr(workload, name) is not None]
    if not held_out:
        yield "needs a validation set or a test set, on which the trials are judged."
    for name in ("train", *held_out):
        dataset = getattr(workload, name)
        indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, DataLoader):
            yield f"{name} is a DataLoader. Pass its .dataset: raydp makes the batches."
        elif isinstance(dataset, IterableDataset):
            continue
        elif not indexable or isinstance(dataset, torch.Tensor | Mapping | str):
            expected = "a map-style data set, such as TensorDataset(inputs, targets), or an IterableDataset"
            yield f"{name} must be {expected}, not {type(dataset).__name__}."
        elif len(dataset) == 0:
            yield f"{name} has no samples."
