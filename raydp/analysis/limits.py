"""Where scaling stops paying, and what limits it."""

import statistics
from dataclasses import dataclass
from typing import Literal

from raydp.analysis.scaling import Curve, ScalingPoint

MIN_EFFICIENCY = 0.7  # the efficiency below which more devices are not worth their price
Cause = Literal["data", "compute", "allreduce", "straggler"]


@dataclass(frozen=True)
class Limit:
    paying: ScalingPoint  # the most devices up to which scaling pays
    beyond: ScalingPoint | None  # the next count, if one was tried
    cause: Cause | None  # of the loss against ideal scaling, at `beyond` or else at `paying`
    share: float  # of that loss


def find_limit(curve: Curve) -> Limit | None:
    """None with under two device counts to compare."""
    fair: dict[int, ScalingPoint] = {}
    for point in (point for point in curve if point.scaling):
        fair.setdefault(point.devices, point)  # an undisturbed timing comes before a contended one
    if len(fair) < 2:
        return None
    points = list(fair.values())
    beyond = next((point for point in points if point.scaling and point.scaling.efficiency < MIN_EFFICIENCY), None)
    paying = points[points.index(beyond) - 1 if beyond else -1]
    ideal, actual = _cost_of_a_sample(points[0]), _cost_of_a_sample(beyond or paying)
    lost = {cause: actual[cause] - ideal[cause] for cause in ideal if actual.get(cause, 0) > ideal[cause]}
    cause = max(lost, key=lambda cause: lost[cause], default=None)
    return Limit(paying=paying, beyond=beyond, cause=cause, share=lost[cause] / sum(lost.values()) if cause else 0)


def _cost_of_a_sample(point: ScalingPoint) -> dict[Cause, float]:
    """In device time, which ideal scaling keeps level."""
    if not (parts := point.step_ms):
        return {}
    waiting = statistics.fmean(record.speed.straggler_ms for record in point.measured if record.speed)
    own = sum(parts.values()) - parts["allreduce"]
    typical = 1 - waiting / own  # the parts are the busiest rank's
    costs: dict[Cause, float] = {
        "data": parts["data"] * typical,
        "compute": (own - parts["data"]) * typical,
        "allreduce": parts["allreduce"],
        "straggler": waiting,
    }
    return {cause: part / sum(parts.values()) * point.devices / point.samples_per_sec for cause, part in costs.items()}
