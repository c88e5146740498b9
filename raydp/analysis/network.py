"""How long an allreduce takes, at any size and on any number of ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydp.analysis.bandwidth import by_size
from raydp.core.comparable import ComparableRun
from raydp.core.errors import InputError
from raydp.core.events import Bucket


@dataclass(frozen=True)
class Network:
    """A curve at one number of ranks, taken apart into latency and transfer."""

    ranks: int
    latency: float
    sizes: Sequence[float]
    transfers: Sequence[float]  # seconds beyond the latency

    @classmethod
    def stated(cls, bytes_per_sec: float, hop_seconds: float) -> "Network":
        return cls(2, 2 * hop_seconds, (0, bytes_per_sec), (0, 1))

    @classmethod
    def measured(cls, run: ComparableRun) -> "Network":
        ranks = run.ranks or 0
        faults = {
            "is not an allreduce curve": not run.rows or run.operation not in ("all_reduce", None),
            f"failed: {run.failure}": run.failure,
            "has no size large enough to show a bandwidth. Give --bandwidth": "peak_busbw" not in run.metrics,
            "does not state two or more ranks. Use `raydp import --ranks`, and give that run's id": ranks < 2,
        }
        if fault := next((fault for fault, applies in faults.items() if applies), None):
            raise InputError(f"--network: {run.name} {fault}.")
        latency, rows = run.metrics.get("latency_us", 0) / 1e6, by_size(run.rows)
        transfers = [max(0, row.out_of_place.time_us / 1e6 - latency) for row in rows.values()]
        return cls(ranks, latency, (0, *rows), (0, *transfers))

    def seconds(self, size: float, ranks: int, ring: bool) -> float:
        """Each rank sends 2(n−1)/n of the bytes. Latency grows with n in a ring, and with log n in a tree."""
        hops = (ranks - 1) / (self.ranks - 1) if ring else math.log(ranks, self.ranks)
        transfer = float(np.interp(size, self.sizes, self.transfers)) * max(1, size / self.sizes[-1])
        return self.latency * hops + transfer * (1 - 1 / ranks) / (1 - 1 / self.ranks)

    def exposed(self, buckets: Sequence[Bucket], backward: float, ranks: int, ring: bool) -> float:
        """The seconds that are left of sending `buckets`, one after another, when backward ends."""
        clock = 0.0
        for size, ready in buckets:
            clock = max(clock, ready * backward) + self.seconds(size, ranks, ring)
        return max(0.0, clock - backward)
