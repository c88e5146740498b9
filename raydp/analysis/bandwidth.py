"""Latency and bandwidth from a collective's curve, and where two curves cross."""

import itertools
import statistics
from collections.abc import Sequence

from raydp.core.comparable import CollectiveResult

SMALL_BYTES = 1024
BANDWIDTH_BOUND = 5  # times the latency: below that, a time says little about bandwidth


def fit_curve(rows: Sequence[CollectiveResult]) -> dict[str, float]:
    """`latency_us`, and in GB/s `peak_busbw` and `fitted_busbw`, as far as the sizes that were run show them."""
    timed = sorted((row for row in rows if row.bytes and row.out_of_place.time_us > 0), key=lambda row: row.bytes)
    small = [row.out_of_place.time_us for row in timed if row.bytes <= SMALL_BYTES]
    latency = statistics.median(small) if small else None
    metrics = {} if latency is None else {"latency_us": latency}
    large = [
        row for row in timed if row.bytes > SMALL_BYTES and row.out_of_place.time_us > BANDWIDTH_BOUND * (latency or 0)
    ]
    if not large or (latency is None and large[-1].bytes < 2**20):
        return metrics
    metrics["peak_busbw"] = max(row.out_of_place.busbw for row in timed)
    largest = large[-1].out_of_place
    if latency is not None and largest.algbw:
        # The model is time = latency + bytes / bandwidth.
        algbw = statistics.median(row.bytes / (row.out_of_place.time_us - latency) / 1000 for row in large[-3:])
        metrics["fitted_busbw"] = algbw * largest.busbw / largest.algbw
    return metrics


def by_size(rows: Sequence[CollectiveResult]) -> dict[int, CollectiveResult]:
    return {row.bytes: row for row in sorted(rows, key=lambda row: row.bytes) if row.bytes}


def crossover(one: Sequence[CollectiveResult], other: Sequence[CollectiveResult]) -> int | None:
    """The size from which the curve that was behind stays ahead. Leads under 5% count as level."""
    first, second = by_size(one), by_size(other)
    leads = []
    for size in sorted(first.keys() & second.keys()):
        times = first[size].out_of_place.time_us, second[size].out_of_place.time_us
        if max(times) > 1.05 * min(times):
            leads.append((size, times[0] < times[1]))
    changes = [size for (_, before), (size, after) in itertools.pairwise(leads) if before != after]
    return changes[-1] if changes else None
