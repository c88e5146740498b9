"""What a searched trial has to keep up with, given those that have finished."""

import math
from collections.abc import Sequence

from raydp.analysis.best import scored
from raydp.analysis.target import target_metrics
from raydp.core.records import Objective, TrialRecord
from raydp.core.spec import StopRule

MIN_FINISHED = 3
GRACE = 0.1  # of a trial, where the data has no epochs
SLACK = 0.1  # of the way that is left to a good result; on a shared plateau, noise is far less than that
TOO_LATE = 2  # times the best so far, which leaves room for noise in the timings


def pruning_rule(records: Sequence[TrialRecord], objective: Objective, target: float | None, devices: int) -> StopRule:
    if objective == "accuracy":
        return StopRule(thresholds=_thresholds(scored(records)))
    name, share = ("time_to_target", 1) if objective == "time_to_target" else ("device_seconds_to_target", devices)
    best = min((target_metrics(record, target, None).get(name, math.inf) for record in records), default=math.inf)
    return StopRule(seconds=TOO_LATE * best / share)


def _thresholds(finished: list[TrialRecord]) -> tuple[tuple[float, float], ...]:
    """A trial is pruned when it is clearly behind where each of the better half was an epoch earlier.

    So it may stay on a plateau for an epoch longer than the slowest starter that came good.
    """
    if len(finished) < MIN_FINISHED:
        return ()
    good = sorted(finished, key=lambda record: record.quality or 0)[len(finished) // 2 :]
    curves = [_best_so_far(record) for record in good]
    thresholds, grace = [], good[0].epoch_samples or GRACE * curves[0][-1][0]
    for samples in sorted({samples for samples, _ in curves[0]}):
        level = min(max((value for at, value in curve if at <= samples), default=-math.inf) for curve in curves)
        thresholds.append((samples + grace, (level - SLACK * curves[0][-1][1]) / (1 - SLACK)))
    return tuple(thresholds)


def _best_so_far(record: TrialRecord) -> list[tuple[float, float]]:
    assert record.started
    curve, best = list[tuple[float, float]](), -math.inf
    for evaluation in record.evaluations:
        quality = record.started.quality(evaluation.metrics)
        best = max(best, -math.inf if quality is None else quality)
        curve.append((record.samples_by(evaluation.step), best))
    return curve
