"""A workload made ready on one device. It outlives a trial, so the next one starts with its data in place."""

import copy
import random
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map_only

from raydp.errors import InputError
from raydp.settings import Precision, Settings
from raydp.training.devices import Device
from raydp.training.feeds import Batch, open_feed
from raydp.workloads.workload import Measure, Workload


class Task:
    def __init__(self, workload: Workload, device: Device, workers: int | None = None) -> None:
        self.workload, self.device = workload, device
        workers = max(1, device.threads - 1) if workers is None else workers
        datasets = {"train": workload.train, "test": workload.test, "validation": workload.validation}
        self.feeds = {
            name: open_feed(dataset, workload.collate, device, workers)
            for name, dataset in datasets.items()
            if dataset is not None
        }
        self._survives_channels_last: bool | None = None
        self._parameters_made = weakref.WeakValueDictionary[int, torch.Tensor]()

    def seed(self, seed: int) -> None:
        self.device.seed(seed)
        np.random.seed(seed ^ 0x5BD1E995)
        random.seed(seed)

    def prepare(self, batch: Batch, precision: Precision, *, training: bool) -> Batch:
        """A batch as the model and the loss take it."""
        inputs, targets = batch
        if training and self.workload.augment:
            inputs = self.workload.augment(inputs)
        if self.workload.transform:
            inputs = self.workload.transform(inputs)
        if precision == "fp64":
            inputs, targets = _each_tensor(_double, (inputs, targets))
        if self.device.lazy:
            inputs, targets = _each_tensor(lambda tensor: tensor.to(self.device.target), (inputs, targets))
        return inputs, targets

    def example(self, samples: int, precision: Precision = "fp32") -> Batch:
        """The first few training samples, prepared as for evaluation."""
        feed = self.feeds["train"]
        count = min(samples, feed.samples)
        (batch,) = feed.batches(torch.arange(count), [range(count)], 0)
        return self.prepare(batch, precision, training=False)

    def measure(self, function: Measure, precision: Precision) -> Measure:
        """The loss or the score, with any tensors that it holds moved to the device."""
        return self._placed(copy.deepcopy(function), precision) if isinstance(function, nn.Module) else function

    def uses_channels_last(self, settings: Settings, model: nn.Module) -> bool:
        if not self.device.prefers_channels_last(settings.precision) or not _convolutions(model):
            return False
        if self._survives_channels_last is None:
            self._survives_channels_last = self._try_channels_last(model, settings)
        return self._survives_channels_last

    def new_model(self, settings: Settings) -> nn.Module:
        self.seed(settings.seed)
        model = self.workload.model()
        if not isinstance(model, nn.Module):
            raise InputError(f"Workload: model() returned {type(model).__name__}, not an nn.Module.")
        for parameter in model.parameters():
            if parameter.requires_grad and id(parameter) in self._parameters_made:
                raise InputError(
                    "Workload: model() returned parameters that it had returned before, so a trial would "
                    "start where the last one ended. Build the module inside it, or return copy.deepcopy(net)."
                )
        self._parameters_made.update((id(parameter), parameter) for parameter in model.parameters())
        if any(map(is_lazy, model.parameters())):
            with torch.no_grad():
                model.eval()(_each_tensor(torch.Tensor.cpu, self.example(2)[0]))
        model = self._placed(model, settings.precision)
        if self.uses_channels_last(settings, model):
            _to_channels_last(model)
        return model.train()

    def _placed(self, module: nn.Module, precision: Precision) -> nn.Module:
        owners = [
            (owner, name, value) for owner in module.modules() for name, value in owner.named_parameters(recurse=False)
        ]
        module = (module.double() if precision == "fp64" else module).to(self.device.target)
        moved: dict[int, Any] = {}
        for owner, name, value in owners:  # moving to XLA makes new parameters, which unties tied ones
            setattr(owner, name, moved.setdefault(id(value), getattr(owner, name)))
        return module

    def _try_channels_last(self, model: nn.Module, settings: Settings) -> bool:
        """A model that calls `.view()` on a convolution's output breaks in that layout."""
        try:
            inputs, _ = self.example(2, settings.precision)
            plain = copy.deepcopy(model).eval()
            outputs = []
            for candidate in (plain, _to_channels_last(copy.deepcopy(plain))):
                self.seed(0)
                with self.device.autocast(settings.precision):
                    leaves = tree_leaves(candidate(_each_tensor(torch.clone, inputs)))
                outputs.append(torch.cat([leaf.flatten().float() for leaf in leaves if torch.is_tensor(leaf)]))
            outputs[1].sum().backward()
            return bool((outputs[1] - outputs[0]).norm() <= 0.05 * outputs[0].norm())
        except Exception:  # any fault that is not the layout's will show again in the first step
            return False

    def end_trial(self) -> None:
        for feed in self.feeds.values():
            feed.close()


def _each_tensor(function: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> Any:
    return tree_map_only(torch.Tensor, function, nested)


def _double(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _convolutions(model: nn.Module) -> list[nn.Parameter]:
    layers = (module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d))
    return [parameter for layer in layers for parameter in layer.parameters() if parameter.dim() == 4]


def _to_channels_last(model: nn.Module) -> nn.Module:
    for weight in _convolutions(model):
        weight.data = weight.data.to(memory_format=torch.channels_last)
    return model
