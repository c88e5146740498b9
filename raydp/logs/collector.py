"""Groups the values that one or many devices print into runs, in bounded memory."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from raydp.core.comparable import Axis, Points
from raydp.core.errors import InputError
from raydp.logs import figures
from raydp.logs.figures import Figure
from raydp.logs.text import SkipLine

MAX_STEPS = 200_000  # in a series that is kept whole; a file's series may have three times as many together
MAX_VALUES = 300_000  # in such a series, if several devices print each step
MAX_SAMPLED_VALUES = 50_000  # in one that is longer
ENOUGH_STEPS = 10_000  # a series with no more than this is not sampled further, however many devices print
MAX_RUNS = 1000
MAX_SOURCES = 100_000
MAX_FIGURES = 300  # in one run
_CHECK_EVERY = 10_000  # values

Values = Mapping[Figure, float]


class Series:
    """One figure's values by position. Those that several devices print for the same position are averaged."""

    __slots__ = ("count", "kept_one_in", "last", "sums", "values")

    def __init__(self) -> None:
        self.sums: dict[int, tuple[float, int]] = {}  # the sum and the number of the values
        self.values = 0  # how many those are together
        self.kept_one_in = 1
        self.count = 0  # of the values that are numbered in order
        self.last: dict[str, float] = {}  # by device, the step of its last evaluation, or failing that the last epoch

    def add(self, position: int, value: float) -> None:
        """Records a value, unless its position is one that a long series drops."""
        if is_kept(position, self.kept_one_in):
            total, count = self.sums.get(position, (0.0, 0))
            self.sums[position] = total + value, count + 1
            self.values += 1

    def is_too_long(self) -> bool:
        """Returns whether the series has more positions than may be kept, or more values than are worth reading."""
        most_values = MAX_VALUES if self.kept_one_in == 1 else MAX_SAMPLED_VALUES
        return len(self.sums) > (ENOUGH_STEPS if self.values > most_values else MAX_STEPS)

    def downsample(self) -> None:
        """Drops about half of the positions that are kept, both now and from here on."""
        self.kept_one_in *= 2
        self.sums = {at: sums for at, sums in self.sums.items() if is_kept(at, self.kept_one_in)}
        self.values = sum(count for _, count in self.sums.values())

    def points(self) -> Points:
        """Returns the mean at each position."""
        return {position: total / count for position, (total, count) in sorted(self.sums.items())}


def is_kept(position: int, one_in: int) -> bool:
    """Returns whether a sample has a position. They are scattered, so that two long logs keep the same steps."""
    return (position * 0x9E3779B97F4A7C15 >> 32) % one_in == 0


class Sampling(NamedTuple):
    """How the series that a value went to is sampled."""

    step: int  # as it was printed
    offset: int  # what is added to that to get the position
    kept_one_in: int


class StepCounter:
    """One way in which a run counts its steps. If that restarts with each epoch, it is turned into a running count."""

    __slots__ = ("first_of_epoch", "highest", "offsets", "sources", "stride")

    def __init__(self) -> None:
        self.sources: dict[str, tuple[int, int]] = {}  # the last epoch and step that each device printed
        self.offsets: dict[int, int] = {}  # what is added to the steps of each epoch
        self.highest = self.first_of_epoch = -1
        self.stride = 0

    def begin_epoch(self, epoch: int, step: int, length: float | None) -> int:
        """Returns the offset of a new epoch that begins with `step`. `length` is an epoch's steps, if that is known."""
        check_epoch_count(len(self.offsets))
        before, offset = next(reversed(self.offsets.items()), (epoch, 0))
        if length:
            offset += int(length) * max(0, epoch - before)
        if step + offset < self.highest or step + offset == self.first_of_epoch:
            offset = self.highest + (0 if step else self.stride or 1)
        if not step + offset < 2**62:
            raise SkipLine("its epoch is too large")
        self.offsets[epoch], self.first_of_epoch = offset, step + offset
        return offset


