"""A workload made ready on one device. It outlives a trial, so the next one starts with its data in place."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from raydp.core.errors import InputError
from raydp.core.settings import Precision, Settings
from raydp.training.batches import seed_numpy_and_random
from raydp.training.data import Batch, open_loader
from raydp.training.devices import HALF, Device
from raydp.training.model_checks import adds_up, convolution_weights, survives_channels_last, to_channels_last
from raydp.workloads.workload import BatchFunction, Workload


class LoadedWorkload:
    def __init__(self, workload: Workload, device: Device, workers: int | None = None) -> None:
        self.workload, self.device = workload, device
        workers = max(1, device.threads - 1) if workers is None else workers
        datasets = {"train": workload.train, "test": workload.test, "validation": workload.validation}
        self.feeds = {
            name: open_loader(dataset, workload.collate, device, workers)
            for name, dataset in datasets.items()
            if dataset is not None
        }
        self._survives_channels_last: bool | None = None
        self._not_additive: frozenset[str] | None = None
        self._handed_out = weakref.WeakValueDictionary[int, Any]()
        for step in (workload.augment, workload.transform):
            if isinstance(step, nn.Module):
                step.to(device.data_target)

    def seed(self, seed: int) -> None:
        self.device.seed(seed)
        seed_numpy_and_random(seed)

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

    def measure(self, function: BatchFunction, precision: Precision) -> BatchFunction:
        """The loss or the score, with any tensors that it holds moved to the device."""
        return self._placed(copy.deepcopy(function), precision) if isinstance(function, nn.Module) else function

    def fresh_model(self, settings: Settings) -> nn.Module:
        """On the host, and sharing no memory with the workload or with an earlier trial."""
        self.seed(settings.seed)
        model = self.workload.model()
        if not isinstance(model, nn.Module):
            raise InputError(f"Workload: model() returned {type(model).__name__}, not an nn.Module.")
        stateful = [*model.parameters(), *(module for module in model.modules() if any(module._buffers))]
        if any(id(each) in self._handed_out for each in stateful):
            raise InputError(
                "Workload: model() returned layers that it had returned before, so a trial would start "
                "where the last one ended. Build them inside it, or use copy.deepcopy(net)."
            )
        self._handed_out.update((id(each), each) for each in stateful)
        if any(map(is_lazy, model.parameters())):
            with torch.no_grad():
                model.eval()(_each_tensor(torch.Tensor.cpu, self.example(2)[0]))
        for parameter in model.parameters():  # nn.Parameter(tensor) would train the workload's own tensor
            parameter.data = parameter.data.clone()
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.clone())
        return model

    def new_model(self, settings: Settings) -> nn.Module:
        """On the device, in the layout that is fastest there."""
        model = self._placed(self.fresh_model(settings), settings.precision)
        if self.uses_channels_last(settings, model):
            to_channels_last(model)
        return model.train()

    def uses_channels_last(self, settings: Settings, model: nn.Module) -> bool:
        precision = settings.precision
        if not self.device.prefers_channels_last(precision) or not convolution_weights(model):
            return False
        if self._survives_channels_last is None:
            samples, score = min(2, self.feeds["train"].samples), self.workload.score
            measures = self.measure(self.workload.loss, precision), self.measure(score, precision) if score else None
            with self.device.autocast(precision):
                self._survives_channels_last = survives_channels_last(model, self.example(2), samples, *measures)
        return self._survives_channels_last

    def not_additive(self, settings: Settings, model: nn.Module) -> frozenset[str]:
        """Which of `loss` and `score` depend on how a batch is cut, as a sum or a root mean square does."""
        if self._not_additive is None:
            piece = settings.micro_batch or settings.global_batch // settings.devices
            samples = min(max(2, piece), 16, self.feeds["train"].samples)
            inputs, targets = self.example(samples, settings.precision)
            with torch.no_grad(), self.device.autocast(settings.precision):
                outputs = model.eval()(inputs)
            model.train()
            outputs = _each_tensor(lambda each: each.float() if each.dtype in HALF.values() else each, outputs)
            self._not_additive = frozenset(
                name
                for name, measure in (("loss", self.workload.loss), ("score", self.workload.score))
                if measure and not adds_up(self.measure(measure, settings.precision), outputs, targets, samples)
            )
        return self._not_additive

    def _placed(self, module: nn.Module, precision: Precision) -> nn.Module:
        owners = [
            (owner, name, value) for owner in module.modules() for name, value in owner.named_parameters(recurse=False)
        ]
        module = (module.double() if precision == "fp64" else module).to(self.device.target)
        moved: dict[int, Any] = {}
        for owner, name, value in owners:  # moving to XLA makes new parameters, which unties tied ones
            setattr(owner, name, moved.setdefault(id(value), getattr(owner, name)))
        return module

    def end_trial(self) -> None:
        for feed in self.feeds.values():
            feed.close()


def _each_tensor(function: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> Any:
    return tree_map_only(torch.Tensor, function, nested)


def _double(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
