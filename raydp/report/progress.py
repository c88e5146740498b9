"""Live progress on stderr: bars on a terminal, and plain lines in a log."""

import statistics
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from rich import progress as bars
from rich.console import Console

from raydp.core.events import Progress, TrialStarted
from raydp.core.records import Trial, TrialRecord
from raydp.core.secrets import without_passwords
from raydp.report.table import counted, duration

LINE_EVERY_SECONDS = 15.0


@dataclass
class _Running:
    trial: Trial
    started: TrialStarted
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
        self._waiting: Counter[int] = Counter()
        self._seconds: dict[int, list[float]] = defaultdict(list)  # of ended trials, by device count
        self._total: int | None = None
        self._ended = 0

    def __enter__(self) -> Self:
        if self._live:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bars.stop()

    def tell(self, text: str) -> None:
        self._console.print(without_passwords(text))

    def sweep_started(self, sweep_id: str, done: int, total: int | None, resumed: bool, finished: bool) -> None:
        """A search that is bounded by time alone has no `total`."""
        self._total, self._ended = total, done
        if not resumed:
            self.tell(f"Sweep {sweep_id}: {'a search' if total is None else counted(total, 'trial')}.")
        elif finished:
            self.tell(f"Nothing to resume: all {done} trials of sweep {sweep_id} are done.")
        else:
            self.tell(f"Resuming sweep {sweep_id}: {done}{f' of {total}' * bool(total)} trials are done already.")

    def expect(self, device_counts: Iterable[int]) -> None:
        """Of the trials that have yet to start."""
        self._waiting = Counter(device_counts)

    def trial_started(self, trial: Trial, started: TrialStarted, step: int) -> None:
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
            self._ended += not record.trial.timing
            if record.status == "finished" and record.wall_seconds and not record.trial.timing:
                self._seconds[record.trial.settings.devices].append(record.wall_seconds)
            facts = [f"{name} {record.scores[name]:.4f}"] if (name := record.deciding_metric) else []
            facts += [f"{record.speed.sec_per_epoch:.3g} s/epoch"] if record.speed else []
            facts += record.caveats
            ending = f": {record.reason}" if record.reason else f", {', '.join(facts)}" if facts else ""
            count = "" if record.trial.timing else f"[{self._ended}{f'/{self._total}' * bool(self._total)}] "
            self.tell(f"{count}{record.trial.name}: {record.status}{ending}")

    def _forget(self, trial: Trial) -> None:
        if running := self._running.pop(trial.key, None):
            self._bars.remove_task(running.bar)

    def _time_left(self) -> str:
        """A waiting trial is taken to last as long as others with its device count, or else the running ones."""
        if any(running.trial.timing for running in self._running.values()):
            return "timing"
        paces = [(running, pace) for running in self._running.values() if (pace := running.pace())]
        typical = statistics.fmean(pace for _, pace in paces)
        seconds = sum(pace * (1 - running.step / running.started.total_steps) for running, pace in paces)
        for devices, count in self._waiting.items():
            seconds += count * statistics.fmean(self._seconds[devices][-8:] or [typical])
        return f"about {duration(seconds / len(self._running))} left in the sweep"
