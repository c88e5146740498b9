"""A run as `compare` sees it, whichever tool made it. These are stored, so a new field needs a default."""

from dataclasses import dataclass, field
from typing import Literal

Points = dict[int, float]  # by step, rising
Operation = Literal["all_reduce", "all_gather", "reduce_scatter", "alltoall", "broadcast", "reduce"]


@dataclass(frozen=True)
class CollectiveTiming:
    time_us: float
    algbw: float  # GB/s, as are the other bandwidths
    busbw: float
    wrong: int | None  # None where values were not checked


@dataclass(frozen=True)
class CollectiveResult:
    bytes: int
    count: int
    type: str
    redop: str | None
    out_of_place: CollectiveTiming
    in_place: CollectiveTiming | None


@dataclass(frozen=True)
class ComparableRun:
    name: str
    kind: str  # the format that it was read from, or raydp
    ranks: int | None = None
    losses: Points = field(default_factory=dict)
    epoch_starts: dict[int, int] = field(default_factory=dict)  # what was added to each epoch's steps, if anything
    rates: Points = field(default_factory=dict)  # throughput over all devices, warm-up included
    rate_unit: str = "samples/s"
    warm: bool = False  # the rates are known to hold no warm-up
    rows: tuple[CollectiveResult, ...] = ()  # of a collective's benchmark
    operation: Operation | None = None
    curves: dict[str, Points] = field(default_factory=dict)  # other metrics
    metrics: dict[str, float] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)  # versions, hardware and settings
    caveats: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    failure: str | None = None  # the run's own validation failed
