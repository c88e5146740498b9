"""Decides whether the losses of two runs agree, and whether one of them is slower. A is the reference for B."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from raydp.analysis.scaling import margin
from raydp.analysis.steady import MIN_POINTS, Steady, steady_speed
from raydp.core.comparable import ComparableRun, Points
from raydp.core.errors import InputError

ALL_STEPS = range(2**62)
MIN_LOSS_CHANGE = 5  # losses match only if they have moved by this many times the tolerance
MIN_PAIRS = 4  # from this many repeats on each side, they are compared in pairs
CLEAR_LEAD = 1.2  # with no interval, a side is faster only if each of its rates is this many times any of the other's


@dataclass(frozen=True, kw_only=True)
class LossComparison:
    """Says how far B's losses are from A's, at the steps that both have."""

    verdict: Literal["match", "differ", "inconclusive"]
    steps: int
    max_rel_diff: float
    max_step: int
    median_rel_diff: float
    drift: float  # the mean relative difference in the last quarter of the steps, minus that in the first
    first_step_over: int | None
    tolerance: float
    not_finite: int  # the number of such losses, on both sides
    differences: Points  # (B - A) / |A| at each step


@dataclass(frozen=True, kw_only=True)
class SpeedComparison:
    """Says how B's throughput compares with A's. Each pair has A's value first."""

    threshold: float
    repeats: tuple[int, int]
    verdict: Literal["same", "slower", "faster", "inconclusive"] = "inconclusive"
    reason: str | None = None  # why it is inconclusive
    ratio: float | None = None  # B's throughput divided by A's
    interval: tuple[float, float] | None = None  # the 95% interval of that ratio
    rates: tuple[float, float] | None = None
    unit: str | None = None  # of those rates
    warmup_steps: tuple[int | None, int | None] = (None, None)  # the first steady step, where it had to be found
    moved: tuple[str, float, float] | None = None  # the part of the step that changed most, and its ms on each side


class NoCommonStep(InputError):
    """Two runs have losses, but none that can be set against each other."""


