"""Finds where warm-up ends in a series of rates, and how well the rest pins down the throughput."""

from dataclasses import dataclass

import numpy as np

from raydp.core.comparable import Points

MIN_POINTS = 10  # for an interval
BATCHES = 10


@dataclass(frozen=True)
class Steady:
    rate: float  # the harmonic mean, which is work over time
    first_step: int
    variance: float | None  # of the rate's logarithm; None with too few points
    degrees: float
    batches: tuple[float, ...]  # the rate in ten consecutive stretches


def steady_state(rates: Points, warm: bool = False) -> Steady | None:
    """None if the rates never settle."""
    values = np.nan_to_num(np.array(list(rates.values())), nan=0, posinf=0)
    if len(values) < 2:
        return None
    start = 0 if warm else _end_of_warmup(values)
    values = values[start:]
    if len(values) < 2 or values.min() <= 0 or (not warm and _is_unsettled(values)):
        return None
    times = 1 / values
    if len(times) < MIN_POINTS:
        return Steady(
            rate=float(1 / times.mean()), first_step=list(rates)[start], variance=None, degrees=0.0, batches=()
        )
    batches = tuple(float(1 / part.mean()) for part in np.array_split(times, BATCHES))
    return Steady(float(1 / times.mean()), list(rates)[start], *_variance_of_mean(times / times.mean()), batches)


def _end_of_warmup(values: np.ndarray) -> int:
    """The first point that comes up to the second half's level, less its scatter, and is no lone spike."""
    late = values[len(values) // 2 :]
    level = np.median(late)
    scatter = 1.4826 * np.median(np.abs(late - level))
    reached = values >= level - max(1.5 * scatter, 0.005 * level)
    lasting = np.append(values[1:] >= level - max(4 * scatter, 0.05 * level), True)
    return int(np.argmax(reached & lasting))


def _is_unsettled(values: np.ndarray) -> bool:
    """A few points have to agree within 3%. Many must not rise by 2% from each fifth to the next."""
    if len(values) < MIN_POINTS:
        return bool(values.max() > 1.03 * values.min())
    fifths = np.array([np.median(part) for part in np.array_split(values, 5)])
    return bool((fifths[1:] > 1.02 * fifths[:-1]).all())


def _variance_of_mean(values: np.ndarray) -> tuple[float, float]:
    """Neighbouring points are alike, so they count for less. This takes the larger of two estimates of that."""
    count, centred = len(values), values - values.mean()
    if not centred.any():
        return 0.0, count - 1.0
    correlation = float(centred[1:] @ centred[:-1] / (centred @ centred))
    correlation = min(max(correlation + (1 + 3 * correlation) / count, 0.0), 0.95)  # the plain estimate runs low
    effective = max(2.0, count * (1 - correlation) / (1 + correlation))
    batches = np.array([part.mean() for part in np.array_split(values, BATCHES)])
    return max(
        (float(values.var(ddof=1)) / effective, effective - 1), (float(batches.var(ddof=1)) / BATCHES, BATCHES - 1.0)
    )
