"""Readies a workload on one device. This is the only module that calls the user's model."""

import copy
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from raydp.core.errors import InputError
from raydp.core.settings import Settings
from raydp.training import model_checks
from raydp.training.batches import BatchResult, MicroBatch, seed_numpy_and_random
from raydp.training.data import open_loader
from raydp.training.devices import Device
from raydp.training.metrics import MeanMetric, Metric, accuracy, weighted
from raydp.workloads.workload import BatchFunction, Workload

Model = Callable[..., Any]  # a module, or its compiled form


class LoadedWorkload:
    """A workload with its data in place. It outlives a trial, and each trial works on a view from `for_trial`."""

    settings: Settings
    loss: BatchFunction
    score: BatchFunction | None

    def __init__(self, workload: Workload, device: Device, workers: int | None = None) -> None:
        self.definition, self.device = workload, device
        workers = max(1, device.threads - 1) if workers is None else workers
        datasets = {"train": workload.train, "test": workload.test, "validation": workload.validation}
        self.loaders = {
            split: open_loader(dataset, workload.collate, device, workers)
            for split, dataset in datasets.items()
            if dataset is not None
        }
        self._checked: dict[object, bool] = {}  # the results of `model_checks`, which hold for every trial
        self._handed_out = weakref.WeakValueDictionary[int, Any]()
        for function in (workload.augment, workload.transform):
            if isinstance(function, nn.Module):
                function.to(device.data_target)

    def for_trial(self, settings: Settings) -> Self:
        """Returns a view with the same data, these settings, and its own copy of a loss or score that is a module."""
        view, score = copy.copy(self), self.definition.score
        view.settings = settings
        view.loss, view.score = view._own_copy(self.definition.loss), view._own_copy(score) if score else None
        return view

    def forward(self, model: Model, batch: MicroBatch) -> Any:
        """Returns the model's outputs for a micro-batch."""
        return model(batch.inputs)

    def batch_loss(self, model: Model, batch: MicroBatch, lap: Callable[[str], None] = lambda _: None) -> BatchResult:
        """Returns the summed loss of a micro-batch, with its weight and the outputs. `lap` times the forward pass."""
        with self.device.autocast(self.settings.precision):
            outputs = self.forward(model, batch)
            lap("forward")
            loss_sum, weight = weighted(self.loss(outputs, batch.targets), batch.size)
        return BatchResult(loss_sum=loss_sum, weight=weight, outputs=outputs)

    def metrics(self) -> dict[str, Metric]:
        """Returns new metrics for one held-out set, by name. The last one that has a value judges the trial."""
        loss, score = MeanMetric(lambda _, result: (result.loss_sum, result.weight)), self.score
        if score is None:
            return {"loss": loss, "accuracy": MeanMetric(lambda batch, result: accuracy(result.outputs, batch.targets))}
        scored = MeanMetric(lambda batch, result: weighted(score(result.outputs, batch.targets), batch.size, "score"))
        return {"loss": loss, "score": scored}

    def batches(
        self,
        split: str,
        order: torch.Tensor,
        wanted: Iterable[tuple[range, int]],
        draws: int = 0,
        augment: bool = False,
    ) -> Iterator[MicroBatch]:
        """Yields the samples `order[positions]` for each `(positions, seed)`, with every generator set to that seed.

        `draws` seeds what the data set itself draws at random.
        """
        wanted, ahead = itertools.tee(wanted)  # the loader may prefetch
        pairs = self.loaders[split].batches(order, (positions for positions, _ in ahead), draws)
        for (positions, seed), (inputs, targets) in zip(wanted, pairs, strict=False):
            self._seed(seed)
            yield self._prepare(inputs, targets, len(positions), augment)

    def example(self, samples: int) -> MicroBatch:
        """Returns the first few training samples, prepared as for evaluation."""
        size = min(samples, self.loaders["train"].samples)
        ((inputs, targets),) = self.loaders["train"].batches(torch.arange(size), [range(size)], 0)
        return self._prepare(inputs, targets, size, augment=False)

    def fresh_model(self) -> nn.Module:
        """Returns a new model on the host, which shares no memory with the workload or with an earlier trial."""
        self._seed(self.settings.seed)
        model = self.definition.model()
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
            in_fp32 = self.for_trial(dataclasses.replace(self.settings, precision="fp32"))
            with torch.no_grad():
                self.forward(model.eval(), in_fp32.example(2).map(torch.Tensor.cpu))
        for parameter in model.parameters():  # nn.Parameter(tensor) would train the workload's own tensor
            parameter.data = parameter.data.clone()
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.clone())
        return model

    def new_model(self) -> nn.Module:
        """Returns a new model on the device, in the memory format that is the fastest there."""
        model = self._placed(self.fresh_model())
        return (model_checks.to_channels_last(model) if self.uses_channels_last(model) else model).train()

    def uses_channels_last(self, model: nn.Module) -> bool:
        """Returns whether the device is faster in `channels_last`, and the model works in it."""
        worthwhile = self.device.prefers_channels_last(self.settings.precision) and model_checks.conv_weights(model)
        return bool(worthwhile) and self._check(model_checks.survives_channels_last, model)

    def loss_adds_up(self, model: nn.Module) -> bool:
        """Returns False if the loss depends on how a batch is cut, as a sum or a root mean square does."""
        return self._check(model_checks.loss_adds_up, model)

    def score_adds_up(self, model: nn.Module) -> bool:
        """Returns False if the score depends on how a batch is cut."""
        return self.score is None or self._check(model_checks.score_adds_up, model)

    def close(self) -> None:
        """Ends the loader workers of the trial. The data stays."""
        for loader in self.loaders.values():
            loader.close()

    def _check(self, check: Callable[[Self, nn.Module], bool], model: nn.Module) -> bool:
        if check not in self._checked:  # on another view, so that it leaves no trace in this trial's loss module
            self._checked[check] = check(self.for_trial(self.settings), model)
        return self._checked[check]

    def _seed(self, seed: int) -> None:
        self.device.seed(seed)
        seed_numpy_and_random(seed)

    def _prepare(self, inputs: Any, targets: Any, size: int, augment: bool) -> MicroBatch:
        """Augments and transforms loaded samples, and returns them as a micro-batch."""
        if augment and self.definition.augment:
            inputs = self.definition.augment(inputs)
        if self.definition.transform:
            inputs = self.definition.transform(inputs)
        batch = MicroBatch(inputs=inputs, targets=targets, size=size)
        if self.settings.precision == "fp64":
            batch = batch.map(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)
        return batch.map(lambda tensor: tensor.to(self.device.target)) if self.device.lazy else batch

    def _own_copy(self, function: BatchFunction) -> BatchFunction:
        return self._placed(copy.deepcopy(function)) if isinstance(function, nn.Module) else function

    def _placed(self, module: nn.Module) -> nn.Module:
        """Returns the module on the device, in the trial's precision, with its tied parameters still tied."""
        owners = [(owner, *each) for owner in module.modules() for each in owner.named_parameters(recurse=False)]
        module = (module.double() if self.settings.precision == "fp64" else module).to(self.device.target)
        moved: dict[int, Any] = {}
        for owner, name, value in owners:  # moving to XLA makes new parameters, which unties tied ones
            setattr(owner, name, moved.setdefault(id(value), getattr(owner, name)))
        return module
