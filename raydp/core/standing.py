"""Follows a trial's scores, and says whether they end it before its last step."""

import math
from collections.abc import Mapping

from raydp.core.events import TrialStarted
from raydp.core.settings import Settings
from raydp.core.spec import StopRule


class Standing:
    """How well one trial has done so far, against its target and against a search's rule for pruning."""

    def __init__(self, settings: Settings, started: TrialStarted, stop_rule: StopRule) -> None:
        self._settings, self._started, self._stop_rule = settings, started, stop_rule
        self.best_quality = -math.inf
        self.reached_target = self.pruned = False

    @property
    def stops(self) -> bool:
        """Whether the trial has been pruned, or has reached a target at which it should stop."""
        return self.pruned or (self.reached_target and self._settings.stop_at_target)

    def add(self, scores: Mapping[str, float], *, progress: float, seconds: float, samples: int, is_last: bool) -> None:
        """Takes an evaluation's scores, and prunes the trial if it is behind.

        `progress` is how far the trial has trained, as `Settings.progress` gives it.
        """
        quality = self._started.quality(scores)
        self.best_quality = max(self.best_quality, -math.inf if quality is None else quality)
        self.reached_target |= self._started.reaches(scores, self._settings.target_accuracy)
        behind = self._stop_rule.prunes(self.best_quality, progress=progress, seconds=seconds, samples=samples)
        self.pruned = behind and not (self.reached_target or is_last)
