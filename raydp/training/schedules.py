"""Sets the learning rate of each step, from the job's settings or with the workload's own scheduler."""

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from raydp.core.errors import InputError
from raydp.core.events import TrialStarted
from raydp.core.settings import SCHEDULE_SETTINGS, Settings, rounded_up
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.optimizers import make_optimizer


class Schedule:
    """The schedule that the job's settings describe. It is a function of the step, and so has no state."""

    name: str | None = None  # of the workload's own scheduler

    def __init__(self, optimizer: torch.optim.Optimizer, workload: LoadedWorkload) -> None:
        self._optimizer, self._factor = optimizer, rate_factors(workload.settings, workload.train_samples)
        self._peaks = [group["lr"] for group in optimizer.param_groups]

    def go_to(self, step: int) -> None:
        """Gives the optimizer the learning rates of `step`."""
        factor = self._factor(step)
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor

    def skip_to(self, step: int) -> None:
        """Goes to `step` without the updates before it, about which a scheduler would warn."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self.go_to(step)

    def evaluated(self, scores: Mapping[str, float], started: TrialStarted) -> None:
        """Takes the scores of an evaluation."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint has to keep."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` returned. It comes before the optimizer's own state is restored."""


class _OwnScheduler(Schedule):
    """The workload's `LRScheduler`, which is stepped after each update, or after each evaluation if it needs a score.

    Its own state dict may hold functions, which a checkpoint must not. So a checkpoint has the calls that it has had,
    and a restart makes them again.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, workload: LoadedWorkload, total_steps: int) -> None:
        assert workload.definition.scheduler
        self._scheduler: Any = workload.definition.scheduler(optimizer, total_steps)
        self.name = type(self._scheduler).__name__
        if getattr(self._scheduler, "optimizer", None) is not optimizer:
            raise InputError(f"Workload: scheduler() returned {self.name}, not an LRScheduler of the given optimizer.")
        self._takes_scores = isinstance(self._scheduler, ReduceLROnPlateau)
        self._step, self._scores = 0, list[float]()

    def go_to(self, step: int) -> None:
        while self._step < step and not self._takes_scores:
            self._scheduler.step()
            self._step += 1

    def evaluated(self, scores: Mapping[str, float], started: TrialStarted) -> None:
        """Gives `ReduceLROnPlateau` the deciding metric if that improves in its `mode`, and else the loss."""
        if not self._takes_scores:
            return
        name = str(started.deciding_metric(scores))
        if started.is_better_when_higher(name) != (self._scheduler.mode == "max"):
            if self._scheduler.mode == "max":
                raise InputError(f"Workload: scheduler has mode='max', but {name} is better when it is lower.")
            name = f"{name.partition('_')[0]}_loss"
        self._scores.append(scores[name])
        self._scheduler.step(scores[name])

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "scores": list(self._scores)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.skip_to(state["step"])
        for score in state["scores"][len(self._scores) :]:
            self._scores.append(score)
            self._scheduler.step(score)


def make_schedule(optimizer: torch.optim.Optimizer, workload: LoadedWorkload) -> Schedule:
    """Returns the workload's own scheduler if it has one, or else the schedule that the settings describe."""
    settings, own = workload.settings, workload.definition.scheduler
    changed, total = settings.changed(SCHEDULE_SETTINGS), settings.scheduled_steps(workload.train_samples)
    if own and changed:
        raise InputError(f"{changed[0]}: has no effect, as the workload makes its own scheduler.")
    if total is None and (own or {"schedule", "warmup_ratio"} & set(changed)):
        raise InputError(
            "steps: a schedule has to know its length, which a stream does not tell. Set steps or samples."
        )
    return _OwnScheduler(optimizer, workload, total) if own and total else Schedule(optimizer, workload)


def scheduler_notes(optimizer: torch.optim.Optimizer, model: nn.Module, workload: LoadedWorkload) -> Iterator[str]:
    """Yields a note if the workload's scheduler starts from the same rates when the job's `lr` is doubled."""
    if workload.definition.scheduler:
        doubled = copy.copy(workload)
        doubled.settings = dataclasses.replace(workload.settings, lr=2 * workload.settings.lr)
        make_schedule(other := make_optimizer(model, doubled), doubled)
        ours, theirs = (
            [group.get("initial_lr", group["lr"]) for group in each.param_groups] for each in (optimizer, other)
        )
        if ours == theirs:
            yield "The workload's scheduler ignores the job's lr. Take its peak from optimizer.param_groups[0]['lr']."


def warmup_length(settings: Settings, train_samples: int | None) -> int:
    """Returns the number of steps in which the learning rate rises to its peak."""
    by_epochs = round(settings.warmup_epochs * math.ceil((train_samples or 0) / settings.global_batch))
    by_ratio = rounded_up((settings.warmup_ratio or 0) * (settings.scheduled_steps(train_samples) or 0))
    return by_epochs or settings.warmup_steps or by_ratio


def rate_factors(settings: Settings, train_samples: int | None) -> Callable[[int], float]:
    """Returns the function that gives the learning rate of a step as a fraction of its peak.

    The schedule spans the whole length. `max_steps` cuts it short, and does not compress it.
    """
    total, warmup = settings.scheduled_steps(train_samples), warmup_length(settings, train_samples)
    return functools.partial(_rate_factor, settings, total, warmup)


def _rate_factor(settings: Settings, total: int | None, warmup: int, step: int) -> float:
    if step < warmup:  # `warmup_steps` and `warmup_ratio` start at zero, as in Hugging Face's Trainer
        return (step + 1 if settings.warmup_epochs else step) / warmup
    if settings.schedule == "constant" or total is None:
        return 1.0
    floor = settings.min_lr_ratio or 0.0
    if settings.schedule == "step":
        return max(floor, 0.1 ** ((step >= total / 2) + (step >= total * 3 / 4)))
    if settings.schedule == "linear":
        return floor + (1 - floor) * (total - step) / (total - warmup)
    return floor + (1 - floor) * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
