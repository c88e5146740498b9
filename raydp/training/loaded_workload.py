"""Readies a workload on one device. This is the only module that calls the user's model."""

import contextlib
import copy
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import IterableDataset

from raydp.core.errors import InputError
from raydp.core.settings import Settings
from raydp.training import channels_last, model_checks
from raydp.training.batches import BatchResult, MicroBatch, sample_order, seed_numpy_and_random
from raydp.training.data import Batch, BatchLoader, WorkerLoader, open_loader
from raydp.training.devices import Device
from raydp.training.losses import exact, lending_tensors
from raydp.training.metrics import Accuracy, MeanMetric, Metric, weighted
from raydp.training.model_inputs import Keywords, Pairs, WholeBatches
from raydp.training.modes import in_eval_mode, start_training
from raydp.training.own_loss import own_result
from raydp.training.pretrained import ModelMaker
from raydp.training.streams import StreamLoader, read_head
from raydp.training.timer import Lap, no_lap
from raydp.training.user_metrics import user_metrics
from raydp.workloads.workload import BatchFunction, Workload

Model = Callable[..., Any]  # a module, or its compiled form


class LoadedWorkload:
    """A workload with its data in place. It outlives a trial, and each trial works on a view from `for_trial`."""

    settings: Settings
    loss: BatchFunction | None
    score: BatchFunction | None
    loss_module: nn.Module  # the trial's copy of the workload's loss, or an empty module if that is a function
    facts = model_checks.ModelFacts()  # `examined` finds them
    draws_are_off = False

    def __init__(self, workload: Workload, device: Device, workers: int | None = None, seed: int = 0) -> None:
        self.definition, self.device = workload, device
        self._maker = ModelMaker(workload.model)
        workers = max(1, device.threads - 1) if workers is None else workers
        self.stream = workload.train if isinstance(workload.train, IterableDataset) else None
        train = workload.train if self.stream is None else read_head(self.stream, device, workers)
        self.form = self._form(train, seed, workers)
        self.loaders: dict[str, BatchLoader] = {
            "train": open_loader(train, self.form, device, workers)
            if self.stream is None
            else StreamLoader(self.stream, train, self.form, device, workers)
        }
        for split in ("test", "validation"):
            if (dataset := getattr(workload, split)) is not None:
                self.loaders[split] = open_loader(dataset, self.form, device, workers)
        self.remembered: dict[object, Any] = {}  # results that hold for more than one trial
        self._handed_out = weakref.WeakValueDictionary[int, Any]()
        for function in (workload.augment, workload.transform):
            if isinstance(function, nn.Module):
                function.to(device.data_target)

    def _form(self, train: Any, seed: int, workers: int) -> Pairs:
        """Returns how samples become batches. `seed` is that of the first trial, which can then copy this model."""
        workload = self.definition
        if workload.loss is not None:
            return Pairs(workload.collate)
        # A worker loads the example, as the later ones would share any connection that the data set opened here.
        with contextlib.closing(WorkerLoader(train, WholeBatches(list), Device(1), min(1, workers))) as loader:
            ((examples, _),) = loader.batches(torch.arange(1), [range(1)], 0)
        if workload.step is not None:
            return WholeBatches(workload.collate, examples)
        return Keywords(workload.collate, examples, self._made(seed))

    @property
    def train_samples(self) -> int | None:
        """The size of the training set, or None for a stream."""
        return self.loaders["train"].samples if self.stream is None else None

    def for_trial(self, settings: Settings) -> Self:
        """Returns a view with the same data, these settings, and its own copy of a loss or score that is a module."""
        view, copies = copy.copy(self), dict[int, Any]()  # one memo, so that a score can share the loss's parameters
        view.settings = settings

        def own(function: BatchFunction) -> BatchFunction:
            function = copy.deepcopy(function, copies) if isinstance(function, nn.Module) else function
            function = exact(function, self._may_have_label)
            return view.placed(function) if isinstance(function, nn.Module) else function

        loss, score = self.definition.loss, self.definition.score
        view.loss = None if loss is None else own(loss)
        view.score = view.loss if score is loss else own(score) if score else None
        view.loss_module = copies.get(id(loss), nn.Module())
        return view

    def _may_have_label(self, label: int) -> bool:
        if (key := ("has label", label)) not in self.remembered:
            self.remembered[key] = any(loader.may_have_label(label) for loader in self.loaders.values())
        return bool(self.remembered[key])

    def examined(self, settings: Settings) -> Self:
        """Returns a view as `for_trial` does, with its `facts`. They are found once for each batch size."""
        if (key := ("facts", settings.forward_batch)) not in self.remembered:
            self.device.begin_trial(settings)
            with torch.compiler.set_stance("force_eager"):
                self.remembered[key] = model_checks.examine(self.for_trial(settings))
        self.device.begin_trial(settings)
        view = self.for_trial(settings)
        view.facts = self.remembered[key]
        return view

    def without_draws(self) -> Self:
        """Returns a view for checks, in which nothing is augmented and every micro-batch gets the same seed."""
        view = copy.copy(self)
        view.definition, view.draws_are_off = dataclasses.replace(self.definition, augment=None), True
        return view

    def with_trained_loss(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the workload's own functions see the trial's parameters in its loss module."""
        loss = self.definition.loss
        return lending_tensors(self.loss_module, loss) if isinstance(loss, nn.Module) else contextlib.nullcontext()

    @contextlib.contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """Puts the model and the loss in eval mode inside the block, with no gradients unless they take some."""
        with (
            in_eval_mode(model),
            in_eval_mode(self.loss_module),
            self.with_trained_loss(),
            torch.set_grad_enabled(self.facts.takes_gradients),
        ):
            yield

    def forward(self, model: Model, batch: MicroBatch) -> Any:
        """Returns what the model, or the workload's `step`, makes of a micro-batch."""
        if self.definition.loss is not None:
            return model(batch.inputs)
        if (step := self.definition.step) is None:
            return model(**batch.inputs)
        return step(model, dict(batch.inputs) if isinstance(batch.inputs, dict) else batch.inputs)  # it may pop labels

    def batch_loss(self, model: Model, batch: MicroBatch, lap: Lap = no_lap) -> BatchResult:
        """Returns the summed loss of a micro-batch, with its weight and the outputs. `lap` times the forward pass."""
        with self.device.autocast(self.settings.precision):
            outputs = self.forward(model, batch)
            lap("forward")
            if self.loss is None:
                return own_result(outputs, batch, self.facts.labels, "step" if self.definition.step else "model")
            loss_sum, weight = weighted(self.loss(outputs, batch.targets), batch.size)
        return BatchResult(loss_sum=loss_sum, weight=weight, outputs=outputs, targets=batch.targets)

    def outputs_and_targets(self, model: Model, batch: MicroBatch) -> tuple[Any, Any]:
        """Returns what a score is called with. A loss that is apart from the model is not computed."""
        if self.loss is not None:
            return self.forward(model, batch), batch.targets
        return (result := self.batch_loss(model, batch)).outputs, result.targets

    def metrics(self) -> dict[str, Metric]:
        """Returns new metrics for one held-out set, by name."""
        metrics: dict[str, Metric] = {"loss": MeanMetric(lambda _, result: (result.loss_sum, result.weight))}
        if (score := self.score) is not None:
            metrics["score"] = MeanMetric(
                lambda batch, result: weighted(score(result.outputs, result.targets), batch.size, "score")
            )
        elif self.facts.has_accuracy:
            metrics["accuracy"] = Accuracy(self.facts.ignored_labels)
        return metrics | user_metrics(self.definition.metrics or {}, self.device)

    def batches(
        self,
        split: str,
        order: torch.Tensor,
        wanted: Iterable[tuple[range, int]],
        draws: int = 0,
        augment: bool = False,
        lap: Lap = no_lap,
    ) -> Iterator[MicroBatch]:
        """Yields the samples `order[positions]` for each `(positions, seed)`, with every generator set to that seed.

        `draws` seeds what the data set itself draws at random.
        """
        wanted, ahead = itertools.tee(wanted)  # the loader may prefetch
        pairs = self.loaders[split].batches(order, (positions for positions, _ in ahead), draws)
        return self.prepared(wanted, pairs, augment, lap, loading_draws=self.loaders[split].kind == "lazy")

    def prepared(
        self, wanted: Iterable[tuple[range, int]], pairs: Iterator[Batch], augment: bool, lap: Lap, loading_draws: bool
    ) -> Iterator[MicroBatch]:
        """Yields each loaded `(inputs, targets)` as a micro-batch, with every generator set to its seed in `wanted`.

        `lap` keeps raydp's own work apart from the loading. Seeding is part of it, and so comes before the loading
        unless that uses the generators too.
        """
        for positions, seed in wanted:
            if not loading_draws:
                self._seed(0 if self.draws_are_off else seed)
            lap("other")
            inputs, targets = next(pairs)
            if loading_draws:
                self._seed(0 if self.draws_are_off else seed)
            batch = self._prepare(inputs, targets, len(positions), augment)
            self.device.note_shapes((augment, batch.size), batch.inputs)
            yield batch

    def example(self, samples: int) -> MicroBatch:
        """Returns a few shuffled training samples, prepared as for evaluation."""
        loader = self.loaders["train"]
        size = min(samples, loader.samples)
        ((inputs, targets),) = loader.batches(sample_order(loader.samples, 0, 0)[:size], [range(size)], 0)
        return self._prepare(inputs, targets, size, augment=False)

    def fresh_model(self) -> nn.Module:
        """Returns a new model on the host, which shares no memory with the workload or with an earlier trial."""
        model = self._made(self.settings.seed)
        stateful = [*model.parameters(), *(module for module in model.modules() if any(module._buffers))]
        if any(id(each) in self._handed_out for each in stateful):
            raise InputError(
                "Workload: model() returned layers that it had returned before, so a trial would start "
                "where the last one ended. Build them inside it, or use copy.deepcopy(net)."
            )
        self._handed_out.update((id(each), each) for each in stateful)
        if any(map(is_lazy, model.parameters())):
            in_fp32 = self.for_trial(dataclasses.replace(self.settings, precision="fp32"))
            with in_eval_mode(model):
                self.forward(model, in_fp32.example(2).map(torch.Tensor.cpu))
        for parameter in model.parameters():  # nn.Parameter(tensor) would train the workload's own tensor
            parameter.data = parameter.data.clone()
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.clone())
        return model

    def new_model(self) -> nn.Module:
        """Returns a new model on the device, in the memory format that is the fastest there."""
        model = start_training(self.placed(self.fresh_model()))
        return channels_last.to_channels_last(model) if self.uses_channels_last(model) else model

    def uses_channels_last(self, model: nn.Module) -> bool:
        """Returns whether the device is faster in `channels_last`, and the model works in it."""
        if not (self.device.prefers_channels_last(self.settings.precision) and channels_last.conv_weights(model)):
            return False
        if "channels_last" not in self.remembered:  # on another view, to leave no trace in this trial's loss module
            self.remembered["channels_last"] = channels_last.survives_channels_last(
                self.for_trial(self.settings), model
            )
        return bool(self.remembered["channels_last"])

    def close(self) -> None:
        """Ends the loader workers of the trial. The data stays."""
        for loader in self.loaders.values():
            loader.close()

    def _made(self, seed: int) -> nn.Module:
        self._seed(seed)
        model = self._maker.make(seed)
        if not isinstance(model, nn.Module):
            raise InputError(f"Workload: model() returned {type(model).__name__}, not an nn.Module.")
        return model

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

    def placed(self, module: nn.Module) -> nn.Module:
        """Returns the module on the device, in the trial's precision, with its tied parameters still tied."""
        owners = [(owner, *each) for owner in module.modules() for each in owner.named_parameters(recurse=False)]
        module = (module.double() if self.settings.precision == "fp64" else module).to(self.device.target)
        moved: dict[int, Any] = {}
        for owner, name, value in owners:  # moving to XLA makes new parameters, which unties tied ones
            setattr(owner, name, moved.setdefault(id(value), getattr(owner, name)))
        return module
