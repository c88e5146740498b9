"""Groups the steps that one or many devices print into runs, in bounded memory."""

from typing import Any

from raydp.core.comparable import ComparableRun, Points
from raydp.core.errors import InputError
from raydp.logs.text import SkipLine

MAX_STEPS = 200_000
MAX_RUNS = 1000
MAX_SOURCES = 100_000


class Steps:
    """The values at each step of one run. Values that several devices print for the same step are averaged."""

    def __init__(self) -> None:
        self.sources: dict[str, tuple[int, int]] = {}  # the last epoch and step that each device printed
        self.sums: dict[int, dict[str, tuple[float, int]]] = {}  # the sum and the count, by step and then by name
        self._kept_one_in = 1
        self._renumbered = self._repeats = False
        self._offsets: dict[int, int] = {}  # what is added to the steps of each epoch
        self._last = self._stride = 0

    def add(self, source: str, epoch: int, step: int, values: dict[str, float]) -> None:
        """Records the values that the device `source` printed. Steps that restart in each epoch are renumbered."""
        if epoch not in self._offsets:
            check_epoch_count(len(self._offsets))
            offset = next(reversed(self._offsets.values()), 0)
            if self.sources and step + offset <= self._last:
                offset, self._renumbered = self._last + (0 if step else self._stride or 1), True
            self._offsets[epoch] = offset
        if source not in self.sources and len(self.sources) >= MAX_SOURCES:
            raise InputError(f"names more than {MAX_SOURCES:,} devices.")
        self._repeats |= self.sources.get(source) == (epoch, step) and "loss" in values
        self.sources[source] = epoch, step
        step += self._offsets[epoch]
        if step > self._last:
            self._last, self._stride = step, step - self._last
        if self._keeps(step):
            sums = self.sums.setdefault(step, {})
            for name, value in values.items():
                total, count = sums.get(name, (0.0, 0))
                sums[name] = total + value, count + 1

    def downsample(self) -> None:
        """Drops about half of the steps that are kept, both now and from here on."""
        self._kept_one_in *= 2
        self.sums = {step: sums for step, sums in self.sums.items() if self._keeps(step)}

    def _keeps(self, step: int) -> bool:
        """Decides by a hash of the step, so that two long logs keep the same steps however often they print."""
        return (step * 0x9E3779B97F4A7C15 >> 32) % self._kept_one_in == 0

    def points(self, name: str) -> Points:
        """Returns the mean of the value `name` at each step that has it."""
        return {step: sums[name][0] / sums[name][1] for step, sums in sorted(self.sums.items()) if name in sums}

    def as_run(self, notes: tuple[str, ...] = (), **fields: Any) -> ComparableRun:
        """Returns a run with these losses and rates, and with notes on how they were read. `fields` sets the rest."""
        applies = {
            f"The log is long, so one step in {self._kept_one_in} is kept.": self._kept_one_in > 1,
            "Steps restart with each epoch, so they are counted on from the last one printed.": self._renumbered,
            "Some steps are printed more than once, and their values are averaged.": self._repeats,
        }
        notes = (*(note for note in applies if applies[note]), *notes)
        fields = {"losses": self.points("loss"), "rates": self.points("rate")} | fields
        return ComparableRun(epoch_starts=dict(self._offsets) if self._renumbered else {}, notes=notes, **fields)


class Collector:
    """Splits a file's steps into runs. A new run starts when a device's step goes down.

    Set `in_order` to False for a format whose rows may come in any order. A lower step then starts a new run only if
    the current run already has that step.
    """

    def __init__(self) -> None:
        self.runs: list[tuple[str, Steps]] = []  # each with its name
        self.in_order = True
        self._current: dict[str, Steps] = {}
        self._added = 0

    def add(self, step: int, values: dict[str, float], epoch: int = 0, source: str = "", name: str = "") -> None:
        """Records `values` as printed by the device `source`. `loss` and `rate`, in samples/s, become the run's.

        Other values are used only by a reader that overrides `runs`. `name` distinguishes runs that the file has side
        by side.
        """
        if step >= 2**62:
            raise SkipLine("its step is too large")
        run = self.current(name)
        last = run.sources.get(source)
        if last and (epoch, step) < last and (self.in_order or (epoch <= last[0] and step in run.sums)):
            del self._current[name]
        self.current(name).add(source, epoch, step, values)
        self._added += 1
        if self._added % 10_000 == 0 and sum(len(each.sums) for _, each in self.runs) > MAX_STEPS:
            max((each for _, each in self.runs), key=lambda each: len(each.sums)).downsample()
            self._added -= 1  # check again on the next call, as halving one run may not be enough

    def current(self, name: str = "") -> Steps:
        """Returns the run of that name that is being read, and starts one if there is none."""
        if name not in self._current:
            check_run_count(len(self.runs))
            self._current[name] = Steps()
            self.runs.append((name, self._current[name]))
        return self._current[name]

    def end_runs(self) -> None:
        """Ends the runs that are being read, so that the next step starts a new one."""
        self._current = {}


def check_run_count(count: int) -> None:
    """Raises `InputError` if a file that has `count` runs may not have another."""
    if count >= MAX_RUNS:
        raise InputError(f"its steps start again more than {MAX_RUNS:,} times. Split the file, or give a --pattern.")


def check_epoch_count(count: int) -> None:
    """Raises `SkipLine` if a run that has `count` epochs may not have another."""
    if count >= MAX_STEPS:
        raise SkipLine(f"only the first {MAX_STEPS:,} epochs are kept")
