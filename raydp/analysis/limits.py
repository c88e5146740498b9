"""Finds the device count up to which scaling is efficient, and the part of the step that limits it."""

import statistics
from dataclasses import dataclass
from typing import Literal

from raydp.analysis.scaling import Curve, ScalingPoint, distinct_counts

MIN_EFFICIENCY = 0.7  # the efficiency below which more devices are not worth their price
Cause = Literal["data", "compute", "allreduce", "straggler"]


@dataclass(frozen=True, kw_only=True)
class Limit:
    """Says where a scaling curve first falls below `MIN_EFFICIENCY`, and why."""

    efficient_devices: int  # the most devices before it does
    point: ScalingPoint  # the first point that is below it, or else the last one
    cause: Cause | None  # what loses the most time at that point, compared with ideal scaling
    fraction: float  # of the lost time that is due to that cause


def find_limit(curve: Curve) -> Limit | None:
    """Returns the limit of a curve, or None if it has fewer than two device counts to compare."""
    points = distinct_counts([point for point in curve if point.scaling])
    if len(points) < 2:
        return None
    below = next((point for point in points if point.scaling and point.scaling.efficiency < MIN_EFFICIENCY), None)
    efficient, point = points[points.index(below) - 1 if below else -1], below or points[-1]
    ideal, actual = _device_seconds_per_sample(points[0]), _device_seconds_per_sample(point)
    lost = {cause: actual[cause] - ideal[cause] for cause in ideal if actual.get(cause, 0) > ideal[cause]}
    cause = max(lost, key=lambda cause: lost[cause], default=None)
    fraction = lost[cause] / sum(lost.values()) if cause else 0
    return Limit(efficient_devices=efficient.devices, point=point, cause=cause, fraction=fraction)


def _device_seconds_per_sample(point: ScalingPoint) -> dict[Cause, float]:
    """Returns the device time of one sample, divided among the causes. Under ideal scaling it stays constant."""
    if not (parts := point.step_ms):
        return {}
    waiting = statistics.fmean(record.speed.straggler_ms for record in point.measured if record.speed)
    busy = sum(parts.values()) - parts["allreduce"]
    typical = 1 - waiting / busy  # scales the parts, which are the busiest rank's, to a typical rank
    costs: dict[Cause, float] = {
        "data": parts["data"] * typical,
        "compute": (busy - parts["data"]) * typical,
        "allreduce": parts["allreduce"],
        "straggler": waiting,
    }
    return {cause: part / sum(parts.values()) * point.devices / point.samples_per_sec for cause, part in costs.items()}
