"""Keeps the huge values of a diverging trial out of the metrics that MLflow's charts overlay."""

import math

from raydp.core.run_update import MetricPoint

DIVERGED_SUFFIX = "_diverged"
BLOWN_UP = 10  # times the first loss


class BlowUpFilter:
    """Holds back a trial's points while its loss is blown up, as only the trial's end shows what they are.

    If the loss comes down again, or the trial ends without diverging, they are logged as they came.
    """

    def __init__(self) -> None:
        self._limit: float | None = None
        self._held: list[MetricPoint] = []

    def passed(self, points: list[MetricPoint]) -> list[MetricPoint]:
        """Returns the points to log now. Those of one evaluation, which come together, are held or passed together."""
        blown = {step for name, value, step in points if name != "train_loss" and self._is_blown_up(name, value)}
        passed = []
        for point in points:
            name, value, step = point
            self._held.append(point)
            if name == "train_loss":
                self._limit = self._limit or BLOWN_UP * max(1, abs(value))
                release = not self._is_blown_up(name, value)
            else:
                release = len(self._held) == 1 and step not in blown
            if release:
                passed += self._held
                self._held = []
        return passed

    def rest(self, diverged: bool) -> list[MetricPoint]:
        """Returns the points to log at the trial's end. A diverged trial's get a suffix, and its loss ends in NaN."""
        if not diverged:
            return self._held
        end = [(name, math.nan, step) for name, _, step in self._held if name == "train_loss"][:1]
        return [*end, *((name + DIVERGED_SUFFIX, value, step) for name, value, step in self._held)]

    def _is_blown_up(self, name: str, value: float) -> bool:
        return self._limit is not None and name.endswith("_loss") and not abs(value) <= self._limit
