"""Turns what the hooks see into a report on each optimizer step."""

import resource
import sys
import threading
import time
from collections import deque
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .channel import HOLD, NO_LIMIT, Channel
from .loaders import CHECKED_BATCHES, Loaders, Source
from .optimizers import Optimizers, parameters, weights_checksum
from .passes import Passes
from .steps import Counts, EndedStep
from .tensors import Number, is_plain, on_host
from .timeline import Timeline

SEND_EVERY_SECONDS = 0.1  # a message for each step would add to every step's time


class Recorder:
    """The probe's state. The hooks call it only from the thread that trains, or from a backward pass."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.control = channel, channel.control
        self.timeline, self.loaders, self.passes, self.optimizers = Timeline(), Loaders(), Passes(), Optimizers()
        self.thread = threading.get_ident()
        self.unscaled_loss: Any = None  # what a GradScaler was last asked to scale
        self.updates = self.saves = self._forwards = 0
        self._pending: deque[EndedStep] = deque()
        self._before = self._counts()  # at the end of the last step
        self._sent_at = 0.0
        self._kept_gradients = self._cleared_gradients = False  # in this step
        self._facts: dict[str, Any] = {}

    def tell(self, **facts: Any) -> None:
        """Sends those of the facts about the script that are new."""
        if new := {name: value for name, value in facts.items() if self._facts.get(name) != value}:
            self._facts |= new
            self.channel.send("facts", **new)

    def before_forward(self, model: nn.Module, inputs: Any) -> str | None:
        """Notes a call of a module from outside any other. Returns the part that follows it, if it is a model."""
        if id(model) not in self.passes.trained_models and next(model.parameters(), None) is None:
            return None  # a loss, a metric or an augmentation
        self.control.activity += 1
        self._forwards += 1
        if not torch.is_grad_enabled():
            self.loaders.inferences += 1
            part = "evaluating" if self._is_evaluation(model) else None
            self.timeline.enter(part or "forward")
            return part or "other"
        first = self._begin_training()
        self.timeline.enter("forward")
        self.loaders.claim()
        if self.passes.forward and not self.passes.forward.training:  # an evaluation that has left gradients on
            self.loaders.inferences += 1
            self.passes.forward = None
        if self.passes.forward is None:
            checked = self.loaders.backward_passes < CHECKED_BATCHES and not self.timeline.is_capturing()
            self.passes.add_forward(model, inputs, checked)
        if first:
            self.passes.watch_for_sequence_first(model)
        return "loss"

    def after_forward(self, part: str) -> None:
        """Notes the end of a model's forward pass."""
        self.passes.stop_watching()
        self.timeline.enter(part)

    def end_epoch(self, source: Source) -> None:
        """Notes that a loader has run out."""
        if self.loaders.end_epoch(source) and not self.passes.all and not self.loaders.has_drawn():
            self.timeline.count_all_as("evaluating")

    def before_backward(self, losses: Any) -> None:
        """Notes a backward pass, unless the script has taken its last step: then this never returns."""
        self.thread = threading.get_ident()
        self._begin_training()
        self._stop_if_due()
        self._kept_gradients |= self.optimizers.gradient_was_kept()
        if self.passes.forward is None and self.timeline.part == "other":  # the model ran inside a compiled function
            self.timeline.rename("forward")
        loss, self.unscaled_loss = losses if self.unscaled_loss is None else self.unscaled_loss, None
        readable = is_plain(loss) and loss.numel() == 1 and not self.timeline.is_capturing()
        self.passes.add_backward(self.loaders.take(), on_host(loss) if readable else None)
        self.timeline.enter("backward")

    def gradients_cleared(self) -> None:
        """Notes a call of `zero_grad`."""
        self._cleared_gradients = True
        self.passes.gradients_cleared()

    def updated(self, optimizer: Optimizer) -> None:
        """Notes that an optimizer has made an update, or that a GradScaler has made it skip one."""
        self.updates += 1
        if self.timeline.is_capturing():
            raise RuntimeError("the script replays its optimizer's step from a CUDA graph, which no hook can see")
        if self.passes.awaits_backward:  # its gradients come from `torch.autograd.grad`
            self._stop_if_due()
            self.passes.add_backward(self.loaders.take(), None)
        if optimizer not in self.optimizers.all:
            self.optimizers.all.add(optimizer)
            self.tell(**self.optimizers.facts())
        if ends_step := bool(self.passes.all) and self.optimizers.ends_step(optimizer):
            self._end_step(optimizer)
        self.passes.updated(ends_step)
        self.timeline.enter("other")

    def finish(self, stopped: bool = False) -> None:
        """Sends the remaining steps, and what the script has done since the last of them."""
        rest = self.timeline.cut(None)
        self.timeline.synchronize()
        self._send_steps()
        on_gpu = torch.cuda.is_initialized()
        peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        evaluated = self._counts().inferences > self._before.inferences
        self.tell(last_seconds=rest.seconds(), evaluated_last=evaluated, peak_memory_bytes=peak)
        self.tell(finished_at=time.time(), stopped=stopped)

    def _counts(self) -> Counts:
        compiler = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        compiled = compiler.get("frames", {}).get("total", 0) + compiler.get("stats", {}).get("unique_graphs", 0)
        inferences = self.loaders.inferences + self.loaders.other_draws
        return Counts(forwards=self._forwards, inferences=inferences, saves=self.saves, compiled=compiled)

    def _is_evaluation(self, model: nn.Module) -> bool:
        """Returns whether the trained model runs in eval mode between steps. Within one, it may be making labels."""
        between_steps = not (self.passes.all or self.passes.forward or self.loaders.has_drawn())
        return between_steps and not model.training and id(model) in self.passes.trained_models

    def _begin_training(self) -> bool:
        """Ends the start-up, and returns whether it had not ended before."""
        if first := "training_began_at" not in self._facts:
            self.tell(training_began_at=time.time())
            self.timeline.cut(None)
        return first

    def _stop_if_due(self) -> None:
        """Waits here to be ended once the limit is reached. Exiting could hang in the script's own clean-up."""
        self.control.begun = self.control.done + 1
        while (limit := self.control.limit) == HOLD:
            time.sleep(0.001)
        if limit != NO_LIMIT and self.control.done >= limit:
            self.finish(stopped=True)
            threading.Event().wait()

    def _end_step(self, optimizer: Optimizer) -> None:
        number, counts, ended_at = self.control.done + 1, self._counts(), time.time()
        weights: list[Number] = []
        self._tell_habits()
        if number.bit_count() == 1:  # these take longer, so they are done ever more rarely
            weights = weights_checksum(optimizer)
            self.optimizers.remember_gradient(optimizer)
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            self.tell(detects_anomalies=torch.is_anomaly_enabled(), has_process_group=distributed)
        step = EndedStep(
            passes=self.passes.of_step(),
            before=self._before,
            after=counts,
            rates=self.optimizers.rates(optimizer),
            weights_checksum=weights,
            ended_at=ended_at,
            laps=self.timeline.cut(next((each.device for each in parameters(optimizer)), None)),
        )
        self._pending.append(step)
        self._before = counts
        self.loaders.end_step()
        self.channel.tie_output()
        self.control.done = number
        if ended_at - self._sent_at > SEND_EVERY_SECONDS:
            self._send_steps()

    def _tell_habits(self) -> None:
        """Sends what the step has shown about the model's mode and its gradients."""
        if self._kept_gradients and not self._cleared_gradients:
            self.tell(keeps_gradients=True)
        self._kept_gradients = self._cleared_gradients = False
        if self.passes.trains_in_eval_mode():
            self.tell(left_in_eval_mode=True)

    def _send_steps(self) -> None:
        """Sends the steps that the device has finished, after what they have shown about the script's loader."""
        if self.loaders.training and self.control.done:
            self.tell(has_loader=True, loader_length=self.loaders.epoch_length, same_order=self.loaders.repeats_order)
        steps, self._sent_at = [], time.time()
        while self._pending and self._pending[0].laps.have_passed():
            steps.append(self._pending.popleft().report())
        self.channel.send("steps", steps=steps)
