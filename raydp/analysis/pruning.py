"""Decides when a search stops a trial early, from the trials that have finished."""

import math
from collections.abc import Sequence

from raydp.analysis.best import scored
from raydp.analysis.target import target_metrics
from raydp.core.records import Objective, TrialRecord
from raydp.core.spec import StopRule

MIN_FINISHED = 3
GRACE = 0.1  # the fraction of a trial that stands in for an epoch, where it is not measured in whole epochs
SLACK = 0.1  # the fraction of its gap to a good final score by which a trial may lag; noise on a plateau is far less
TOO_LATE = 2  # a trial may take this many times the best time so far, which leaves room for noise in the timings


def pruning_rule(records: Sequence[TrialRecord], objective: Objective, target: float | None, devices: int) -> StopRule:
    """Returns the rule that prunes a trial on `devices` once it is far behind the trials in `records`."""
    if objective == "accuracy":
        return StopRule(thresholds=_thresholds(scored(records)))
    name, divisor = ("time_to_target", 1) if objective == "time_to_target" else ("device_seconds_to_target", devices)
    best = min((target_metrics(record, target, None).get(name, math.inf) for record in records), default=math.inf)
    return StopRule(seconds=TOO_LATE * best / divisor)


def _thresholds(finished: list[TrialRecord]) -> tuple[tuple[float, float], ...]:
    """Returns pairs of a `_progress` and the quality that a trial must have from then on.

    A trial is pruned when it is clearly behind where each trial of the better half was an epoch earlier. So it may stay
    on a plateau for an epoch longer than the slowest starter that ended well.
    """
    if len(finished) < MIN_FINISHED:
        return ()
    good = sorted(finished, key=lambda record: record.quality or 0)[len(finished) // 2 :]
    curves = [_qualities(record) for record in good]
    length, final = curves[0][-1][0], max(quality for _, quality in curves[0])
    in_epochs = good[0].epoch_samples and not good[0].trial.settings.steps and length >= 1
    thresholds, grace = [], 1 if in_epochs else GRACE * length
    for progress in sorted({progress for progress, _ in curves[0]}):
        level = min(max((quality for at, quality in curve if at <= progress), default=-math.inf) for curve in curves)
        thresholds.append((progress + grace, (level - SLACK * final) / (1 - SLACK)))
    return tuple(thresholds)


def _qualities(record: TrialRecord) -> list[tuple[float, float]]:
    """Returns the progress and the quality at each evaluation. A missing quality is minus infinity."""
    assert record.started
    qualities = ((each.step, record.started.quality(each.metrics)) for each in record.evaluations)
    return [(_progress(record, step), -math.inf if quality is None else quality) for step, quality in qualities]


def _progress(record: TrialRecord, step: int) -> float:
    return record.trial.settings.progress(step, record.samples_by(step), record.epoch_samples)
