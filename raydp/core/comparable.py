"""The runs that `raydp compare` works on, from raydp or another tool. They are stored: see `formats.py`."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal, Self

Points = dict[int, float]  # a value for each step, in the order of the steps
Axis = Literal["step", "epoch", "report"]  # what the positions of a curve count; reports are numbered from 1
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

PER_DEVICE = " per device"  # ends the unit of a rate that is one device's
AS_PRINTED = " as one rank prints it"  # and of one that each rank prints, which may or may not count the others' work
RATE_METRICS = {  # the metric that has the steady throughput, by its unit
    "samples/s": "samples_per_sec",
    "tokens/s": "tokens_per_sec",
    "steps/s": "steps_per_sec",
    f"samples/s{PER_DEVICE}": "samples_per_sec_per_device",
    f"tokens/s{PER_DEVICE}": "tokens_per_sec_per_device",
}


class SpeedOf(StrEnum):
    """The devices whose work a rate counts."""

    ONE = "one"
    ALL = "all"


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
    axis: Axis = "step"  # of the losses
    epoch_starts: dict[int, int] = field(default_factory=dict)  # what was added to each epoch's steps, if anything
    rates: Points = field(default_factory=dict)  # the throughput, warm-up included
    rate_weights: Points = field(default_factory=dict)  # the number of steps that each rate covers, if that varies
    rate_unit: str = "samples/s"  # of all devices together, unless it says otherwise
    unit_is_assumed: bool = False  # the log does not say that its rates are of all devices
    warm: bool = False  # the rates are known to hold no warm-up
    rows: tuple[CollectiveResult, ...] = ()  # of a collective's benchmark
    operation: Operation | None = None
    curves: dict[str, Points] = field(default_factory=dict)  # other metrics
    metrics: dict[str, float] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)  # versions, hardware and settings
    caveats: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    failure: str | None = None  # why the run's own validation failed, if it did

    def with_note(self, note: str) -> Self:
        """Returns this run with one more note."""
        return replace(self, notes=(*self.notes, note))
