"""Holds a replica's model and optimizer, and the step that trains them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from raydp.collectives.protocol import Collective, copy_from_first, gather
from raydp.core.errors import InputError
from raydp.core.settings import Settings
from raydp.training.agreement import check_same_workload
from raydp.training.backward_order import in_backward_order
from raydp.training.backward_profile import BackwardProfile
from raydp.training.batches import BatchSampler, LocalBatch, MicroBatch
from raydp.training.compiling import compiled, uses_graphs
from raydp.training.devices import NO_CONTEXT, Device
from raydp.training.feeds import Feed, ShuffledFeed
from raydp.training.gradient_sync import BucketedSync, GradientSync, accumulation_dtype
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.normalisation import PooledStatistics, batch_norms, lone_sample_rule
from raydp.training.optimizers import load_optimizer_state, make_optimizer, with_fresh_groups
from raydp.training.schedules import make_schedule
from raydp.training.streams import StreamFeed, check_stream_settings
from raydp.training.timer import LazyStepTimer, StepTimer
from raydp.training.totals import Number, Totals, Vector

NO_GRADIENT = "loss gave no parameter a gradient, so nothing is learnt. Return it without .item() or .detach()."


class Trainer:
    """One replica's model and optimizer for one trial. Every rank makes one, and makes the same calls on it."""

    def __init__(
        self,
        workload: LoadedWorkload,
        settings: Settings,
        collective: Collective,
        sync: Callable[[list[nn.Parameter], Collective, Device], GradientSync] = BucketedSync,
    ) -> None:
        self.settings, self.collective, self.device = settings, collective, workload.device
        check_stream_settings(settings, workload.stream)
        self.workload = workload.examined(settings)
        self.sampler = BatchSampler(
            samples=workload.train_samples or settings.global_batch,  # a stream is divided one batch at a time
            batch_size=settings.global_batch,
            micro_batch=settings.micro_batch,
            rank=collective.rank,
            size=collective.size,
        )
        self.uses_graphs = uses_graphs(self.workload)
        self.model = self.workload.new_model()
        self.modules = nn.ModuleList([self.model, self.workload.loss_module])  # all that training may change
        check_same_workload(self.workload, self.modules, collective)
        self._check_lone_samples()
        self.device.reset_peak_memory()
        copy_from_first(collective, [*self.modules.parameters(), *self.modules.buffers()])

        self.forward = compiled(self.model, self.uses_graphs) if settings.compile else self.model
        self.optimizer = make_optimizer(self.model, self.workload)
        self.schedule = make_schedule(self.optimizer, self.workload)
        self.parameters = in_backward_order(self.modules, self.workload.facts.backward_order, collective)
        self._weight_per_sample = float(gather(collective, [self.workload.facts.weight_per_sample])[0])
        self._has_lone_weight = any(parameter.numel() == 1 for parameter in self.parameters)
        self.sync = sync(self.parameters, collective, self.device)
        self.statistics = PooledStatistics(self.modules, collective, enabled=settings.micro_batch is not None)
        self.totals = Totals(self.device, accumulation_dtype(self.parameters))
        self.scaler = torch.amp.GradScaler(self.device.data_target.type, enabled=settings.precision == "fp16")
        # The scaler makes its tensors on first use, which a replica with no samples would never reach.
        self.scaler.scale(torch.zeros((), device=self.device.data_target))
        self.timer = (LazyStepTimer if self.device.lazy else StepTimer)(self.device, self.workload.loaders["train"])
        self.feed: Feed = (
            ShuffledFeed(self.workload, self.sampler, self.timer.lap)
            if workload.stream is None
            else StreamFeed(self.workload, self.sampler, collective, self.timer.lap)
        )
        self.has_updated = False  # whether a step since the last start or restart has had any gradient
        self.profile = BackwardProfile(self.parameters, self.device)

    def step(self, local: LocalBatch, data: Iterator[MicroBatch], save_due: bool = False) -> Vector:
        """Makes one update. Returns the global batch's loss sum, its weight, and how many ranks set `save_due`.

        Those stay on the device, so that the host can go on to the next step while the device works on this one.
        """
        lap, samples = self.timer.lap, len(local.global_batch)
        for parameter in self.parameters:
            parameter.grad = None
        if self.uses_graphs:  # or torch would guess, and take a second call of the model for the next step
            torch.compiler.cudagraph_mark_step_begin()
        self.statistics.begin_step()
        expected_weight = samples * self._weight_per_sample  # dividing by less would overflow fp16
        loss_sum: Number = 0.0
        weight: Number = 0.0
        for positions in local.micro_batches:
            batch = next(data)
            lap("data")
            with lone_sample_rule(self.modules) if batch.size == 1 else NO_CONTEXT:
                result = self.workload.batch_loss(self.forward, batch, lap)
                lap("loss")
                self._backward(result.loss_sum, 1 / expected_weight, last=positions is local.micro_batches[-1])
            lap("backward")
            self.statistics.end_micro_batch(batch.size / samples)
            loss_sum, weight = self.totals.plus(loss_sum, result.loss_sum), self.totals.plus(weight, result.weight)
        own_totals = self.totals.vector(loss_sum, weight, save_due)
        lap("other")
        totals = self.sync.wait(own_totals)
        self.statistics.end_step()
        lap("allreduce")
        self._update(local.step, expected_weight, weight if self.collective.size == 1 else totals[1])
        lap("optimizer")
        return totals

    def _backward(self, loss: torch.Tensor, factor: float, last: bool) -> None:
        """Adds the gradients of `factor * loss`. The factor is where backward starts from, so it costs no kernel."""
        scale = self.scaler.scale(self.device.constant(factor, loss.dtype))
        if self._has_lone_weight:  # whose gradient could be a view of the constant, and is changed in place
            scale = scale.clone()
        with self.profile.measuring() if self.profile.wanted and last and loss.requires_grad else NO_CONTEXT:
            self.sync.backward(loss, scale, last=last)

    def _update(self, step: int, expected_weight: float, weight: Number) -> None:
        """Sets the step's learning rate, finishes and clips the gradients, and runs the optimizer."""
        self.schedule.go_to(step)
        if gradients := _dense_gradients(self.parameters):
            self.has_updated = True
            self._average(gradients, expected_weight, weight)
            if self.settings.grad_clip:
                self.scaler.unscale_(self.optimizer)
                trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
                nn.utils.clip_grad_norm_(trained, self.settings.grad_clip)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.device.launch()

    def _average(self, gradients: list[torch.Tensor], expected: float, weight: Number) -> None:
        """Turns gradients of `loss_sum / expected` into those of `loss_sum / weight`, which is known only now."""
        if isinstance(weight, torch.Tensor) or weight != expected:
            torch._foreach_mul_(gradients, (expected / self.totals.on_device(weight)).nan_to_num(posinf=0.0))

    def state(self) -> dict[str, Any]:
        """Returns the state dicts of the model, the loss, the optimizer, its schedule and the loss scaler."""
        parts: dict[str, Any] = {"model": self.model, "loss": self.workload.loss_module, "optimizer": self.optimizer}
        parts |= {"schedule": self.schedule, "scaler": self.scaler}
        return {name: part.state_dict() for name, part in parts.items()}

    def load_state(self, state: dict[str, Any]) -> None:
        """Restores what `state` returned. In a checkpoint of format 1, the loss is as the workload made it."""
        self.schedule.load_state_dict(state.get("schedule", {}))
        if "loss" in state:
            self.workload.loss_module.load_state_dict(state["loss"])
        else:
            state = state | {"optimizer": with_fresh_groups(state["optimizer"], self.optimizer)}
        load_optimizer_state(self.optimizer, state["optimizer"], is_ours=not self.workload.definition.optimizer)
        self.model.load_state_dict(state["model"])
        self.scaler.load_state_dict(state["scaler"])

    def _check_lone_samples(self) -> None:
        """Raises `InputError` where `lone_sample_rule` cannot work: without running statistics, or on XLA."""
        layers = batch_norms(self.model) if self.sampler.has_lone_sample else []
        if any(layer.running_mean is None or self.device.lazy for layer in layers):
            try:
                with torch.set_grad_enabled(self.workload.facts.takes_gradients):
                    self.workload.forward(copy.deepcopy(self.model).train(self.device.lazy), self.workload.example(1))
            except ValueError:
                raise InputError(
                    "batch_size: a replica would get a micro-batch of one sample, which this BatchNorm cannot "
                    "normalise. Change batch_size, micro_batch or train_samples."
                ) from None

    def close(self) -> None:
        """Removes the gradient hooks, ends the loader workers, and drops what was compiled."""
        self.sync.close()
        self.feed.close()
        self.workload.close()
        if self.settings.compile:  # its graphs hold GPU memory, and would use up a later trial's limit on recompiles
            torch.compiler.reset()


def _dense_gradients(parameters: Sequence[nn.Parameter]) -> list[torch.Tensor]:
    """Makes any sparse gradients dense, and returns all the gradients that there are."""
    gradients = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                gradient = parameter.grad = torch.zeros_like(parameter).add_(gradient)  # with the same strides
            gradients.append(gradient)
    return gradients
