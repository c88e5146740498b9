"""Decides when a trial evaluates, and when it ends."""

import math
from typing import Any

from raydp.core.events import Evaluated, StepTimings, TrialStarted
from raydp.core.settings import Settings
from raydp.core.spec import StopRule
from raydp.core.standing import Standing
from raydp.training.batches import LocalBatch


class Stopping(Standing):
    """Follows one trial's timings and scores. Every rank sees the same ones, so all stop at the same step."""

    def __init__(self, settings: Settings, started: TrialStarted, stop_rule: StopRule) -> None:
        super().__init__(settings, started, stop_rule)
        self._seconds = 0.0
        self._epochs = settings.epochs if settings.decides("epochs") else math.inf

    def state(self) -> list[Any]:
        """Returns what a checkpoint has to keep, so that a restart prunes as the first attempt would have."""
        return [self.best_quality, self._seconds, self.reached_target]

    def load_state(self, state: list[Any]) -> None:
        """Restores what `state` returned."""
        self.best_quality, self._seconds, self.reached_target = state

    def is_last(self, local: LocalBatch) -> bool:
        """Returns whether the training has its full length after this step."""
        return local.ends_epoch >= self._epochs or local.step + 1 == self._started.total_steps

    def evaluates_after(self, local: LocalBatch) -> bool:
        """Returns whether the model is evaluated after this step."""
        times, per_epoch, step = self._settings.evals_per_epoch, self._started.steps_per_epoch, local.step
        if self._settings.eval_steps:
            due = (step + 1) % self._settings.eval_steps == 0
        else:
            due = (step + 1) * times // per_epoch > step * times // per_epoch if per_epoch else local.ends_epoch > 0
        return (due or self.is_last(local)) and not self._stop_rule.timing

    def timed(self, window: StepTimings) -> None:
        """Adds a timing window's steady steps to the time that the trial has trained."""
        self._seconds += sum(seconds for seconds, steady in zip(window.seconds, window.steady, strict=True) if steady)

    def evaluated(self, event: Evaluated, is_last: bool) -> None:
        """Takes an evaluation, and prunes the trial if it is behind a threshold or out of time."""
        size = self._started.train_samples
        samples = event.samples or self._settings.samples_by(event.step, size)
        progress = self._settings.progress(event.step, samples, size)
        self.add(event.metrics, progress=progress, seconds=self._seconds, samples=samples, is_last=is_last)
