"""Gathers the steps that one or many devices print into runs, in bounded memory."""

from collections.abc import Iterator
from typing import Protocol

from raydp.core.comparable import ComparableRun, Points
from raydp.core.errors import InputError
from raydp.logs.text import Line

MAX_STEPS = 200_000
MAX_RUNS = 1000
MAX_SOURCES = 100_000


class Damaged(Exception):
    """A line of a known format that cannot be read."""


class Reader(Protocol):
    def take(self, line: Line) -> bool:
        """Whether the line is this reader's."""

    def runs(self) -> Iterator[ComparableRun]: ...


class Steps:
    """One run. Values that several devices print for a step are averaged."""

    def __init__(self) -> None:
        self.sources: dict[str, tuple[int, int]] = {}  # each one's last epoch and step
        self.sums: dict[int, dict[str, list[float]]] = {}
        self.kept_one_in = 1
        self.renumbered = self.repeats = False
        self._offsets: dict[int, int] = {}  # by epoch
        self._last = self._stride = 0

    def add(self, source: str, epoch: int, step: int, values: dict[str, float]) -> None:
        if epoch not in self._offsets:
            if len(self._offsets) >= MAX_STEPS:
                raise Damaged(f"only the first {MAX_STEPS:,} epochs are kept")
            offset = next(reversed(self._offsets.values()), 0)
            if self.sources and step + offset <= self._last:  # the log counts from the start of each epoch
                offset, self.renumbered = self._last + (0 if step else self._stride or 1), True
            self._offsets[epoch] = offset
        if source not in self.sources and len(self.sources) >= MAX_SOURCES:
            raise InputError(f"names more than {MAX_SOURCES:,} devices.")
        self.repeats |= self.sources.get(source) == (epoch, step) and "loss" in values
        self.sources[source] = epoch, step
        step += self._offsets[epoch]
        if step > self._last:
            self._last, self._stride = step, step - self._last
        if self._keeps(step):
            sums = self.sums.setdefault(step, {})
            for name, value in values.items():
                total = sums.setdefault(name, [0.0, 0])
                total[0] += value
                total[1] += 1

    def thin(self) -> None:
        self.kept_one_in *= 2
        self.sums = {step: sums for step, sums in self.sums.items() if self._keeps(step)}

    def _keeps(self, step: int) -> bool:
        """By a hash of the step, so that two long logs keep the same steps whatever their stride."""
        return (step * 0x9E3779B97F4A7C15 >> 32) % self.kept_one_in == 0

    def points(self, name: str) -> Points:
        return {step: sums[name][0] / sums[name][1] for step, sums in sorted(self.sums.items()) if name in sums}

    @property
    def epoch_starts(self) -> dict[int, int]:
        return dict(self._offsets) if self.renumbered else {}

    def notes(self) -> tuple[str, ...]:
        notes = [f"The log is long, so one step in {self.kept_one_in} is kept."] * (self.kept_one_in > 1)
        notes += ["Steps restart with each epoch, so they are counted on from the last one printed."] * self.renumbered
        notes += ["Some steps are printed more than once, and their values are averaged."] * self.repeats
        return tuple(notes)


class Collector:
    """A `track` is one of several runs that a file interleaves. A device that goes back starts a new run."""

    def __init__(self, in_order: bool = True) -> None:
        self.runs: list[tuple[str, Steps]] = []
        self._current: dict[str, Steps] = {}
        self._in_order = in_order
        self._added = 0

    def add(self, step: int, values: dict[str, float], epoch: int = 0, source: str = "", track: str = "") -> Steps:
        if step >= 2**62:
            raise Damaged("its step is too large")
        run = self.current(track)
        last = run.sources.get(source)
        if last and (epoch, step) < last and (self._in_order or (epoch <= last[0] and step in run.sums)):
            del self._current[track]
            run = self.current(track)
        run.add(source, epoch, step, values)
        self._added += 1
        if self._added % 10_000 == 0 and sum(len(each.sums) for _, each in self.runs) > MAX_STEPS:
            max((each for _, each in self.runs), key=lambda each: len(each.sums)).thin()
            self._added -= 1  # look again at once, as one run's half may not be enough
        return run

    def current(self, track: str = "") -> Steps:
        if track not in self._current:
            check_run_count(len(self.runs))
            self._current[track] = Steps()
            self.runs.append((track, self._current[track]))
        return self._current[track]

    def end(self) -> None:
        self._current = {}

    def plain_runs(self, kind: str) -> Iterator[ComparableRun]:
        """For formats that hold a loss or a rate and nothing else."""
        for track, run in self.runs:
            losses, rates = run.points("loss"), run.points("rate")
            # Whether a rank's rate is its own or the group's, only its author knows.
            unit = "samples/s" if len(run.sources) == 1 else "samples/s as one rank prints it"
            if losses or rates:
                yield ComparableRun(
                    name=track,
                    kind=kind,
                    ranks=None,
                    losses=losses,
                    epoch_starts=run.epoch_starts,
                    rates=rates,
                    rate_unit=unit,
                    notes=run.notes(),
                )


def check_run_count(count: int) -> None:
    if count >= MAX_RUNS:
        raise InputError(f"its steps start again more than {MAX_RUNS:,} times. Split the file, or give a --pattern.")
