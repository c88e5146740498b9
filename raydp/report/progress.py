"""Live progress on stderr: bars on a terminal, and plain lines in a log."""

import statistics
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rich import progress as bars
from rich.console import Console

from raydp.analysis.best import deciding_metric
from raydp.events import Progress, Started
from raydp.records import Trial, TrialRecord
from raydp.secrets import without_passwords

LINE_EVERY_SECONDS = 15.0


@dataclass
class _Running:
    trial: Trial
    started: Started
    bar: bars.TaskID
    first_step: int
    step: int
    began: float
    printed: float

    def pace(self) -> float | None:
        """Seconds for the whole trial, at its speed so far."""
        done = self.step - self.first_step
        return (time.monotonic() - self.began) * self.started.total_steps / done if done else None


class Display:
    def __init__(self, live: bool = True) -> None:
        self._console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._live = live and sys.stderr.isatty()
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # the driver may share its cores with replicas
            redirect_stdout=False,
        )
        self._lock = threading.RLock()
        self._running: dict[str, _Running] = {}
        self._waiting: dict[str, int] = {}  # each trial's device count
        self._seconds: dict[int, list[float]] = defaultdict(list)  # of ended trials, by device count
        self._total = self._ended = 0

    def __enter__(self) -> Self:
        if self._live:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bars.stop()

    def tell(self, text: str) -> None:
        self._console.print(without_passwords(text))

    def sweep_started(self, sweep_id: str, trials: Sequence[Trial], total: int, resumed: bool) -> None:
        self._waiting = {trial.key: trial.settings.devices for trial in trials}
        self._total, self._ended = total, total - len(trials)
        if not resumed:
            self.tell(f"Sweep {sweep_id}: {total} trial{'s' * (total != 1)}.")
        elif trials:
            self.tell(f"Resuming sweep {sweep_id}: {self._ended} of {total} trials are done already.")
        else:
            self.tell(f"Nothing to resume: all {total} trials of sweep {sweep_id} are done.")

    def trial_started(self, trial: Trial, started: Started, step: int) -> None:
        with self._lock:
            self._forget(trial)
            bar = self._bars.add_task(trial.name, total=started.total_steps, completed=step, detail="")
            self._running[trial.key] = _Running(trial, started, bar, step, step, time.monotonic(), time.monotonic())

    def trial_progressed(self, trial: Trial, event: Progress) -> None:
        with self._lock:
            running = self._running.get(trial.key)
            losses = [loss for loss in event.losses if loss is not None]
            if running is None or not losses:
                return
            running.step = event.first_step + len(event.losses)
            detail = f"step {running.step}/{running.started.total_steps}, loss {losses[-1]:.4f}, {self._time_left()}"
            self._bars.update(running.bar, completed=running.step, detail=detail)
            if not self._live and time.monotonic() - running.printed > LINE_EVERY_SECONDS:
                running.printed = time.monotonic()
                self.tell(f"  {trial.name}: {detail}")

    def trial_ended(self, record: TrialRecord) -> None:
        with self._lock:
            self._forget(record.trial)
            self._ended += 1
            if record.status == "finished" and record.wall_seconds:
                self._seconds[record.trial.settings.devices].append(record.wall_seconds)
            facts = [f"{name} {record.scores[name]:.4f}"] if (name := deciding_metric(record)) else []
            facts += [f"{record.speed.sec_per_epoch:.3g} s/epoch"] if record.speed else []
            facts += record.caveats
            ending = f": {record.reason}" if record.reason else f", {', '.join(facts)}" if facts else ""
            self.tell(f"[{self._ended}/{self._total}] {record.trial.name}: {record.status}{ending}")

    def _forget(self, trial: Trial) -> None:
        self._waiting.pop(trial.key, None)
        if running := self._running.pop(trial.key, None):
            self._bars.remove_task(running.bar)

    def _time_left(self) -> str:
        """A waiting trial is taken to last as long as others with its device count, or else the running ones."""
        paces = [(running, pace) for running in self._running.values() if (pace := running.pace())]
        typical = statistics.fmean(pace for _, pace in paces)
        seconds = sum(pace * (1 - running.step / running.started.total_steps) for running, pace in paces)
        for devices, count in Counter(self._waiting.values()).items():
            seconds += count * statistics.fmean(self._seconds[devices][-8:] or [typical])
        return f"about {duration(seconds / len(self._running))} left in the sweep"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
