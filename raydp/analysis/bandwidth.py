"""Reads the latency and the bandwidth from a collective's curve, which is its time at each message size."""

import itertools
import statistics

from raydp.core.comparable import CollectiveResult, CollectiveTiming, ComparableRun

SMALL_BYTES = 1024
BANDWIDTH_BOUND = 5  # a time under this many times the latency says little about the bandwidth


def fit_curve(run: ComparableRun) -> dict[str, float]:
    """Returns `latency_us`, and `peak_busbw` and `fitted_busbw` in GB/s, as far as the measured sizes show them.

    The fitted model is `time = latency + bytes / bandwidth`.
    """
    timed = [(row.bytes, _timing(run, row)) for row in sorted(run.rows, key=lambda row: row.bytes)]
    timed = [(size, timing) for size, timing in timed if size and timing.time_us > 0]
    small = [timing.time_us for size, timing in timed if size <= SMALL_BYTES]
    latency = statistics.median(small) if small else 0
    metrics = {"latency_us": latency} if small else {}
    large = [(size, each) for size, each in timed if size > SMALL_BYTES and each.time_us > BANDWIDTH_BOUND * latency]
    if not large or (not small and large[-1][0] < 2**20):
        return metrics
    metrics["peak_busbw"] = max(timing.busbw for _, timing in timed)
    if small and (largest := large[-1][1]).algbw:
        algbw = statistics.median(size / (timing.time_us - latency) / 1000 for size, timing in large[-3:])
        metrics["fitted_busbw"] = algbw * largest.busbw / largest.algbw
    return metrics


def by_size(run: ComparableRun) -> dict[int, CollectiveTiming]:
    """Returns the timing at each message size above zero, from the smallest to the largest."""
    return {row.bytes: _timing(run, row) for row in sorted(run.rows, key=lambda row: row.bytes) if row.bytes}


def _timing(run: ComparableRun, row: CollectiveResult) -> CollectiveTiming:
    """Returns the out-of-place timing, or for raydp's own benchmark the in-place one, as its other includes a copy."""
    return row.in_place if run.kind == "raydp" and row.in_place else row.out_of_place


def crossover(one: ComparableRun, other: ComparableRun) -> int | None:
    """Returns the size from which the curve that was slower stays faster. Times within 5% count as equal."""
    first, second = by_size(one), by_size(other)
    times = {size: (first[size].time_us, second[size].time_us) for size in first if size in second}
    leads = [(size, a < b) for size, (a, b) in times.items() if max(a, b) > 1.05 * min(a, b)]
    return max((size for (_, before), (size, after) in itertools.pairwise(leads) if before != after), default=None)
