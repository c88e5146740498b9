"""Reads the lines that torch_xla's example training scripts print, in their current and their older form."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from raydp.analysis.steady import steady_state
from raydp.core.comparable import ComparableRun, Points
from raydp.core.messages import counted
from raydp.logs import figures
from raydp.logs.collector import Records, check_epoch_count
from raydp.logs.reader import Reader
from raydp.logs.runs import as_run, epoch_times
from raydp.logs.text import NUMBER, Line, SkipLine

DAY = 86_400
_STEP = re.compile(
    r"(?:Training Device=(?P<device>\S+)(?: Epoch=(?P<epoch>\d+))? Step=(?P<step>\d+)"
    r"|\[(?P<core>xla:\d+)\]\((?P<count>\d+)\))"
    rf" Loss=(?P<loss>{NUMBER}) Rate=(?P<rate>{NUMBER}) GlobalRate=(?P<global_rate>{NUMBER}) Time=(?P<time>.*)"
)
_OLD_STEP_BEGINS = re.compile(r"\[xla:(?=\d+\]\()")
_EPOCH = re.compile(r"Epoch (\d+) (train begin|train end|test end)\b(.*)")
_ACCURACY = re.compile(rf"Accuracy=({NUMBER})")
_FINISHED = re.compile(rf"Finished (training|test) epoch (\d+)(?: ({NUMBER}))?")
_DEVICE_RATE, _TIME = figures.Figure("detail", "rate"), figures.Figure("detail", "time")
_CLOCK = re.compile(r"(\d\d):(\d\d):(\d\d)")


@dataclass
class _RunState:
    """What a run's log says besides its steps. Times are in seconds, and keep rising past midnight."""

    epoch: int = 1
    now: int = 0
    times: dict[str, dict[int, int]] = field(default_factory=dict)  # by event, then by epoch
    accuracy: Points = field(default_factory=dict)
    global_rate: float | None = None

    def clock(self, text: str) -> int | None:
        """Returns the time in `text`. It has no date, so one over ten minutes before the last is on the next day."""
        if found := _CLOCK.search(text):
            seconds = int(found[1]) * 3600 + int(found[2]) * 60 + int(found[3])
            self.now = self.now + (seconds - self.now + 600) % DAY - 600 if self.now else seconds + DAY
            return self.now
        return None


class TorchXlaReader(Reader):
    """Reads the loss and the rate of each device, and the times at which epochs begin and end."""

    kind = "torch_xla"
    cues = ("Device=", "[xla:", " train begin", " train end", " test end")

    def __init__(self, file_name: str) -> None:
        super().__init__(file_name)
        self._states: dict[Records, _RunState] = defaultdict(_RunState)

    def _state(self) -> _RunState:
        return self._states[self.collector.current()]

    def read(self, line: Line) -> bool:
        """Reads a line about a step or an epoch. The output of two devices may have run together in one line."""
        text = line.text
        if "Device=" in text or "[xla:" in text:
            text = " ".join(text.split())
            steps = [_STEP.match(part) for part in _before_each_step(text).split("\n")[1:]]
            for step in filter(None, steps):
                self._add_step(step, line.source)
            if not all(steps):
                raise SkipLine("a line of torch_xla that is cut off, or broken by other output")
            return bool(steps) or "Test Device=" in text or "Accuracy=" in text
        if event := _EPOCH.search(text):
            self._add_event(int(event[1]), event[2], event[3])
        elif self._states and (finished := _FINISHED.search(text)):
            self._state().epoch = int(finished[2]) + 1
            if finished[1] == "test" and finished[3]:
                self._state().accuracy[int(finished[2])] = float(finished[3]) / 100
        else:
            return False
        return True

    def _add_step(self, found: re.Match[str], source: str) -> None:
        step, device = int(found["step"] or found["count"]), found["device"] or found["core"]
        epoch = int(found["epoch"]) if found["epoch"] else self._state().epoch
        values = {figures.LOSS: float(found["loss"]), _DEVICE_RATE: float(found["rate"])}
        if (now := self._state().clock(found["time"])) is not None:
            values[_TIME] = now
        self.collector.add(step, values, epoch, f"{source}{device}")
        self._state().global_rate = float(found["global_rate"])

    def _add_event(self, epoch: int, event: str, rest: str) -> None:
        last_epochs = (last for last, _ in self.collector.current().counters[""].sources.values())
        if event == "train begin" and epoch <= max(last_epochs, default=-1):
            self.collector.end_runs()
        state = self._state()
        state.epoch = epoch
        check_epoch_count(max([len(state.accuracy), *map(len, state.times.values())]))
        if (now := state.clock(rest)) is not None:
            state.times.setdefault(event, {}).setdefault(epoch, now)
        if accuracy := _ACCURACY.search(rest):
            state.accuracy[epoch] = float(accuracy[1]) / 100

    def runs(self) -> Iterator[ComparableRun]:
        """Yields the runs that have at least one step."""
        return (_as_run(each, self._states[each]) for each in self.collector.runs if each.curves())


def _before_each_step(text: str) -> str:
    """Returns a line with a newline before each device's report in it."""
    return _OLD_STEP_BEGINS.sub("\n[xla:", text.replace("Training Device=", "\nTraining Device="))


def _as_run(records: Records, state: _RunState) -> ComparableRun:
    """Returns the run with its throughput over all devices, and the durations that its clock times give.

    `sec_per_epoch` leaves out the first epoch, which includes compilation. If there is no other, that epoch's warm-up
    steps are counted at the steady speed, as in raydp's own runs.
    """
    devices = statistics.median_high(lines for _, lines in records.of("step", _DEVICE_RATE).sums.values())  # one each
    rates = {step: rate * devices for step, rate in records.points("step", _DEVICE_RATE).items()}
    begins, ends, tested = (state.times.get(event, {}) for event in ("train begin", "train end", "test end"))
    seconds = {epoch: float(ends[epoch] - begins[epoch]) for epoch in begins if epoch in ends}
    metrics = {"global_rate_per_device": state.global_rate} if state.global_rate is not None else {}
    metrics |= epoch_times(seconds)
    if begins and tested:
        metrics["wall_seconds"] = float(max(*tested.values(), *ends.values(), 0) - min(begins.values()))
    caveats: tuple[str, ...] = ()
    if begins and (steady := steady_state(rates)):
        times = records.points("step", _TIME)
        clock = {step: now for step, now in times.items() if now <= min(ends.values(), default=now)}
        first, last = steady.first_step, max(clock, default=0)
        if first in clock and last - first >= last / 2 > 0:
            metrics["warmup_seconds"] = clock[first] - min(begins.values())
            if len(seconds) == 1:
                per_step = (clock[last] - clock[first]) / (last - first)
                metrics["sec_per_epoch"] = metrics["train_seconds"] - metrics["warmup_seconds"] + per_step * (first + 1)
                caveats = ("derived",)
    run = as_run(records, TorchXlaReader.kind)
    return replace(
        run,
        ranks=devices,
        rates=rates,
        curves={"test_accuracy": state.accuracy, "epoch_seconds": seconds},
        metrics=metrics,
        caveats=caveats,
        notes=(*run.notes, f"This log shows {counted(devices, 'device')}. If other hosts took part, give --ranks."),
    )