def compare_losses(one: Points, other: Points, tolerance: float, steps: range) -> LossComparison:
    """Compares two runs' losses within `steps`. Agreement is inconclusive if the loss has hardly moved."""
    differences = _relative_differences(one, other, steps)
    sizes = {step: abs(difference) for step, difference in differences.items()}
    over = next((step for step, size in sizes.items() if size > tolerance), None)
    low, high = np.percentile([one[step] for step in differences if math.isfinite(one[step])] or [0.0], [5, 95])
    not_finite = sum(not math.isfinite(loss) for side in (one, other) for step, loss in side.items() if step in steps)
    moved = high - low > MIN_LOSS_CHANGE * tolerance * max(abs(low), abs(high)) and not not_finite
    values, quarter = list(differences.values()), max(1, len(differences) // 4)
    return LossComparison(
        verdict="differ" if over is not None else "match" if moved else "inconclusive",
        steps=len(sizes),
        max_rel_diff=max(sizes.values()),
        max_step=max(sizes, key=lambda step: sizes[step]),
        median_rel_diff=statistics.median(sizes.values()),
        drift=(sum(values[-quarter:]) - sum(values[:quarter])) / quarter,
        first_step_over=over,
        tolerance=tolerance,
        not_finite=not_finite,
        differences=differences,
    )


def _relative_differences(one: Points, other: Points, steps: range) -> Points:
    """Returns `(B - A) / |A|` at each common step, and zero where neither loss is finite.

    A loss under a thousandth of the median is mostly rounding, so the divisor is never smaller than that.
    """
    common = [step for step in one if step in other and step in steps]
    if not common:
        spans = " and ".join(f"{min(each):,}–{max(each):,}" for each in (one, other))
        within = " within --steps" if steps != ALL_STEPS else ""
        raise NoCommonStep(f"The losses have no step in common{within}: they are at {spans}.")
    first, second = (np.array([each[step] for step in common]) for each in (one, other))
    finite = np.isfinite(first) & np.isfinite(second)
    floor = max(1e-3 * float(np.median(np.abs(first[finite]))) if finite.any() else 0, 1e-300)
    with np.errstate(invalid="ignore", over="ignore"):
        differences = np.where(finite, (second - first) / np.maximum(np.abs(first), floor), np.inf)
    differences[~np.isfinite(first) & ~np.isfinite(second)] = 0
    return dict(zip(common, differences.tolist(), strict=True))


def compare_speeds(ones: Sequence[ComparableRun], others: Sequence[ComparableRun], threshold: float) -> SpeedComparison:
    """Compares the steady throughput of two sides, each of which is one run or several repeats of it."""
    result = SpeedComparison(threshold=threshold, repeats=(len(ones), len(others)))
    if len(units := {run.rate_unit for run in (*ones, *others)}) > 1:
        return replace(result, reason=f"the units differ: {' and '.join(sorted(units))}")
    result = replace(result, unit=units.pop())
    first, second = ([each for run in side if (each := steady_speed(run))] for side in (ones, others))
    if (len(first), len(second)) != result.repeats:
        return replace(result, reason="a run never reaches a steady rate")

    before, after = (statistics.geometric_mean(each.rate for each in side) for side in (first, second))
    warmups = (None if ones[0].warm else first[0].first_step), (None if others[0].warm else second[0].first_step)
    ratio, moved = after / before, _most_changed_part(ones, others)
    result = replace(result, ratio=ratio, rates=(before, after), warmup_steps=warmups, moved=moved)
    if any(len(side) == 1 and side[0].variance is None for side in (first, second)):
        lead = max(CLEAR_LEAD, 1 + threshold, 1 / (1 - threshold))
        if _leads(second, first, lead) or _leads(first, second, lead):
            return replace(result, verdict="faster" if ratio > 1 else "slower")
        return replace(result, reason=f"a run has fewer than {MIN_POINTS} steady points")

    factor = _interval_factor(first, second)
    low, high = ratio / factor, ratio * factor
    result = replace(result, interval=(low, high))
    if low >= 1 - threshold and high <= 1 + threshold:
        return replace(result, verdict="same")
    if ratio < 1 - threshold and (high < 1 or _ends_slower(first, second, threshold)):
        return replace(result, verdict="slower")
    if ratio > 1 + threshold and low > 1:
        return replace(result, verdict="faster")
    return replace(result, reason="the timings are too noisy for this threshold")


def _leads(one: list[Steady], other: list[Steady], factor: float) -> bool:
    """Returns whether the lowest rate of one side is at least `factor` times the highest of the other."""
    return min(each.extremes[0] for each in one) >= factor * max(each.extremes[1] for each in other)


def _ends_slower(first: list[Steady], second: list[Steady], threshold: float) -> bool:
    """Returns whether B ends slower than A ever was, as happens with throttling or a leak.

    Such a trend widens the interval as noise would, but it is not noise.
    """
    if not all(each.block_rates for each in (*first, *second)):
        return False
    lowest = min(rate for each in first for rate in each.block_rates)
    return max(rate for each in second for rate in each.block_rates[-3:]) < (1 - threshold) * lowest


def _interval_factor(first: list[Steady], second: list[Steady]) -> float:
    """Returns the factor by which the ends of the 95% interval differ from the ratio of the throughputs.

    Enough repeats are compared in pairs, which cancels the drift that interleaved runs have in common. Otherwise the
    interval is Welch's.
    """
    if len(first) == len(second) >= MIN_PAIRS:
        gaps = [math.log(b.rate / a.rate) for a, b in zip(first, second, strict=True)]
        within = statistics.fmean(each.variance or 0.0 for each in (*first, *second))
        return math.exp(margin(max(statistics.variance(gaps), 2 * within) / len(gaps), len(gaps) - 1))
    (one, one_degrees), (other, other_degrees) = _uncertainty(first), _uncertainty(second)
    variance = one + other
    degrees = variance**2 / (one**2 / one_degrees + other**2 / other_degrees) if variance else 1.0
    return math.exp(margin(variance, degrees))


def _uncertainty(side: list[Steady]) -> tuple[float, float]:
    """Returns the variance of the logarithm of one side's mean rate, and its degrees of freedom."""
    within = statistics.fmean(each.variance or 0.0 for each in side)
    if len(side) == 1:
        return within, side[0].degrees
    return max(statistics.variance(math.log(each.rate) for each in side), within) / len(side), len(side) - 1.0


def _most_changed_part(
    ones: Sequence[ComparableRun], others: Sequence[ComparableRun]
) -> tuple[str, float, float] | None:
    """Returns the part of a step whose time changed most, and its milliseconds on each side."""
    changes = []
    for name in ones[0].metrics:
        if name.startswith("step_ms/") and all(name in run.metrics for run in (*ones, *others)):
            before, after = (statistics.fmean(run.metrics[name] for run in side) for side in (ones, others))
            changes.append((name.removeprefix("step_ms/"), before, after))
    return max(changes, key=lambda change: abs(change[2] - change[1]), default=None)
