"""Computes one row of figures for each configuration.

The answer, the tables, the CSV, the JSON and MLflow's parent run all take their figures from these rows.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raydp.analysis.configurations import Configuration
from raydp.analysis.limits import LostTime, lost_times
from raydp.analysis.scaling import Curve, ScalingPoint
from raydp.analysis.target import time_and_cost
from raydp.core.identity import CANNOT_AFFECT_SPEED, trial_name
from raydp.core.records import SweepInfo, TrialRecord


@dataclass(frozen=True, eq=False, kw_only=True)
class Row:
    """Holds the figures of a configuration, or of a point of a scaling curve that no configuration stands for."""

    labels: dict[str, str]
    records: Sequence[TrialRecord]  # the configuration's trials, or else the runs that timed the point
    configuration: Configuration | None
    point: ScalingPoint | None
    figures: dict[str, float]  # under their names in the JSON and the CSV
    limit: str | None  # the part of the step that loses the most time

    @property
    def name(self) -> str:
        """The settings that tell the row from the others, such as `devices=2 batch=256 lr=0.1`."""
        return trial_name(self.labels)

    def params(self) -> dict[str, Any]:
        """Returns the settings that the row's figures are for."""
        left_out = {"seed"} if self.configuration else CANNOT_AFFECT_SPEED
        ran = max(self.records, key=lambda record: record.started is not None)
        return {name: value for name, value in ran.params().items() if name not in left_out}


def make_rows(info: SweepInfo, configurations: Sequence[Configuration], curves: Sequence[Curve]) -> list[Row]:
    """Returns the rows of the configurations, and of the points that no configuration shows. Empty ones come last."""
    lost = {point: each for curve in curves for point, each in lost_times(curve).items()}

    def row(records: Sequence[TrialRecord], configuration: Configuration | None, point: ScalingPoint | None) -> Row:
        labels = records[0].trial.settings.labels(info.axes)
        left_out = {"seed"} if configuration else CANNOT_AFFECT_SPEED
        figures = _results(configuration, info) if configuration else {}
        return Row(
            labels={name: text for name, text in labels.items() if name not in left_out},
            records=records,
            configuration=configuration,
            point=point,
            figures=figures | (_timing(point, lost.get(point)) if point else {}),
            limit=lost[point].part if point in lost else None,
        )

    shown = {each.point for each in configurations}
    others = [point for curve in curves for point in curve if point not in shown]
    rows = [
        *(row(each.trials, each, each.point) for each in configurations),
        *(row(sorted(point.measured, key=lambda record: record.trial.key), None, point) for point in others),
    ]
    return sorted(rows, key=lambda row: not (row.point or (row.configuration and row.configuration.records)))


def _results(configuration: Configuration, info: SweepInfo) -> dict[str, float]:
    """Returns the configuration's scores and its time and cost to the target, all pooled over its training."""
    training, point = configuration.training, configuration.point
    figures: dict[str, float] = {"seeds": len(configuration.trials)}
    if not configuration.records:
        return figures
    figures |= {"pooled_trials": len(training.records), "counted_trials": configuration.attempts}
    figures["diverged_trials"] = training.diverged
    for name in configuration.typical.scores:
        values = [record.scores.get(name, math.nan) for record in training.records]
        if all(map(math.isfinite, values)):
            figures[name] = statistics.fmean(values)
            figures |= {f"{name}_sd": statistics.stdev(values)} if len(values) > 1 else {}
    figures |= {} if training.chance is None else {"chance": training.chance}
    figures |= {} if info.target is None else {"target": info.target, "reached_trials": len(training.samples)}
    if point and (seconds := configuration.seconds):
        costs = time_and_cost(seconds, configuration.settings.devices, info.price, point.gpu_watts)
        figures |= {f"pooled_{name}": value for name, value in costs.items()}
        samples = training.samples
        spread = statistics.stdev(samples) / statistics.fmean(samples) if len(samples) > 1 else 0
        if spread := math.hypot(spread, point.timing.spread or 0):
            figures["pooled_time_to_target_sd"] = seconds * spread
    return figures


def _timing(point: ScalingPoint, lost: LostTime | None) -> dict[str, float]:
    """Returns the point's pooled speed, and how it compares with its baseline."""
    figures = {"pooled_timings": len(point.pooled), "pooled_samples_per_sec": point.samples_per_sec}
    figures |= {"measured_batch_size": point.measured[0].ran_with.global_batch} if point.settings.command else {}
    figures |= {"pooled_tokens_per_sec": point.tokens_per_sec} if point.tokens_per_sec else {}
    of_gpus = {"pooled_gpu_watts": point.gpu_watts, "pooled_gpu_utilization": point.gpu_utilization}
    figures |= {name: value for name, value in of_gpus.items() if value is not None}
    if point.epoch_samples:
        figures["pooled_sec_per_epoch"] = seconds = point.epoch_samples * point.timing.seconds_per_sample
        figures |= {"pooled_sec_per_epoch_sd": seconds * point.timing.spread} if point.timing.spread else {}
    if scaling := point.scaling:
        figures |= scaling.metrics() | {"baseline_devices": scaling.baseline_devices}
        figures |= zip(("scaling_efficiency_low", "scaling_efficiency_high"), scaling.interval or (), strict=False)
    return figures | ({"main_limit_fraction": lost.fraction} if lost else {})
