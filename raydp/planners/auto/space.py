"""The values among which `plan: auto` chooses: those that the job gives, or else a ladder with no edge in reach."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from raydp.core.records import TrialRecord
from raydp.job.job import JobSpec

N = TypeVar("N", int, float)

RATES = [float(f"{digits}e{power}") for power in range(-9, 2) for digits in (1, 1.5, 2, 3, 5, 7)]
POWERS_OF_TWO = [2**power for power in range(21)]
MIN_RATES = 5  # in a range that the job gives
MIN_STEPS = 16  # that a batch size of the planner's own choosing leaves to a trial


@dataclass(frozen=True, kw_only=True)
class Point:
    """The settings of one trial that the planner chooses. `batch` is the global batch."""

    batch: int
    devices: int
    lr: float
    seed: int


class Space:
    """Holds the ladders of learning rates and batch sizes, and the device counts that suit each batch size.

    `records` are those of the sweep so far. They tell how much data there is, and a script's own batch size.
    """

    def __init__(self, job: JobSpec, records: Sequence[TrialRecord] = ()) -> None:
        assert job.auto
        self._job, self._open, first = job, job.auto.open_axes, job.grid[0]
        self.first_settings = first
        self.counts = self._ladder("devices", first.devices, POWERS_OF_TWO)
        self.rates = self._ladder("lr", first.lr, RATES)
        self.seeds: list[int] = job.axes.get("seed", [first.seed])
        self._batch_key = "batch_per_device" if first.batch_per_device else "batch_size"
        self.has_own_batch = not first.decides("batch_size")
        self.layouts: dict[int, list[int]] = {}  # the device counts for each global batch
        for batch, devices in sorted(set(self._pairs(records))):
            self.layouts.setdefault(batch, []).append(devices)
        self.batches = list(self.layouts)
        self.first_lr = first.lr if "lr" in self._open else middle(self.rates)
        self._first_batch = first.global_batch if "batch_size" in self._open else None

    @property
    def first_batch(self) -> int:
        """The batch size to start from."""
        return nearest(self.batches, self._first_batch) if self._first_batch else middle(self.batches)

    def _ladder(self, axis: str, fixed: N, rungs: Sequence[N]) -> list[N]:
        """Returns the values to choose from on one axis, in rising order."""
        values = sorted(self._job.axes.get(axis, [fixed]))
        if axis in self._open and axis != "devices":  # those come from the cluster
            return list(rungs)
        if axis not in self._job.ranges:
            return values
        low, high = values
        inside: list[Any] = [rung for rung in rungs if 1.1 * low < rung < high / 1.1]
        if axis == "lr" and len(inside) + 2 < MIN_RATES:
            spaced = (float(f"{rate:.3g}") for rate in np.geomspace(low, high, MIN_RATES))
            inside = [rate for rate in spaced if low < rate < high]
        return sorted({low, *inside, high})

    def _pairs(self, records: Sequence[TrialRecord]) -> Iterable[tuple[int, int]]:
        """Returns each global batch with each device count that can run it."""
        first = self.first_settings
        if self.has_own_batch:
            return [(batch_of(each), each.trial.settings.devices) for each in records if each.speed]
        sizes = self._ladder(self._batch_key, first.batch_per_device or first.global_batch, POWERS_OF_TWO)
        if first.batch_per_device:
            return [(size * devices, devices) for size in sizes for devices in self.counts]
        if "batch_size" in self._open:
            epoch = min(filter(None, (each.epoch_samples for each in records)), default=math.inf)
            length = first.samples or (math.inf if first.steps or first.command else epoch * first.epochs)
            sizes = [size for size in sizes if size <= min(epoch, max(1, length / MIN_STEPS))]
        if first.command and self._batch_key in {*self._open, *self._job.ranges}:  # every device gets an equal part
            sizes = [size + -size % self.counts[0] for size in sizes[:-1]] + sizes[-1:]
        pairs = [(size, devices) for size in sizes for devices in self.counts if size >= devices]
        return [(size, devices) for size, devices in pairs if not (first.command and size % devices)]

    def axis_values(self, point: Point) -> dict[str, Any]:
        """Returns the value of each of the job's axes at `point`."""
        size = point.batch // point.devices if self._batch_key == "batch_per_device" else point.batch
        chosen = {"devices": point.devices, self._batch_key: size, "lr": point.lr, "seed": point.seed}
        return {axis: chosen.get(axis, values[0]) for axis, values in self._job.axes.items()}

    def has(self, point: Point, timing: bool) -> bool:
        """Returns whether the job allows that trial or timing run. An edit may have left a stored one outside."""
        laid_out = point.devices in (self.counts if self.has_own_batch else self.layouts.get(point.batch, ()))
        in_range = "lr" in self._job.ranges and self.rates[0] <= point.lr <= self.rates[-1]
        return laid_out and (timing or ((in_range or point.lr in self.rates) and point.seed in self.seeds))


def batch_of(record: TrialRecord) -> int:
    """Returns the global batch under which the planner knows a record: the job's, or else the script's own."""
    settings = record.trial.settings
    return (settings if settings.decides("batch_size") else record.ran_with).global_batch


def point_of(record: TrialRecord) -> Point:
    """Returns the point at which a trial or a timing run ran."""
    settings = record.trial.settings
    return Point(batch=batch_of(record), devices=settings.devices, lr=settings.lr, seed=settings.seed)


def nearest(ladder: Sequence[N], value: float) -> N:
    """Returns the rung that is nearest to `value` on a log scale, and of two the lower."""
    return min(ladder, key=lambda rung: round(abs(math.log(rung / value)), 9))


def middle(ladder: Sequence[N]) -> N:
    """Returns the rung in the middle on a log scale."""
    return nearest(ladder, math.sqrt(ladder[0] * ladder[-1]))


def beside(ladder: Sequence[N], ranked: Sequence[N], factor: float) -> list[N]:
    """Returns the rungs that would bracket the best value, at about `factor` times and one `factor`th of it.

    `ranked` has the values that were tried, with the best first. A side needs no rung if one was tried about as near.
    The side that looks the more promising comes first, which is one where nothing has been tried.
    """
    best, wanted = ranked[0], []
    for sign in (1, -1):
        far: dict[float, float] = {value: sign * math.log(value / best) for value in (*ladder, *ranked)}
        bound = min((value for value in ranked if far[value] > 0), key=far.__getitem__, default=None)
        gap = math.inf if bound is None else far[bound]
        if gap > 1.25 * math.log(factor) and (between := [rung for rung in ladder if 0 < far[rung] < gap]):
            rung = nearest(between, best * math.exp(sign * min(math.log(factor), gap / 2)))
            wanted.append((0 if bound is None else ranked.index(bound), rung))
    return [rung for _, rung in sorted(wanted, key=lambda pair: pair[0])]
