"""Do two runs' losses agree, and is one of them slower?"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from raydp.analysis.scaling import margin
from raydp.analysis.steady import MIN_POINTS, Steady, steady_state
from raydp.core.comparable import ComparableRun, Points
from raydp.core.errors import InputError

MUST_MOVE = 5  # times the tolerance
MIN_PAIRS = 4


@dataclass(frozen=True)
class LossComparison:
    verdict: Literal["match", "differ", "inconclusive"]
    steps: int
    max_rel_diff: float
    max_step: int
    median_rel_diff: float
    drift: float  # B's mean lead over A in the last quarter of the steps, less that in the first
    first_step_over: int | None
    tolerance: float
    not_finite: int  # losses, of either side
    last_steps: tuple[int, int]  # that each side has
    span: tuple[int, int]  # the first and the last step compared


@dataclass(frozen=True)
class SpeedComparison:
    verdict: Literal["same", "slower", "faster", "inconclusive"]
    ratio: float | None  # B's throughput over A's
    interval: tuple[float, float] | None
    threshold: float
    repeats: tuple[int, int]
    rates: tuple[float, float] | None = None
    warmup_steps: tuple[int | None, int | None] = (None, None)  # the first steady step, where it had to be found
    moved: tuple[str, float, float] | None = None  # the part of the step that changed most, and its ms on each side
    reason: str | None = None  # why it is inconclusive


def relative_differences(one: Points, other: Points, steps: range) -> Points:
    """B less A, over A. Losses under a thousandth of the median are mostly rounding, so that is the least divisor."""
    common = [step for step in one if step in other and step in steps]
    if not common:
        spans = " and ".join(f"{min(each):,}–{max(each):,}" for each in (one, other))
        within = " within --steps" if steps != range(2**62) else ""
        raise InputError(f"The losses have no step in common{within}: they are at {spans}.")
    first, second = (np.array([each[step] for step in common]) for each in (one, other))
    finite = np.isfinite(first) & np.isfinite(second)
    floor = max(1e-3 * float(np.median(np.abs(first[finite]))) if finite.any() else 0, 1e-300)
    with np.errstate(invalid="ignore"):
        differences = np.where(finite, (second - first) / np.maximum(np.abs(first), floor), np.inf)
    differences[~np.isfinite(first) & ~np.isfinite(second)] = 0  # both blew up
    return dict(zip(common, differences.tolist(), strict=True))


def compare_losses(one: Points, other: Points, tolerance: float, steps: range) -> LossComparison:
    signed = relative_differences(one, other, steps)
    sizes = {step: abs(difference) for step, difference in signed.items()}
    over = next((step for step, size in sizes.items() if size > tolerance), None)
    losses = [one[step] for step in signed if math.isfinite(one[step])] or [0.0]
    low, high = np.percentile(losses, [5, 95])
    not_finite = sum(not math.isfinite(loss) for side in (one, other) for step, loss in side.items() if step in steps)
    moved = high - low > MUST_MOVE * tolerance * max(abs(low), abs(high)) and not not_finite
    values, quarter = list(signed.values()), max(1, len(signed) // 4)
    worst = max(sizes, key=sizes.__getitem__)
    return LossComparison(
        verdict="differ" if over is not None else "match" if moved else "inconclusive",
        steps=len(sizes),
        max_rel_diff=sizes[worst],
        max_step=worst,
        median_rel_diff=statistics.median(sizes.values()),
        drift=(sum(values[-quarter:]) - sum(values[:quarter])) / quarter,
        first_step_over=over,
        tolerance=tolerance,
        not_finite=not_finite,
        last_steps=(max(one), max(other)),
        span=(min(sizes), max(sizes)),
    )


def compare_speeds(ones: Sequence[ComparableRun], others: Sequence[ComparableRun], threshold: float) -> SpeedComparison:
    """Each side is one run, or repeats of it."""
    repeats = len(ones), len(others)
    if len(units := {run.rate_unit for run in (*ones, *others)}) > 1:
        return SpeedComparison(
            verdict="inconclusive",
            ratio=None,
            interval=None,
            threshold=threshold,
            repeats=repeats,
            reason=f"the units differ: {' and '.join(sorted(units))}",
        )
    first, second = ([each for run in side if (each := steady_state(run.rates, run.warm))] for side in (ones, others))
    if (len(first), len(second)) != repeats:
        return SpeedComparison(
            verdict="inconclusive",
            ratio=None,
            interval=None,
            threshold=threshold,
            repeats=repeats,
            reason="a run never reaches a steady rate",
        )
    rates = (
        statistics.geometric_mean(each.rate for each in first),
        statistics.geometric_mean(each.rate for each in second),
    )
    ratio, factor = rates[1] / rates[0], _interval_factor(first, second)
    interval = (ratio / factor, ratio * factor) if factor else None
    verdict: Literal["same", "slower", "faster", "inconclusive"] = "inconclusive"
    reason = None
    if interval is None:
        reason = f"a run has fewer than {MIN_POINTS} steady points"
    elif interval[0] >= 1 - threshold and interval[1] <= 1 + threshold:
        verdict = "same"
    elif ratio < 1 - threshold and (interval[1] < 1 or _sinks(first, second, threshold)):
        verdict = "slower"
    elif ratio > 1 + threshold and interval[0] > 1:
        verdict = "faster"
    else:
        reason = "the timings are too noisy for this threshold"
    warmups = (None if ones[0].warm else first[0].first_step), (None if others[0].warm else second[0].first_step)
    return SpeedComparison(
        verdict=verdict,
        ratio=ratio,
        interval=interval,
        threshold=threshold,
        repeats=repeats,
        rates=rates,
        warmup_steps=warmups,
        moved=_moved(ones, others),
        reason=reason,
    )


def _sinks(first: list[Steady], second: list[Steady], threshold: float) -> bool:
    """Whether B ends below all of A, as throttling or a leak makes it. Such a trend is no noise, though it widens
    the interval as noise would."""
    if not all(each.batches for each in (*first, *second)):
        return False
    lowest = min(rate for each in first for rate in each.batches)
    return max(rate for each in second for rate in each.batches[-3:]) < (1 - threshold) * lowest


def _interval_factor(first: list[Steady], second: list[Steady]) -> float | None:
    """The factor that gives a 95% interval on the ratio."""
    sides = [_uncertainty(side) for side in (first, second)]
    if None in sides:
        return None
    (one, one_degrees), (other, other_degrees) = (side for side in sides if side)
    variance = one + other
    degrees = variance**2 / (one**2 / one_degrees + other**2 / other_degrees) if variance else 1.0  # Welch's
    if len(first) == len(second) >= MIN_PAIRS:  # pairing takes out the drift that interleaved repeats share
        gaps = [math.log(b.rate / a.rate) for a, b in zip(first, second, strict=True)]
        within = statistics.fmean(each.variance or 0.0 for each in (*first, *second))
        variance, degrees = max(statistics.variance(gaps), 2 * within) / len(gaps), len(gaps) - 1
    return math.exp(margin(variance, degrees))


def _uncertainty(side: list[Steady]) -> tuple[float, float] | None:
    if len(side) == 1:
        return None if side[0].variance is None else (side[0].variance, side[0].degrees)
    within = statistics.fmean(each.variance or 0.0 for each in side)
    return max(statistics.variance(math.log(each.rate) for each in side), within) / len(side), len(side) - 1.0


def _moved(ones: Sequence[ComparableRun], others: Sequence[ComparableRun]) -> tuple[str, float, float] | None:
    names = [name for name in ones[0].metrics if name.startswith("step_ms/")]
    changes = []
    for name in (name for name in names if all(name in run.metrics for run in (*ones, *others))):
        before, after = (statistics.fmean(run.metrics[name] for run in side) for side in (ones, others))
        changes.append((name.removeprefix("step_ms/"), before, after))
    return max(changes, key=lambda change: abs(change[2] - change[1]), default=None)
