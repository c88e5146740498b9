"""Shows a sweep's progress on stderr, as bars on a terminal and as plain lines in a log."""

import statistics
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from rich import progress as bars
from rich.console import Console

from raydp.core.events import Event, Progress, TrialStarted
from raydp.core.messages import counted, logger
from raydp.core.plan import Listener, Plan, SweepState
from raydp.core.records import Trial, TrialRecord
from raydp.report.table import duration, significant

LINE_EVERY_SECONDS = 15.0


@dataclass(kw_only=True)
class _Running:
    """Tracks how far a running trial has got."""

    trial: Trial
    total_steps: int | None
    bar: bars.TaskID
    first_step: int | None = None  # of this attempt, once it has reported
    step: int = 0
    began: float = field(default_factory=time.monotonic)
    printed: float = field(default_factory=time.monotonic)

    def total_seconds(self) -> float | None:
        """Returns how long the whole trial would take at its speed so far, or None before its first step."""
        done = self.step - (self.first_step or 0)
        return (time.monotonic() - self.began) * self.total_steps / done if done and self.total_steps else None


class ProgressDisplay(Listener):
    """Shows a bar for each running trial on a terminal, and logs a line now and then elsewhere."""

    def __init__(self) -> None:
        console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._on_terminal = sys.stderr.isatty()
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,  # the driver may share its cores with replicas
            redirect_stdout=False,
        )
        self._lock = threading.RLock()
        self._running: dict[str, _Running] = {}
        self._waiting: Counter[int] = Counter()
        self._seconds: dict[int, list[float]] = defaultdict(list)  # of ended trials, by device count
        self._total: int | None = None
        self._ended, self._open_ended = 0, False

    def __enter__(self) -> Self:
        if self._on_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bars.stop()

    def announce(self, sweep_id: str, plan: Plan, state: SweepState, resumed: bool) -> None:
        """Logs which sweep begins or resumes, and how many of its trials are left."""
        self._ended = sum(not record.trial.timing for record in plan.records(state))
        if not resumed:  # a search that is bounded by time alone has no total
            size = "a search" if plan.total is None else counted(plan.total, "trial")
            logger.info(f"Sweep {sweep_id}: {'raydp chooses the trials' if plan.open_ended else size}.")
        elif not plan.pending_resources(state):
            why = f"the budget of sweep {sweep_id} allows no more" if plan.shortfall else None
            logger.info(f"Nothing to resume: {why or f'all {self._ended} trials of sweep {sweep_id} are done'}.")
        else:
            done = f"{self._ended} of {plan.total}" if plan.total else self._ended
            logger.info(f"Resuming sweep {sweep_id}: {done} trials are done already.")

    def on_plan(self, plan: Plan, state: SweepState) -> None:
        """Notes how many trials are still to come, for the estimate of the time left."""
        self._total, self._waiting = plan.total, Counter(each.devices for each in plan.pending_resources(state))
        self._open_ended = plan.open_ended

    def on_start(self, trial: Trial, tags: Mapping[str, str]) -> None:
        """Counts one trial fewer as waiting."""
        self._waiting = self._waiting - Counter([trial.settings.devices])

    def on_events(self, trial: Trial, *events: Event) -> None:
        """Adds the trial's bar when it starts to train, and advances it."""
        with self._lock:
            for event in events:
                if isinstance(event, TrialStarted):
                    self._remove_bar(trial)
                    bar = self._bars.add_task(trial.name, total=event.total_steps, detail="")
                    self._running[trial.key] = _Running(trial=trial, total_steps=event.total_steps, bar=bar)
                elif isinstance(event, Progress) and trial.key in self._running:
                    self._advance(self._running[trial.key], event)

    def on_end(self, record: TrialRecord) -> None:
        """Logs a line with the trial's result."""
        with self._lock:
            self._remove_bar(record.trial)
            self._ended += not record.trial.timing
            if record.status == "finished" and record.wall_seconds and not record.trial.timing:
                self._seconds[record.trial.settings.devices].append(record.wall_seconds)
            facts = [f"{name} {record.scores[name]:.4f}"] if (name := record.deciding_metric) else []
            if speed := record.speed:
                per_epoch, rate = speed.sec_per_epoch, significant(speed.samples_per_sec)
                facts.append(f"{per_epoch:.3g} s/epoch" if per_epoch else f"{rate} samples/s")
            ending = f": {record.reason}" if record.reason else "".join(f", {x}" for x in (*facts, *record.caveats))
            count = f"[{self._ended}/{self._total}] " if self._total else f"[{self._ended}] "
            logger.info(f"{'' if record.trial.timing else count}{record.trial.name}: {record.status}{ending}")

    def _advance(self, running: _Running, event: Progress) -> None:
        """Advances the trial's bar. Where there is no terminal, it logs a line every `LINE_EVERY_SECONDS`."""
        if running.first_step is None:
            running.first_step = running.step = event.first_step
        if losses := [loss for loss in event.losses if loss is not None]:
            running.step = event.first_step + len(event.losses)
            detail = f"step {running.step}, loss {losses[-1]:.4f}"  # a script does not say how long it is
            if running.total_steps:
                detail = f"step {running.step}/{running.total_steps}, loss {losses[-1]:.4f}, {self._time_left()}"
            self._bars.update(running.bar, completed=running.step, detail=detail)
            if not self._on_terminal and time.monotonic() - running.printed > LINE_EVERY_SECONDS:
                running.printed = time.monotonic()
                logger.info(f"  {running.trial.name}: {detail}")

    def _remove_bar(self, trial: Trial) -> None:
        if running := self._running.pop(trial.key, None):
            self._bars.remove_task(running.bar)

    def _time_left(self) -> str:
        """Returns the time that is left in the sweep, in words.

        A waiting trial is taken to last as long as the latest ones with its device count, or else as the running ones.
        """
        if any(running.trial.timing for running in self._running.values()):
            return "timing"
        totals = [(running, total) for running in self._running.values() if (total := running.total_seconds())]
        typical = statistics.fmean(total for _, total in totals)
        seconds = sum(total * (1 - running.step / (running.total_steps or 1)) for running, total in totals)
        if self._open_ended:
            return f"at most {duration(seconds)} left in this trial"
        for devices, count in self._waiting.items():
            seconds += count * statistics.fmean(self._seconds[devices][-8:] or [typical])
        return f"about {duration(seconds / len(self._running))} left in the sweep"
