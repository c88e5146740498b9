"""Runs a sweep's trials, `max_concurrent` at a time, and records each as it ends."""

import contextlib
import heapq
import queue
import threading

from raydp.analysis.best import best_trial
from raydp.cluster.pool import ReplicaPool
from raydp.cluster.replica_group import Cancelled
from raydp.core.errors import StorageError
from raydp.core.events import Evaluated
from raydp.core.records import RESULTS, TrialRecord
from raydp.driver.checkpoints import Checkpoints
from raydp.driver.resolver import Fitted
from raydp.driver.trial import TrialRun
from raydp.planners.grid import Agenda
from raydp.report.progress import Display
from raydp.tracking.sweep_log import SweepLog


class Runner:
    """Each running trial has a thread. The main thread only waits, so a signal always finds it free."""

    def __init__(
        self,
        agenda: Agenda,
        pool: ReplicaPool,
        log: SweepLog,
        checkpoints: Checkpoints,
        display: Display,
        tags: dict[str, str],
    ) -> None:
        self._agenda, self._tags = agenda, tags
        self._pool, self._log, self._checkpoints, self._display = pool, log, checkpoints, display
        self._checkpointed = list(agenda.known)  # trials that have a result, and may still have checkpoints
        self.best_weights: dict[str, bytes] = {}  # of the best trial so far alone
        self._running: dict[str, TrialRun] = {}
        self._ended: queue.SimpleQueue[tuple[TrialRun, TrialRecord | BaseException]] = queue.SimpleQueue()

    def run(self, at_once: int) -> None:
        try:
            while self._start_more(at_once):
                self._collect()
                coming = self._agenda.coming()
                if coming and at_once == 1:
                    self._pool.keep_only(coming)
                elif coming or self._running:
                    self._pool.keep_at_most(sum(heapq.nlargest(at_once, (need.devices for need in coming))))
        except BaseException:
            self._pool.cancelled.set()
            for run in self._running.values():
                with contextlib.suppress(StorageError):
                    self._record(run.outcome or run.record("interrupted"), run.weights)
            raise

    def _start_more(self, at_once: int) -> bool:
        """Whether any trial is running."""
        for record in self._agenda.derivable():
            self._log.trial_began(record.trial, self._tags)
            self._log.trial_progressed(
                record.trial, *(Evaluated(each.step, each.metrics) for each in record.evaluations)
            )
            self._record(record)
        while len(self._running) < at_once and (fitted := self._agenda.next()):
            self._log.trial_began(fitted.trial, self._tags | fitted.tags)
            if fitted.obstacle:
                self._record(TrialRecord(fitted.trial, "skipped", fitted.obstacle))
            else:
                self._start(fitted)
        self._display.expect(need.devices for need in self._agenda.coming())
        return bool(self._running)

    def discard_checkpoints(self) -> None:
        """Those kept away from this node wait until the result is too."""
        for key in list(self._checkpointed):
            if self._log.is_delivered(key) or not self._checkpoints.outlive_the_node:
                self._checkpoints.remove(f"{self._log.sweep_id}/{key}")
                self._checkpointed.remove(key)

    def _start(self, fitted: Fitted) -> None:
        run = self._running[fitted.trial.key] = TrialRun(
            fitted, self._pool, self._log, self._checkpoints, self._display
        )

        def work() -> None:
            try:
                run.outcome = run.run()
                self._ended.put((run, run.outcome))
            except Cancelled:
                pass
            except BaseException as error:
                self._ended.put((run, error))

        threading.Thread(target=work, name="raydp-trial", daemon=True).start()

    def _collect(self) -> None:
        run, outcome = self._next_ended()
        if isinstance(outcome, BaseException):
            raise outcome
        key = run.trial.key
        self._record(outcome, run.weights)
        del self._running[key]
        if outcome.status in RESULTS:
            self._checkpointed.append(key)
        self.discard_checkpoints()
        if best_trial([*(self._agenda.known[other] for other in self.best_weights), outcome]) is outcome:
            self.best_weights = {key: run.weights}

    def _next_ended(self) -> tuple[TrialRun, TrialRecord | BaseException]:
        while True:
            # A signal may reach another thread, and is then handled only when this one wakes.
            with contextlib.suppress(queue.Empty):
                return self._ended.get(timeout=0.1)

    def _record(self, record: TrialRecord, weights: bytes = b"") -> None:
        self._log.trial_ended(record, weights)
        self._display.trial_ended(record)
        self._agenda.ended(record)
