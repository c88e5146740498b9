"""Models how long an allreduce takes, at any message size and on any number of ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydp.analysis.bandwidth import by_size, fit_curve
from raydp.core.comparable import CollectiveResult, ComparableRun
from raydp.core.errors import InputError
from raydp.core.events import Bucket

ANY_RANKS = range(1, 2**31)


def busbw_ratio(rows: Sequence[CollectiveResult]) -> tuple[float, float]:
    """Returns the least and the most that busbw / algbw can be, given how nccl-tests rounds both."""
    timing = max((row.out_of_place for row in rows), key=lambda timing: timing.algbw)
    largest = max(timing.algbw, timing.busbw)
    error = 0.0051 if largest < 1000 else 0.051 if largest < 10_000 else 0.51
    most = (timing.busbw + error) / (timing.algbw - error) if timing.algbw > error else math.inf
    return max(0.0, timing.busbw - error) / (timing.algbw + error), most


def ranks_at_ratio(rows: Sequence[CollectiveResult], passes: int) -> range:
    """Returns each number of ranks n for which busbw / algbw could be `passes` × (n−1)/n. An allreduce has 2 passes."""
    least, most = (passes / (passes - ratio) if ratio < passes else ANY_RANKS.stop for ratio in busbw_ratio(rows))
    return range(math.ceil(least), min(math.floor(most) + 1, ANY_RANKS.stop))


@dataclass(frozen=True, kw_only=True)
class Network:
    """Holds an allreduce curve at one number of ranks, split into latency and transfer time."""

    ranks: int
    latency: float  # in seconds
    sizes: Sequence[float]  # in bytes, rising
    transfers: Sequence[float]  # the seconds beyond the latency, at each size

    @classmethod
    def stated(cls, bytes_per_sec: float, hop_seconds: float) -> "Network":
        """Returns the network of a link with that bandwidth and that latency for one hop."""
        return cls(ranks=2, latency=2 * hop_seconds, sizes=(0, bytes_per_sec), transfers=(0, 1))

    @classmethod
    def measured(cls, run: ComparableRun) -> "Network":
        """Returns the network that an allreduce benchmark measured. Raises `InputError` if the run cannot show one."""
        ranks = run.ranks or 0
        reduces = any(row.redop not in (None, "none") for row in run.rows)
        possible_ranks = ranks_at_ratio(run.rows, passes=2) if run.rows else ANY_RANKS
        problems = {
            "is not an allreduce curve": not reduces or run.operation not in ("all_reduce", None),
            f"failed: {run.failure}": run.failure,
            "has no size large enough to show a bandwidth. Give --bandwidth": "peak_busbw" not in run.metrics,
            "does not state two or more ranks. Use `raydp import --ranks`, and give that run's id": ranks < 2,
            f"is not an allreduce curve of {ranks} ranks, to judge by its busbw / algbw": ranks not in possible_ranks,
        }
        if problem := next((problem for problem, applies in problems.items() if applies), None):
            raise InputError(f"--network: {run.name} {problem}.")
        latency, timings = fit_curve(run).get("latency_us", 0) / 1e6, by_size(run)
        transfers = [max(0, timing.time_us / 1e6 - latency) for timing in timings.values()]
        return cls(ranks=ranks, latency=latency, sizes=(0, *timings), transfers=(0, *transfers))

    def seconds(self, size: float, ranks: int, ring: bool) -> float:
        """Returns the time of one allreduce of `size` bytes.

        Each of n ranks sends 2(n−1)/n of the bytes. The latency grows with n in a ring, and with log n in a tree.
        """
        hops = (ranks - 1) / (self.ranks - 1) if ring else math.log(ranks, self.ranks)
        transfer = float(np.interp(size, self.sizes, self.transfers)) * max(1, size / self.sizes[-1])
        return self.latency * hops + transfer * (1 - 1 / ranks) / (1 - 1 / self.ranks)

    def exposed(self, buckets: Sequence[Bucket], backward: float, ranks: int, ring: bool) -> float:
        """Returns for how long the buckets' allreduces, one after another, outlast a backward pass of that length."""
        clock = 0.0
        for size, ready in buckets:
            clock = max(clock, ready * backward) + self.seconds(size, ranks, ring)
        return max(0.0, clock - backward)
