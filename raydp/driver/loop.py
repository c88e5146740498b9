"""The sweep loop: ask the planner, start the trials that it wants, and record each one as it ends."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from raydp.cluster.pool import ReplicaPool
from raydp.core.errors import StorageError
from raydp.core.messages import logger
from raydp.core.plan import Listener, Plan, SweepState
from raydp.core.records import TrialRecord
from raydp.core.spec import TrialSpec
from raydp.driver.checkpoints import Checkpoints
from raydp.driver.equivalence import EquivalenceChecks
from raydp.driver.trial import TrialRun, as_events
from raydp.executors import TrialExecutor
from raydp.planners.planner import Planner

MAX_REFUSALS = 5


@dataclass(kw_only=True)
class SweepLoop:
    """Runs a sweep's trials, each in a thread. The main thread only waits, so a signal always finds it free."""

    planner: Planner
    plan: Plan  # the planner's latest answer
    state: SweepState
    executor: TrialExecutor
    pool: ReplicaPool
    checks: EquivalenceChecks
    checkpoints: Checkpoints
    listeners: Sequence[Listener]
    tags: Mapping[str, str]  # for every trial's run
    _runs: dict[str, TrialRun] = field(default_factory=dict)
    _ended: queue.SimpleQueue[str | BaseException] = field(default_factory=queue.SimpleQueue)  # a key, or an error
    _notes: set[str] = field(default_factory=set)
    _refusals: list[str] = field(default_factory=list)
    _began: float = 0.0

    def run(self) -> None:
        """Returns when the planner wants no more trials and none is running."""
        slots = self.planner.job.max_concurrent
        self._began = time.monotonic() - self.state.seconds
        try:
            while True:
                waiting = self._ask()
                running = [run.resources for run in self._runs.values()]
                self.pool.keep_warm(self.plan.pending_resources(self.state), slots, running)
                while waiting:
                    for wanted in waiting:
                        self._start(wanted)
                    waiting = self._ask() if len(self._runs) < slots else []
                if not self._runs:
                    return
                self._end_trial(self._wait_for_one().record())
        except BaseException:
            interrupted = [run.record() for run in self._runs.values()]
            self.pool.cancelled.set()
            for record in interrupted:
                with contextlib.suppress(StorageError):
                    self._end_trial(record)
            raise

    def _ask(self) -> list[TrialSpec | TrialRecord]:
        """Asks the planner again, and returns the next trial to train, or else all before it that need no training."""
        self.state.seconds, self.state.spent = time.monotonic() - self._began, self.pool.meter.spent()
        self.plan = self.planner.ask(self.state)
        self.state.tags |= {spec.key: spec.tags for spec in self.plan.trials if isinstance(spec, TrialSpec)}
        self._refusals = list(dict.fromkeys([*self._refusals, *self.plan.refusals]))[:MAX_REFUSALS]
        for note in (note for note in (*self._refusals, *self.plan.notes) if note not in self._notes):
            self._notes.add(note)
            logger.info(note)
        for listener in self.listeners:
            listener.on_plan(self.plan, self.state)
        waiting = self.plan.waiting(self.state)
        untrained = itertools.takewhile(lambda each: isinstance(each, TrialRecord) or each.skip_reason, waiting)
        return list(untrained) or waiting[:1]

    def _start(self, wanted: TrialSpec | TrialRecord) -> None:
        """Starts a trial's thread, or records it at once if it is derived or skipped."""
        tags = {**self.tags, **wanted.tags} if isinstance(wanted, TrialSpec) else self.tags
        for listener in self.listeners:
            listener.on_start(wanted.trial, tags)
        if isinstance(wanted, TrialRecord):
            for listener in self.listeners:
                listener.on_events(wanted.trial, *as_events(wanted.evaluations))
            self._end_trial(wanted)
        elif wanted.skip_reason:
            self._end_trial(TrialRecord(trial=wanted.trial, status="skipped", reason=wanted.skip_reason))
        else:
            self._runs[wanted.key] = TrialRun(
                wanted, self.executor, self.checkpoints, self.listeners, self.checks.verdict
            )
            self.state.running.add(wanted.key)
            threading.Thread(target=self._work, args=[wanted.key], name="raydp-trial", daemon=True).start()

    def _work(self, key: str) -> None:
        try:
            self._runs[key].run()
            self._ended.put(key)
        except BaseException as error:
            self._ended.put(error)

    def _wait_for_one(self) -> TrialRun:
        while True:
            with contextlib.suppress(queue.Empty):  # a signal that reaches another thread is handled when this wakes
                if isinstance(ended := self._ended.get(timeout=0.1), BaseException):
                    raise ended
                return self._runs[ended]

    def _end_trial(self, record: TrialRecord) -> None:
        for listener in self.listeners:
            listener.on_end(record)
        self.state.records[record.trial.key] = record
        self.state.running.discard(record.trial.key)
        self._runs.pop(record.trial.key, None)