class Records:
    """All that a log says of one run."""

    def __init__(self, name: str, settings: Values) -> None:
        self.name, self.trainer = name, ""
        self.is_sure = False  # the format leaves no doubt that even a single value is a run's
        self.totals = dict(settings)
        self.series: dict[Axis, dict[Figure, Series]] = {"step": {}, "epoch": {}, "report": {}}
        self.counters: dict[str, StepCounter] = defaultdict(StepCounter)
        self.counter_of: dict[Figure, StepCounter] = {}  # for each figure that came with a step
        self.not_by_epoch: set[Figure] = set()  # the figures without steps that have no value, or several, in an epoch
        self.step: int | None = None  # the latest
        self.epoch: float | None = None
        self.repeats_steps = False

    def of(self, axis: Axis, figure: Figure) -> Series:
        """Returns a figure's series on that axis, and starts one if there is none."""
        if figure not in (series := self.series[axis]):
            if (len(series) >= MAX_FIGURES and figure.role == "held_out") or len(series) >= 2 * MAX_FIGURES:
                raise SkipLine(f"only the first {MAX_FIGURES} metrics are kept")
            series[figure] = Series()
        return series[figure]

    def add_total(self, figure: Figure, value: float, step: int | None, epoch: float | None) -> None:
        """Records a figure for the whole run. One that is its speed also tells how far the run has come."""
        self.totals[figure] = value
        for total, position in ((figures.LAST_STEP, step), (figures.LAST_EPOCH, epoch)):
            if figure.speed and position is not None and 0 <= position < 2**62:
                self.totals[total] = position

    def curves(self) -> list[tuple[Axis, Figure]]:
        """Returns the series that have values. A figure without steps is by epoch if it can be, or else by number."""
        by_epoch = {figure for figure in self.series["epoch"] if figure not in self.not_by_epoch}
        return [
            (axis, figure)
            for axis, by_figure in self.series.items()
            for figure, series in by_figure.items()
            if series.sums and (axis == "step" or (axis == "epoch") == (figure in by_epoch))
        ]

    def points(self, axis: Axis, figure: Figure) -> Points:
        """Returns a figure's values on that axis, which may be none."""
        return self.series[axis][figure].points() if figure in self.series[axis] else {}


