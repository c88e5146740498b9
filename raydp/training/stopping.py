"""Decides when a trial evaluates, and whether it ends before its last step."""

from collections.abc import Mapping
from typing import Any

from raydp.core.events import StepTimings, TrialStarted
from raydp.core.settings import Settings
from raydp.core.spec import StopRule
from raydp.core.standing import Standing


class Stopping(Standing):
    """Follows one trial's timings and scores. Every rank sees the same ones, so all stop at the same step."""

    def __init__(self, settings: Settings, started: TrialStarted, stop_rule: StopRule) -> None:
        super().__init__(settings, started, stop_rule)
        assert started.steps_per_epoch and started.total_steps, "raydp's own loop knows its length, in epochs."
        self._steps_per_epoch, self._total_steps = started.steps_per_epoch, started.total_steps
        self._seconds = 0.0

    def state(self) -> list[Any]:
        """Returns what a checkpoint has to keep, so that a restart prunes as the first attempt would have."""
        return [self.best_quality, self._seconds, self.reached_target]

    def load_state(self, state: list[Any]) -> None:
        """Restores what `state` returned."""
        self.best_quality, self._seconds, self.reached_target = state

    def evaluates_at(self, step: int) -> bool:
        """Returns whether the model is evaluated after `step` updates."""
        times, per_epoch = self._settings.evals_per_epoch, self._steps_per_epoch
        due = step * times // per_epoch > (step - 1) * times // per_epoch or step == self._total_steps
        return due and not self._stop_rule.timing

    def timed(self, window: StepTimings) -> None:
        """Adds a timing window's steady steps to the time that the trial has trained."""
        self._seconds += sum(seconds for seconds, steady in zip(window.seconds, window.steady, strict=True) if steady)

    def evaluated(self, step: int, scores: Mapping[str, float]) -> None:
        """Takes an evaluation's scores, and prunes the trial if it is behind a threshold or out of time."""
        epochs = step / self._steps_per_epoch
        self.add(scores, progress=epochs, seconds=self._seconds, is_last=step >= self._total_steps)
