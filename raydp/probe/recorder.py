"""Turns what the hooks see into one message for each optimizer step."""

import resource
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from .channel import HOLD, NO_LIMIT, Channel
from .loaders import CHECKED_BATCHES, Batch, Loaders
from .optimizers import Optimizers, parameters, weights_checksum
from .tensors import arrays_in, checksum, is_plain, on_host, rows_of
from .timeline import Laps, Timeline

_DIFFER_IN_EVAL_MODE = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)


class _Forward(NamedTuple):
    """A forward pass with gradients, which a backward pass may follow."""

    model: int  # its id
    batch: Batch  # as its inputs show it
    training: bool
    synced: bool


class _Pass(NamedTuple):
    """A backward pass."""

    batch: Batch
    from_loader: bool
    forward: _Forward | None
    loss: torch.Tensor | None


@dataclass(kw_only=True)
class _Pending:
    """A step whose times and values the device may not have computed yet."""

    laps: Laps
    known: dict[str, Any]
    losses: list[torch.Tensor]
    checksums: dict[str, list[torch.Tensor]] = field(default_factory=dict)


class Recorder:
    """The probe's state. The hooks call it only from the thread that trains, or from a backward pass."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.control = channel, channel.control
        self.timeline, self.loaders, self.optimizers = Timeline(), Loaders(), Optimizers()
        self.thread = threading.get_ident()
        self.unscaled_loss: Any = None  # what a GradScaler was last asked to scale
        self.updates = self.saves = 0
        self._forward: _Forward | None = None
        self._passes: list[_Pass] = []
        self._first_of_update = 0  # the index of the first pass since any optimizer last updated
        self._pending: deque[_Pending] = deque()
        self._trained_models: set[int] = set()  # that have run in training mode
        self._inferences = self._frames = 0  # up to the last step
        self._facts: dict[str, Any] = {}

    def tell(self, **facts: Any) -> None:
        """Sends those of the facts about the script that are new."""
        if new := {name: value for name, value in facts.items() if self._facts.get(name) != value}:
            self._facts |= new
            self.channel.send("facts", **new)

    def before_forward(self, model: nn.Module, inputs: Any) -> str | None:
        """Notes a call of a module from outside any other. Returns the part that follows it, if it is a model."""
        if next(model.parameters(), None) is None:  # a loss, a metric or an augmentation
            return None
        self.control.activity += 1
        if not torch.is_grad_enabled():
            self.loaders.inferences += 1
            self.timeline.enter("forward")
            return "other"
        self._begin_training()
        self.timeline.enter("forward")
        if self._forward and not self._forward.training:  # an evaluation that has left gradients on
            self.loaders.inferences += 1
            self._forward = None
        if self._forward is None:
            checked = self.loaders.backward_passes < CHECKED_BATCHES and not self.timeline.is_capturing()
            batch = Batch(samples=rows_of(inputs), checksum=checksum(arrays_in(inputs)) if checked else [])
            synced = getattr(model, "require_backward_grad_sync", False) is True
            self._forward = _Forward(id(model), batch, model.training, synced)
            self._check_mode(model)
        return "loss"

    def before_backward(self, losses: Any) -> None:
        """Notes a backward pass, unless the script has taken its last step: then this never returns."""
        self.thread = threading.get_ident()
        self._begin_training()
        self._stop_if_due()
        if self.optimizers.gradient_was_kept():
            self.tell(keeps_gradients=True)
        loss = losses if self.unscaled_loss is None else self.unscaled_loss
        readable = is_plain(loss) and loss.numel() == 1 and not self.timeline.is_capturing()
        self._add_pass(on_host(loss) if readable else None)
        self.timeline.enter("backward")

    def updated(self, optimizer: Optimizer) -> None:
        """Notes that an optimizer has made an update, or that a GradScaler has made it skip one."""
        self.updates += 1
        if self.timeline.is_capturing():
            raise RuntimeError("the script replays its optimizer's step from a CUDA graph, which no hook can see")
        if self._forward and len(self._passes) == self._first_of_update:  # gradients from `torch.autograd.grad`
            self._stop_if_due()
            self._add_pass(None)
        if optimizer not in self.optimizers.all:
            self.optimizers.all.add(optimizer)
            self.tell(**self.optimizers.facts())
        if self._passes and self.optimizers.ends_step(optimizer):
            self._end_step(optimizer)
        self._first_of_update = len(self._passes)
        self.timeline.enter("other")

    def finish(self, stopped: bool = False) -> None:
        """Sends the remaining steps, and what the script has done since the last of them."""
        rest = self.timeline.cut(None)
        self.timeline.synchronize()
        self._send_steps()
        on_gpu = torch.cuda.is_initialized()
        peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        evaluated = self.loaders.inferences > self._inferences
        self.tell(last_seconds=rest.seconds(), evaluated_last=evaluated, peak_memory_bytes=peak)
        self.tell(finished_at=time.time(), stopped=stopped)

    def _begin_training(self) -> None:
        if "training_began_at" not in self._facts:
            self.tell(training_began_at=time.time())
            self.timeline.cut(None)

    def _check_mode(self, model: nn.Module) -> None:
        if model.training:
            self._trained_models.add(id(model))
        elif id(model) in self._trained_models and not any(
            isinstance(m, _DIFFER_IN_EVAL_MODE) for m in model.modules()
        ):
            self._trained_models.remove(id(model))  # its mode makes no difference

    def _stop_if_due(self) -> None:
        """Waits here to be ended once the limit is reached. Exiting could hang in the script's own clean-up."""
        self.control.begun = self.control.done + 1
        while (limit := self.control.limit) == HOLD:
            time.sleep(0.001)
        if limit != NO_LIMIT and self.control.done >= limit:
            self.finish(stopped=True)
            threading.Event().wait()

    def _add_pass(self, loss: torch.Tensor | None) -> None:
        forward, drawn = self._forward, self.loaders.take()
        batch = drawn if drawn and drawn.samples else forward.batch if forward else Batch(samples=0, checksum=[])
        self._passes.append(_Pass(batch, drawn is not None, forward, loss))
        self._forward = self.unscaled_loss = None

    def _counted_passes(self) -> list[_Pass]:
        """Returns the step's passes that had new samples. A GAN makes several passes for each batch."""
        if drawn := [each for each in self._passes if each.from_loader]:
            return drawn
        own = self._passes[self._first_of_update :] or self._passes
        models = [each.forward and each.forward.model for each in own]
        return [each for each, model in zip(own, models, strict=True) if model == models[0]]

    def _end_step(self, optimizer: Optimizer) -> None:
        passes, number = self._counted_passes(), self.control.done + 1
        forwards = [each.forward for each in passes if each.forward]
        frames = _compiled_frames()
        known = {
            "samples": sum(each.batch.samples for each in passes),
            "passes": len(passes),
            "synced": sum(each.synced for each in forwards),
            "inferences": self.loaders.inferences - self._inferences,
            "saves": self.saves,
            "compiled": frames != self._frames,
            "rates": self.optimizers.rates(optimizer),
        }
        checksums = {"inputs": [value for each in passes for value in each.batch.checksum]}
        if number.bit_count() == 1:  # these take longer, so they are done ever more rarely
            checksums["weights"] = weights_checksum(optimizer)
            self.optimizers.remember_gradient(optimizer)
            self.tell(detects_anomalies=torch.is_anomaly_enabled())
        if any(not each.training and each.model in self._trained_models for each in forwards):
            self.tell(left_in_eval_mode=True)
        if passes[0].from_loader and (source := self.loaders.training):
            same_order = len(source.sampler_epochs) == 2 and len(set(source.sampler_epochs)) == 1
            self.tell(has_loader=True, loader_length=source.length, same_order=same_order)

        laps = self.timeline.cut(next((each.device for each in parameters(optimizer)), None))
        losses = [each.loss for each in passes if each.loss is not None]
        self._pending.append(_Pending(laps=laps, known=known, losses=losses, checksums=checksums))
        self._passes, self._inferences, self._frames, self.saves = [], self.loaders.inferences, frames, 0
        self.channel.tie_output()
        self.control.done = number
        self._send_steps()

    def _send_steps(self) -> None:
        """Sends the steps that the device has finished."""
        while self._pending and self._pending[0].laps.have_passed():
            step = self._pending.popleft()
            loss = sum(map(float, step.losses)) if step.losses else None
            checksums = {name: sum(map(float, values)) for name, values in step.checksums.items() if values}
            self.channel.send("step", **step.known, seconds=step.laps.seconds(), loss=loss, checksums=checksums)


def _compiled_frames() -> int:
    """Returns the number of frames that `torch.compile` has compiled."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("frames", {}).get("total", 0))
