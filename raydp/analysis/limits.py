"""Finds the device count up to which scaling is efficient, and the part of the step that limits it."""

import math
import statistics
from dataclasses import dataclass

from raydp.analysis.scaling import Curve, ScalingPoint

MIN_EFFICIENCY = 0.7  # the efficiency below which more devices are not worth their price
NEARLY_IDEAL = 0.98  # above this efficiency, too little time is lost to say where


@dataclass(frozen=True, kw_only=True)
class Limit:
    """Says how far a scaling curve is efficient."""

    efficient: ScalingPoint  # the fastest point with an efficiency of at least `MIN_EFFICIENCY`
    point: ScalingPoint  # the one after it, or the same if it is the last


@dataclass(frozen=True, kw_only=True)
class LostTime:
    """Says where a point loses the most time, compared with ideal scaling."""

    part: str  # one of STEP_PARTS, or `straggler`
    fraction: float  # of all the lost time


def is_efficient(point: ScalingPoint | None) -> bool:
    """Returns whether the point's efficiency, as it is shown, is at least `MIN_EFFICIENCY`."""
    return bool(point and point.scaling and round(point.scaling.efficiency, 2) >= MIN_EFFICIENCY)


def find_limit(curve: Curve) -> Limit | None:
    """Returns the limit of a curve, or None if it has fewer than two device counts to compare."""
    points = [point for point in curve if point.scaling]
    if len(points) < 2:
        return None
    efficient = max(filter(is_efficient, points), key=lambda point: point.samples_per_sec)
    return Limit(efficient=efficient, point=points[min(points.index(efficient) + 1, len(points) - 1)])


def lost_times(curve: Curve) -> dict[ScalingPoint, LostTime]:
    """Returns the main loss of each point that falls short of ideal scaling, if its step has parts."""
    points, found = [point for point in curve if point.scaling], {}
    for point in points:
        ideal, actual = _device_seconds_per_sample(points[0]), _device_seconds_per_sample(point)
        lost = {part: actual[part] - ideal[part] for part in ideal if actual.get(part, 0) > ideal[part]}
        if lost and point.scaling and point.scaling.efficiency < NEARLY_IDEAL:
            part = max(lost, key=lost.__getitem__)
            found[point] = LostTime(part=part, fraction=lost[part] / math.fsum(lost.values()))
    return found


def _device_seconds_per_sample(point: ScalingPoint) -> dict[str, float]:
    """Returns the device time of one sample, divided among the parts. Under ideal scaling it stays constant."""
    if not (parts := point.step_ms):
        return {}
    waiting = statistics.fmean(record.speed.straggler_ms for record in point.pooled if record.speed)
    busy = sum(parts.values()) - parts["allreduce"]
    typical = 1 - waiting / busy  # scales the parts, which are the busiest rank's, to a typical rank
    costs = {name: ms * typical for name, ms in parts.items()} | {"allreduce": parts["allreduce"], "straggler": waiting}
    return {name: ms / sum(parts.values()) * point.devices / point.samples_per_sec for name, ms in costs.items()}
