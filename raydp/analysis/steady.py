"""Finds where the warm-up ends in a series of rates, and estimates the throughput after it."""

from dataclasses import dataclass, replace

import numpy as np

from raydp.core.comparable import ComparableRun, Points

MIN_POINTS = 10  # with fewer steady points, there is no interval
BLOCKS = 10
MAX_RATE = 1e50  # a rate beyond this or its inverse counts as zero, as sums of such rates or times could overflow


@dataclass(frozen=True, kw_only=True)
class Steady:
    """Describes the rates after the warm-up. With under `MIN_POINTS` of them, it has no variance and no blocks."""

    rate: float  # the harmonic mean, which is the total work divided by the total time
    first_step: int
    extremes: tuple[float, float]  # the lowest and the highest of the rates
    variance: float | None = None  # of the logarithm of `rate`
    degrees: float = 0.0  # of freedom
    block_rates: tuple[float, ...] = ()  # the rate in each of `BLOCKS` consecutive blocks


def steady_speed(run: ComparableRun) -> Steady | None:
    """Returns the steady state of a run's rates, or None if they never settle."""
    return steady_state(run.rates, run.warm, run.rate_weights)


def steady_state(rates: Points, warm: bool = False, weights: Points | None = None) -> Steady | None:
    """Returns the steady state of `rates`, or None if they never settle.

    With `warm`, no warm-up is sought in them. `weights` has the number of steps that each rate covers, if that varies.
    """
    values = np.array([rate if 1 / MAX_RATE < rate < MAX_RATE else 0.0 for rate in rates.values()])
    fewest = 1 if warm else 2
    if len(values) < fewest:
        return None
    start = 0 if warm else _end_of_warmup(values)
    values = values[start:]
    if len(values) < fewest or values.min() == 0 or (not warm and _is_unsettled(values)):
        return None
    steps = np.array([weights[step] for step in rates][start:]) if weights else np.ones(len(values))
    times, mean = 1 / values, np.average(1 / values, weights=steps)
    extremes = float(values.min()), float(values.max())
    steady = Steady(rate=float(1 / mean), first_step=list(rates)[start], extremes=extremes)
    if len(times) < MIN_POINTS:
        return steady
    variance, degrees = _variance_of_mean((times / mean - 1) * steps / steps.mean())
    blocks = zip(np.array_split(times, BLOCKS), np.array_split(steps, BLOCKS), strict=True)
    block_rates = tuple(float(1 / np.average(block, weights=counts)) for block, counts in blocks)
    return replace(steady, variance=variance, degrees=degrees, block_rates=block_rates)


def _end_of_warmup(values: np.ndarray) -> int:
    """Returns the index of the first rate that is within the scatter of the second half, and is not a lone spike."""
    late = values[len(values) // 2 :]
    level = np.median(late)
    scatter = 1.4826 * np.median(np.abs(late - level))  # the median absolute deviation, as a standard deviation
    reached = values >= level - max(1.5 * scatter, 0.005 * level)
    lasting = np.append(values[1:] >= level - max(4 * scatter, 0.05 * level), True)
    return int(np.argmax(reached & lasting))


def _is_unsettled(values: np.ndarray) -> bool:
    """Returns whether many rates rise by over 2% from each fifth to the next, or a few are too far apart to trust.

    A few have to be within 3%, unless there are five or more that scatter so little that their mean is as precise.
    """
    if len(values) < MIN_POINTS:
        scatters = len(values) >= 5 and (values[1:] < values[:-1]).any()
        error = np.std(values / values.max(), ddof=1) / np.sqrt(len(values))
        return bool(values.max() > 1.03 * values.min() and not (scatters and error < 0.03))
    fifths = np.array([np.median(part) for part in np.array_split(values, 5)])
    return bool((fifths[1:] > 1.02 * fifths[:-1]).all())


def _variance_of_mean(values: np.ndarray) -> tuple[float, float]:
    """Returns the variance of the mean of a correlated series, and its degrees of freedom.

    It is the larger of two estimates: one from the effective sample size that the lag-1 autocorrelation gives, and one
    from the means of consecutive blocks.
    """
    count, centred = len(values), values - values.mean()
    if not centred.any():
        return 0.0, count - 1.0
    correlation = float(centred[1:] @ centred[:-1] / (centred @ centred))
    correlation = min(max(correlation + (1 + 3 * correlation) / count, 0.0), 0.95)  # the plain estimate is biased low
    effective = max(2.0, count * (1 - correlation) / (1 + correlation))
    block_variance = float(np.var([block.mean() for block in np.array_split(values, BLOCKS)], ddof=1))
    return max((float(values.var(ddof=1)) / effective, effective - 1), (block_variance / BLOCKS, BLOCKS - 1.0))
