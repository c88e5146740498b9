"""The runs that `raydp compare` works on, from raydp or another tool. They are stored: see `formats.py`."""

from dataclasses import dataclass, field
from typing import Literal

Points = dict[int, float]  # a value for each step, in the order of the steps
Operation = Literal[  # the programs of nccl-tests
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "alltoall",
    "alltoallv",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "sendrecv",
    "hypercube",
]

IMPORT_EXPERIMENT = "imported"  # where `raydp import` stores runs by default


@dataclass(frozen=True)
class CollectiveTiming:
    """How fast a collective ran at one size, under the column names of nccl-tests."""

    time_us: float
    algbw: float  # in GB/s, as are all bandwidths
    busbw: float
    wrong: int | None  # the number of wrong values, or None if they were not checked


@dataclass(frozen=True)
class CollectiveResult:
    """One row of a collective's benchmark: the message that was sent, and its timings."""

    bytes: int
    count: int
    type: str
    redop: str | None
    out_of_place: CollectiveTiming
    in_place: CollectiveTiming | None


@dataclass(frozen=True)
class ComparableRun:
    """The losses, rates or benchmark rows of one run. What its source does not state is left empty."""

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
    failure: str | None = None  # why the run's own validation failed, if it did
