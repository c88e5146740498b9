"""The lines that torch_xla's training scripts print, in today's spelling and in the older one."""

import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from raydp.analysis.steady import steady_state
from raydp.core.comparable import ComparableRun, Points
from raydp.logs.collector import MAX_STEPS, Collector, Damaged, Steps
from raydp.logs.text import NUMBER, Line

DAY = 86_400
_STEP = re.compile(
    r"(?:Training Device=(?P<device>\S+)(?: Epoch=(?P<epoch>\d+))? Step=(?P<step>\d+)"
    r"|\[(?P<core>xla:\d+)\]\((?P<count>\d+)\))"
    rf" Loss=(?P<loss>{NUMBER}) Rate=(?P<rate>{NUMBER}) GlobalRate=(?P<overall>{NUMBER}) Time=(?P<time>.*)"
)
_STEP_BEGINS = re.compile(r"Training Device=|\[xla:\d+\]\(")
_EPOCH = re.compile(r"Epoch (\d+) (train begin|train end|test end)\b(.*)")
_ACCURACY = re.compile(rf"Accuracy=({NUMBER})")
_FINISHED = re.compile(rf"Finished (training|test) epoch (\d+)(?: ({NUMBER}))?")
_CLOCK = re.compile(r"(\d\d):(\d\d):(\d\d)")


@dataclass
class _Epochs:
    """What a run's log says besides its steps. Times are in seconds since its first midnight."""

    epoch: int = 1
    now: int = 0
    marks: dict[str, dict[int, int]] = field(default_factory=dict)  # by event, then by epoch
    accuracy: Points = field(default_factory=dict)
    overall: float | None = None

    def clock(self, text: str) -> int | None:
        """The times carry no date, so one that is hours before the last is on the next day."""
        if found := _CLOCK.search(text):
            seconds = int(found[1]) * 3600 + int(found[2]) * 60 + int(found[3])
            self.now = self.now + (seconds - self.now + 600) % DAY - 600 if self.now else seconds + DAY
            return self.now
        return None


class TorchXla:
    def __init__(self) -> None:
        self._collector = Collector()
        self._epochs: dict[Steps, _Epochs] = {}

    def _state(self) -> _Epochs:
        return self._epochs.setdefault(self._collector.current(), _Epochs())

    def take(self, line: Line) -> bool:
        text = line.text
        if "Device=" in text or "[xla:" in text:
            if "\t" in text or "  " in text:
                text = " ".join(text.split())
            begins = [found.start() for found in _STEP_BEGINS.finditer(text)]  # two devices may share a line
            steps = [_STEP.match(text[start:end]) for start, end in zip(begins, [*begins[1:], None], strict=False)]
            for step in filter(None, steps):
                self._add_step(step, line.source)
            if not all(steps):
                raise Damaged("a line of torch_xla that is cut off, or broken by other output")
            return bool(steps) or "Test Device=" in text or "Accuracy=" in text
        if "poch" not in text:
            return False
        if event := _EPOCH.search(text):
            self._add_event(int(event[1]), event[2], event[3])
        elif self._epochs and (finished := _FINISHED.search(text)):
            self._state().epoch = int(finished[2]) + 1
            if finished[1] == "test" and finished[3]:
                self._state().accuracy[int(finished[2])] = float(finished[3]) / 100
        else:
            return False
        return True

    def _add_step(self, found: re.Match[str], source: str) -> None:
        step, device = int(found["step"] or found["count"]), found["device"] or found["core"]
        epoch = int(found["epoch"]) if found["epoch"] else self._state().epoch
        values = {"loss": float(found["loss"]), "rate": float(found["rate"])}
        if (now := self._state().clock(found["time"])) is not None:
            values["clock"] = now
        self._collector.add(step, values, epoch, f"{source}{device}")
        self._state().overall = float(found["overall"])

    def _add_event(self, epoch: int, event: str, rest: str) -> None:
        last_epochs = (last for last, _ in self._collector.current().sources.values())
        if event == "train begin" and epoch <= max(last_epochs, default=-1):
            self._collector.end()
        state = self._state()
        state.epoch = epoch
        if max([len(state.accuracy), *map(len, state.marks.values())]) >= MAX_STEPS:
            raise Damaged(f"only the first {MAX_STEPS:,} epochs are kept")
        if (now := state.clock(rest)) is not None:
            state.marks.setdefault(event, {}).setdefault(epoch, now)
        if accuracy := _ACCURACY.search(rest):
            state.accuracy[epoch] = float(accuracy[1]) / 100

    def runs(self) -> Iterator[ComparableRun]:
        for _, steps in self._collector.runs:
            if steps.sums:
                yield _observed(steps, self._epochs[steps])


def _observed(steps: Steps, epochs: _Epochs) -> ComparableRun:
    devices = statistics.median_high(int(sums["rate"][1]) for sums in steps.sums.values())  # lines per step
    rates = {step: rate * devices for step, rate in steps.points("rate").items()}  # Rate is per device
    begins, ends, tested = (epochs.marks.get(event, {}) for event in ("train begin", "train end", "test end"))
    seconds = {epoch: float(ends[epoch] - begins[epoch]) for epoch in begins if epoch in ends}
    metrics = {"global_rate_per_device": epochs.overall} if epochs.overall is not None else {}
    metrics |= {"train_seconds": sum(seconds.values())} if seconds else {}
    metrics |= (
        {"wall_seconds": float(max(*tested.values(), *ends.values(), 0) - min(begins.values()))}
        if begins and tested
        else {}
    )
    caveats: tuple[str, ...] = ()
    if later := [each for epoch, each in seconds.items() if epoch > min(begins)]:
        metrics["sec_per_epoch"] = statistics.fmean(later)
    if begins and (steady := steady_state(rates)):
        clock = {step: now for step, now in steps.points("clock").items() if now <= min(ends.values(), default=now)}
        first, last = steady.first_step, max(clock, default=0)
        if first in clock and last - first >= last / 2 > 0:
            metrics["warmup_seconds"] = clock[first] - min(begins.values())
            if seconds and not later:  # the warm-up's steps are charged at the steady pace, as in raydp's own runs
                pace = (clock[last] - clock[first]) / (last - first)
                metrics["sec_per_epoch"] = metrics["train_seconds"] - metrics["warmup_seconds"] + pace * (first + 1)
                caveats = ("derived",)
    note = f"{devices} device{'s' * (devices > 1)} print in this log. If other hosts took part, give --ranks."
    return ComparableRun(
        name="",
        kind="torch_xla",
        ranks=devices,
        losses=steps.points("loss"),
        epoch_starts=steps.epoch_starts,
        rates=rates,
        curves={"test_accuracy": epochs.accuracy, "epoch_seconds": seconds},
        metrics=metrics,
        caveats=caveats,
        notes=(*steps.notes(), note),
    )
