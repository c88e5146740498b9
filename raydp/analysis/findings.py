"""Gathers all that follows from a sweep's records. The table, the JSON, MLflow and the report each show this."""

from collections.abc import Sequence

from raydp.analysis.choice import Choice, group_seeds
from raydp.analysis.scaling import Curve, Scaling, scaling_curves
from raydp.analysis.target import dollars, target_metrics
from raydp.core.records import SweepInfo, TrialRecord


class Findings:
    """Computes a sweep's scaling curves, its recommendation and its cost.

    The device time is what the trials held. It leaves out idle devices, and the time to start the cluster.
    """

    def __init__(self, info: SweepInfo, records: Sequence[TrialRecord]) -> None:
        self.info, self.records = info, records
        self.trials = [record for record in records if not record.trial.timing]
        self.timings = [record for record in records if record.trial.timing]
        self.curves = scaling_curves(records)
        self.points = {key: point for curve in self.curves for point in curve for key in point.keys}
        self.configurations = group_seeds(info, self.trials, self.points)
        self.choice = Choice(self.configurations, info.objective) if self.configurations else None
        self.recommended = self.choice.recommended.record if self.choice else None
        self.device_seconds = sum((each.wall_seconds or 0) * len(each.ranks) for each in records)
        self.cost = dollars(self.device_seconds, info.price) if info.price else None

    def scaling(self, record: TrialRecord) -> Scaling | None:
        """Returns the trial's speedup and efficiency, or None if it has no timing or no baseline."""
        point = self.points.get(record.trial.key)
        return point.scaling if point else None

    def joint_metrics(self, record: TrialRecord) -> dict[str, float]:
        """Returns the trial's metrics that depend on the other trials, or on the sweep's target and price."""
        scaling = self.scaling(record)
        return (scaling.metrics() if scaling else {}) | target_metrics(record, self.info.target, self.info.price)

    def metrics(self, record: TrialRecord) -> dict[str, float]:
        """Returns all of the trial's metrics, under their names in MLflow."""
        return record.metrics() | self.joint_metrics(record)

    def curve_of(self, record: TrialRecord | None) -> Curve:
        """Returns the scaling curve that holds `record`, or else the one with the highest throughput."""
        point = self.points.get(record.trial.key) if record else None
        holding = [curve for curve in self.curves if point in curve] or self.curves
        return max(holding, key=lambda curve: max(point.samples_per_sec for point in curve), default=())