class Collector:
    """Splits a file's values into runs. A new run starts when a device's step goes down, or without steps, its epoch.

    Set `in_order` to False for a format whose rows may come in any order. A lower step then starts a new run only if
    the current run already has that step. In each method, `source` is the device that printed the values, and `name`
    distinguishes runs that the file has side by side.
    """

    def __init__(self) -> None:
        self.runs: list[Records] = []
        self.in_order = True
        self.settings: dict[Figure, float] = {}  # for the next run that starts
        self._current: dict[str, Records] = {}
        self.value_count = self._checked_count = 0
        self.samplings: list[Sampling] | None = None  # if there is a list, it gets an entry for each value of a step

    def add(
        self,
        step: int | None,
        values: Values,
        epoch: float | None = None,
        source: str = "",
        name: str = "",
        counter: str = "",
    ) -> Records:
        """Records a step's losses and speeds, and returns their run. `counter` is what the log calls the step."""
        run = self._current.get(name) or self.current(name)
        if step is None:
            return self._add_without_step(run, values, epoch, source)
        if not 0 <= step < 2**62:
            raise SkipLine("its step is negative, or too large")
        count = run.counters[counter]
        last = count.sources.get(source)
        now = (int(epoch) if epoch is not None else last[0] if last else 0), step
        if last is None:
            _check_source_count(len(count.sources))
        elif now == last:
            run.repeats_steps |= any(step in run.of("step", each).sums for each in values if each.role == "loss")
        elif now < last and (self.in_order or any(step in run.of("step", each).sums for each in values)):
            del self._current[name]
            return self.add(step, values, epoch, source, name, counter)
        if (offset := count.offsets.get(now[0])) is None:
            offset = count.begin_epoch(*now, values.get(figures.EPOCH_LENGTH))
        count.sources[source] = now
        step += offset
        if step > count.highest:
            count.highest, count.stride = step, step - max(count.highest, 0)
        run.step, run.epoch, by_step = step, epoch, run.series["step"]
        for figure, value in values.items():
            if figure.role == "loss" and run.counter_of.get(figure, count) is not count:
                figure = figure._replace(name=f"{figure.name}_by_{counter}")  # so that `iter` 8 is not `step` 8
            if (series := by_step.get(figure)) is None:
                series, run.counter_of[figure] = run.of("step", figure), count
            series.add(step, value)
            if self.samplings is not None and not name:  # a line like this one could be of another run
                self.samplings.append(Sampling(now[1], offset, series.kept_one_in))
        self._count_values(len(values))
        return run

    def add_evaluation(
        self,
        step: int | None,
        values: Values,
        epoch: float | None = None,
        source: str = "",
        name: str = "",
        counter: str = "",
    ) -> Records:
        """Records held-out metrics. Unless their step is one of the training's, they go to its latest step."""
        run = self.current(name)
        count = run.counters.get(counter)
        if run.step is not None:
            in_this_epoch = epoch is not None and run.epoch is not None and int(epoch) == int(run.epoch)
            if step is None or count is None or any(count.offsets.values()) or (in_this_epoch and step < run.step):
                step = run.step
        if step is None:
            self._add_in_order(run, values, run.epoch if epoch is None else epoch, source)
            return run
        if not 0 <= step < 2**62:
            raise SkipLine("its step is negative, or too large")
        for figure, value in values.items():
            series = run.of("step", figure)
            if step in series.sums and step < (run.step or 0) and self.in_order:
                raise SkipLine("an evaluation of a step that is long past")
            if series.last.get(source) == step:  # the same device has evaluated again, so it is no other's share
                series.sums.pop(step, None)
            _check_source_count(len(series.last))
            series.last[source] = step
            series.add(step, value)
        self._count_values(len(values))
        return run

    def add_for_epoch(self, epoch: int, figure: Figure, value: float) -> None:
        """Records a value that describes a whole epoch, such as its duration."""
        self.current().of("epoch", figure).add(epoch, value)
        self._count_values(1)

    def _add_without_step(self, run: Records, values: Values, epoch: float | None, source: str) -> Records:
        loss = next((figure for figure in values if figure.role == "loss"), None)
        if run.step is not None and not loss:
            for figure, value in values.items():
                run.of("step", figure).add(run.step, value)
            self._count_values(len(values))
            return run
        first = loss or next(iter(values))
        goes_back = epoch is not None and epoch < run.of("report", first).last.get(source, -math.inf)
        if goes_back and (self.in_order or epoch in run.of("epoch", first).sums):
            del self._current[run.name]
            run = self.current(run.name)
        self._add_in_order(run, values, epoch, source)
        if epoch is not None:
            run.epoch = epoch
            if loss:
                run.of("report", figures.LOSS_EPOCH).add(run.of("report", loss).count, epoch)
        return run

    def _add_in_order(self, run: Records, values: Values, epoch: float | None, source: str) -> None:
        """Records values both by their number and by their epoch, as only the whole log shows which suits them."""
        is_whole = epoch is not None and epoch % 1 == 0 and 0 <= epoch < 2**62
        for figure, value in values.items():
            series = run.of("report", figure)
            series.count += 1
            series.add(series.count, value)
            if not is_whole or series.last.get(source) == epoch:
                run.not_by_epoch.add(figure)
            if epoch is not None:
                _check_source_count(len(series.last))
                series.last[source] = epoch
                if figure not in run.not_by_epoch:
                    run.of("epoch", figure).add(int(epoch), value)
        self._count_values(2 * len(values))

    def _count_values(self, count: int) -> None:
        """Counts values that were added. Now and then, it halves the longest series until all are within the limits."""
        self.value_count += count
        if self.value_count < self._checked_count + _CHECK_EVERY:
            return
        self._checked_count = self.value_count
        every = [series for run in self.runs for by_figure in run.series.values() for series in by_figure.values()]
        while True:
            sizes = [len(each.sums) for each in every]
            crowding = 0.75 * max(sizes) if sum(sizes) > 3 * MAX_STEPS else math.inf
            if crowding < 2:
                raise InputError("has too many metrics in too many runs. Split the file, or give a --pattern.")
            if not (too_long := [each for each in every if each.is_too_long() or len(each.sums) > crowding]):
                return
            for series in too_long:
                series.downsample()

    def current(self, name: str = "") -> Records:
        """Returns the run of that name that is being read, and starts one if there is none."""
        if name not in self._current:
            check_run_count(len(self.runs))
            self._current[name] = Records(name, self.settings)
            self.runs.append(self._current[name])
            self.settings = {}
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


def _check_source_count(count: int) -> None:
    if count >= MAX_SOURCES:
        raise InputError(f"names more than {MAX_SOURCES:,} devices.")
