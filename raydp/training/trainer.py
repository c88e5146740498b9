"""Holds a replica's model and optimizer, and the step that trains them."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from raydp.collectives.protocol import Collective, copy_from_first, gather
from raydp.core.errors import InputError
from raydp.core.settings import Settings
from raydp.training.agreement import check_same_workload
from raydp.training.backward_profile import BackwardProfile
from raydp.training.batches import BatchSampler, LocalBatch, MicroBatch
from raydp.training.devices import Device
from raydp.training.feeds import Feed, ShuffledFeed
from raydp.training.gradient_sync import BucketedSync, GradientSync, accumulation_dtype
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.normalisation import PooledStatistics, batch_norms, lone_sample_rule
from raydp.training.optimizers import make_optimizer, with_fresh_groups
from raydp.training.schedules import make_schedule
from raydp.training.streams import StreamFeed, check_stream_settings
from raydp.training.timer import StepTimer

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
        self.model = self.workload.new_model()
        self.modules = nn.ModuleList([self.model, self.workload.loss_module])  # all that training may change
        check_same_workload(self.workload, self.modules, collective)
        self._check_lone_samples()
        self.device.reset_peak_memory()
        copy_from_first(collective, [*self.modules.parameters(), *self.modules.buffers()])

        self.forward = _compiled(self.model) if settings.compile else self.model
        self.optimizer = make_optimizer(self.model, self.workload)
        self.schedule = make_schedule(self.optimizer, self.workload)
        self.parameters = [parameter for parameter in self.modules.parameters() if parameter.requires_grad]
        self._weight_per_sample = float(gather(collective, [self.workload.facts.weight_per_sample])[0])
        self.sync = sync(self.parameters, collective, self.device)
        self.statistics = PooledStatistics(self.modules, collective, enabled=settings.micro_batch is not None)
        self._totals_dtype = accumulation_dtype(self.parameters)
        self.scaler = torch.amp.GradScaler(self.device.data_target.type, enabled=settings.precision == "fp16")
        # The scaler makes its tensors on first use, which a replica with no samples would never reach.
        self.scaler.scale(torch.zeros((), device=self.device.data_target))
        self._stateful: dict[str, Any] = {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}
        self.feed: Feed = (
            ShuffledFeed(self.workload, self.sampler)
            if workload.stream is None
            else StreamFeed(self.workload, self.sampler, collective)
        )
        self.has_updated = False  # whether a step since the last start or restart has had any gradient
        self.timer = StepTimer(self.device, self.workload.loaders["train"])
        self.profile = BackwardProfile(self.parameters, self.device)

    def step(self, local: LocalBatch, data: Iterator[MicroBatch], flag: bool = False) -> tuple[torch.Tensor, bool]:
        """Makes one update. Returns the global batch's loss sum and weight, and whether any rank set `flag`."""
        lap, samples = self.timer.lap, len(local.global_batch)
        totals = self._begin_step()
        expected_weight = samples * self._weight_per_sample  # dividing by less would overflow fp16
        for positions in local.micro_batches:
            batch = next(data)
            lap("data")
            with lone_sample_rule(self.modules) if batch.size == 1 else contextlib.nullcontext():
                result = self.workload.batch_loss(self.forward, batch, lap)
                totals[0] += result.loss_sum.detach()
                totals[1] += result.weight
                lap("loss")
                self._backward(result.loss_sum / expected_weight, last=positions is local.micro_batches[-1])
            self.statistics.end_micro_batch(batch.size / samples)
            lap("backward")
        totals, flag = self.sync.wait(totals, flag)
        self._average_gradients(expected_weight, weight=totals[1])
        self.statistics.end_step()
        lap("allreduce")
        self._update(local.step)
        lap("optimizer")
        return totals, flag

    def _begin_step(self) -> torch.Tensor:
        """Clears the gradients, and returns zeros for the step's loss sum and weight."""
        for parameter in self.parameters:
            parameter.grad = None
        self.statistics.begin_step()
        return torch.zeros(2, dtype=self._totals_dtype, device=self.device.target)

    def _backward(self, loss: torch.Tensor, last: bool) -> None:
        loss, profiled = self.scaler.scale(loss), self.profile.wanted and last and loss.requires_grad
        with self.profile.measuring() if profiled else contextlib.nullcontext():
            self.sync.backward(loss, last=last)

    def _average_gradients(self, expected: float, weight: torch.Tensor) -> None:
        """Turns gradients of `loss_sum / expected` into those of `loss_sum / weight`, which is known only now."""
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if gradients and not (self.device.is_host and weight == expected):
            torch._foreach_mul_(gradients, torch.where(weight != 0, expected / weight, 0.0))

    def _update(self, step: int) -> None:
        """Sets the step's learning rate, clips the gradients, and runs the optimizer."""
        self.schedule.go_to(step)
        if any(parameter.grad is not None for parameter in self.parameters):
            self.has_updated = True
            if self.settings.grad_clip:
                self.scaler.unscale_(self.optimizer)
                trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
                nn.utils.clip_grad_norm_(trained, self.settings.grad_clip)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.device.launch()

    def state(self) -> dict[str, Any]:
        """Returns the state dicts of the model, the loss, the optimizer, its schedule and the loss scaler."""
        parts: dict[str, Any] = self._stateful | {"loss": self.workload.loss_module, "schedule": self.schedule}
        return {name: part.state_dict() for name, part in parts.items()}

    def load_state(self, state: dict[str, Any]) -> None:
        """Restores what `state` returned. In a checkpoint of format 1, the loss is as the workload made it."""
        self.schedule.load_state_dict(state.get("schedule", {}))
        if "loss" in state:
            self.workload.loss_module.load_state_dict(state["loss"])
        else:
            state = state | {"optimizer": with_fresh_groups(state["optimizer"], self.optimizer)}
        for name, part in self._stateful.items():
            part.load_state_dict(state[name])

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
        """Removes the gradient hooks, and ends the loader workers."""
        self.sync.close()
        self.feed.close()
        self.workload.close()


def _compiled(model: nn.Module) -> Callable[[Any], Any]:
    torch.compiler.reset()  # earlier trials would use up the limit on recompiles, and this one would run eagerly
    return torch.compile(model, dynamic=False)
