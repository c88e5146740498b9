"""Finds where the warm-up ends in a series of rates, and estimates the throughput after it."""

from dataclasses import dataclass

import numpy as np

from raydp.core.comparable import Points

MIN_POINTS = 10  # with fewer steady points, there is no interval
BLOCKS = 10


@dataclass(frozen=True, kw_only=True)
class Steady:
    """Describes the rates after the warm-up. With under `MIN_POINTS` of them, it has no variance and no blocks."""

    rate: float  # the harmonic mean, which is the total work divided by the total time
    first_step: int
    variance: float | None = None  # of the logarithm of `rate`
    degrees: float = 0.0  # of freedom
    block_rates: tuple[float, ...] = ()  # the rate in each of `BLOCKS` consecutive blocks


def steady_state(rates: Points, warm: bool = False) -> Steady | None:
    """Returns the steady state of `rates`, or None if they never settle. With `warm`, they hold no warm-up."""
    values = np.nan_to_num(np.array(list(rates.values())), nan=0, posinf=0)
    if len(values) < 2:
        return None
    start = 0 if warm else _end_of_warmup(values)
    values = values[start:]
    if len(values) < 2 or values.min() <= 0 or (not warm and _is_unsettled(values)):
        return None
    times = 1 / values
    rate, first_step = float(1 / times.mean()), list(rates)[start]
    if len(times) < MIN_POINTS:
        return Steady(rate=rate, first_step=first_step)
    variance, degrees = _variance_of_mean(times / times.mean())
    block_rates = tuple(float(1 / block.mean()) for block in np.array_split(times, BLOCKS))
    return Steady(rate=rate, first_step=first_step, variance=variance, degrees=degrees, block_rates=block_rates)


def _end_of_warmup(values: np.ndarray) -> int:
    """Returns the index of the first rate that is within the scatter of the second half, and is not a lone spike."""
    late = values[len(values) // 2 :]
    level = np.median(late)
    scatter = 1.4826 * np.median(np.abs(late - level))  # the median absolute deviation, as a standard deviation
    reached = values >= level - max(1.5 * scatter, 0.005 * level)
    lasting = np.append(values[1:] >= level - max(4 * scatter, 0.05 * level), True)
    return int(np.argmax(reached & lasting))


def _is_unsettled(values: np.ndarray) -> bool:
    """Returns whether a few rates differ by over 3%, or many rise by over 2% from each fifth to the next."""
    if len(values) < MIN_POINTS:
        return bool(values.max() > 1.03 * values.min())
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
