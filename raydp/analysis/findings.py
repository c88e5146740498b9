"""Gathers all that follows from a sweep's records. The table, the JSON, MLflow and the report each show this."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from raydp.analysis.choice import Choice
from raydp.analysis.configurations import Configuration, group_trials
from raydp.analysis.frontier import Frontier, Option
from raydp.analysis.limits import find_limit
from raydp.analysis.rows import Row, make_rows
from raydp.analysis.scaling import Curve, Scaling, ScalingPoint, scaling_curves
from raydp.analysis.target import dollars, lost_target, steps_at_target, target_metrics
from raydp.core.events import TARGET_WEIGHTS_FILE
from raydp.core.identity import speed_key
from raydp.core.records import WEIGHTS_FILE, SweepInfo, TrialRecord

# The figures of a configuration's row that each of its trials has as metrics too.
POOLED_METRICS = tuple(
    f"pooled_{name}"
    for name in ("sec_per_epoch", "samples_per_sec", "time_to_target", "device_seconds_to_target", "cost_to_target")
)


class Findings:
    """Computes a sweep's scaling curves, its rows of figures, its recommendation and its cost.

    Only `records`, `trials` and `timings` keep the order in which the records were given. The device time is what the
    trials held. It leaves out idle devices, and the time to start the cluster.
    """

    def __init__(self, info: SweepInfo, records: Sequence[TrialRecord]) -> None:
        self.info, self.records = info, records
        self.trials = [record for record in records if not record.trial.timing]
        self.timings = [record for record in records if record.trial.timing]
        self.curves = scaling_curves(records)
        self.points = {key: point for curve in self.curves for point in curve for key in point.keys}
        self.configurations = group_trials(
            info, self.in_reading_order(self.trials), self._timed_elsewhere() | self.points
        )
        self.ranked = [each for each in self.configurations if each.ranked]
        self.rows = make_rows(info, self.configurations, self.curves)
        self._rows = {subject: row for row in reversed(self.rows) for subject in (row.configuration, row.point)}
        self._by_trial = {each.trial.key: row for row in self.rows if row.configuration for each in row.records}
        self.choice = self._choose() if self.ranked else None
        self.recommended = self.choice.recommended.record if self.choice else None
        self.device_seconds = math.fsum(each.device_seconds for each in records)
        self.cost = dollars(self.device_seconds, info.price) if info.price else None
        self.measured_energy_wh = math.fsum(each.energy_wh or 0 for each in records) or None
        is_whole = all(each.energy_wh is not None for each in records if each.device_seconds)
        self.energy_wh = self.measured_energy_wh if is_whole else None

    def _timed_elsewhere(self) -> dict[str, ScalingPoint]:
        """Returns the point of a timing run for each trial that ended within its warm-up on that run's layout."""

        def layout(record: TrialRecord) -> object:
            return speed_key(record.trial.settings), record.trial.settings.devices, record.hardware

        timed = {layout(each): self.points[each.trial.key] for each in self.timings if each.trial.key in self.points}
        untimed = (each for each in self.trials if each.status == "finished" and not each.speed)
        return {each.trial.key: timed[layout(each)] for each in untimed if layout(each) in timed}

    @functools.cached_property
    def frontier(self) -> Frontier:
        """The trainings on each layout that was timed, with their times and costs."""
        return Frontier(self.info, self.configurations, self.curves)

    @property
    def recommended_option(self) -> Option | None:
        """The recommended configuration as one of the frontier's options, if it has a timing."""
        chosen = self.choice and self.choice.recommended.configuration
        return next((each for each in self.frontier.runnable if each.own is chosen), None)

    def _choose(self) -> Choice:
        """Returns the choice. With `plan: auto`, it is among the configurations that fit `within`, or come nearest."""
        info = self.info
        if not (info.auto and (fitting := self.frontier.contenders(self.frontier.runnable))):
            return Choice(self.ranked, info.objective, info.target)
        return Choice([each.source for each in fitting], info.objective, info.target, self.frontier.winner_by_score())

    def in_reading_order(self, records: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Returns `records` sorted by their settings, with the device count and then the seed varying the fastest."""

        def order(record: TrialRecord) -> list[Any]:
            settings = record.trial.settings
            labels = settings.labels(self.info.axes) | {"devices": "", "seed": ""}
            labels["batch"] = str(settings.batch_per_device or settings.global_batch)
            return [*map(_numbers_first, labels.values()), settings.devices, settings.seed, record.trial.key]

        return sorted(records, key=order)

    def row(self, subject: Configuration | ScalingPoint) -> Row:
        """Returns the row of a configuration, or the first row that has the figures of a point."""
        return self._rows[subject]

    def row_of(self, record: TrialRecord) -> Row | None:
        """Returns the row of the trial's configuration. A timing run has none."""
        return self._by_trial.get(record.trial.key)

    def scaling(self, record: TrialRecord) -> Scaling | None:
        """Returns the trial's speedup and efficiency, or None if it has no timing or no baseline."""
        point = self.points.get(record.trial.key)
        return point.scaling if point else None

    def joint_metrics(self, record: TrialRecord) -> dict[str, float]:
        """Returns the trial's metrics that depend on the other trials, or on the sweep's target and price."""
        scaling, row, target = self.scaling(record), self.row_of(record), self.info.target
        metrics = (scaling.metrics() if scaling else {}) | target_metrics(record, target, self.info.price)
        if steps := steps_at_target(record, target):
            metrics["steps_to_target"] = steps[0]
        figures = row.figures if row and record.speed and record.status in ("finished", "pruned") else {}
        return metrics | {name: figures[name] for name in POOLED_METRICS if name in figures}

    def metrics(self, record: TrialRecord) -> dict[str, float]:
        """Returns all of the trial's metrics, under their names in MLflow."""
        return record.metrics() | self.joint_metrics(record)

    def curve_of(self, record: TrialRecord | None) -> Curve:
        """Returns the scaling curve that holds `record`, or else the one with the highest throughput."""
        point = self.points.get(record.trial.key) if record else None
        holding = [curve for curve in self.curves if point in curve] or self.curves
        return max(holding, key=lambda curve: max(point.samples_per_sec for point in curve), default=())

    @property
    def to_take(self) -> TrialRecord | None:
        """The recommended trial, or for a script that has no metric, the fastest one that scales efficiently."""
        if self.recommended or any(
            not each.trial.settings.command or (each.started and each.started.metrics) for each in self.trials
        ):
            return self.recommended
        curve = self.curve_of(None)
        point = limit.efficient if (limit := find_limit(curve)) else next(iter(curve), None)
        return next(
            (each for each in self.in_reading_order(self.trials) if point and each.trial.key in point.keys), None
        )

    def trained(self, record: TrialRecord) -> TrialRecord:
        """Returns the trial that gave a derived trial its scores. Any other trial is returned as it is."""
        return next((each for each in self.trials if each.trial.key == record.trained_key), record)

    @property
    def must_stop_at_target(self) -> bool:
        """Whether the recommended trial was chosen for reaching the target, but ended short of it."""
        choice = self.choice
        return bool(choice and choice.for_target and lost_target(choice.recommended.record, self.info.target))

    def recommended_weights(self) -> tuple[TrialRecord, str] | None:
        """Returns the trial and the name of its file whose weights deliver what the answer promises, if any do."""
        if not self.recommended or self.recommended.script:
            return None
        trained = self.trained(self.recommended)
        if not self.must_stop_at_target:
            return trained, WEIGHTS_FILE
        delivers = trained.target_weights_step in steps_at_target(trained, self.info.target)
        return (trained, TARGET_WEIGHTS_FILE) if delivers else None


def _numbers_first(text: str) -> tuple[float, str]:
    """Returns a key that sorts numbers by their value, and before any other text."""
    try:
        return (number if math.isfinite(number := float(text)) else math.inf), text
    except ValueError:
        return math.inf, text
