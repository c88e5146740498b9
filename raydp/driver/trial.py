"""Runs one trial to its end, with as many attempts as it takes, and makes its record."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import TypeGuard

from raydp.analysis.speed import measure_speed
from raydp.core.events import Checkpointed, Evaluated, TrialFailed, TrialFinished
from raydp.core.history import History, fold
from raydp.core.messages import logger
from raydp.core.plan import Listener
from raydp.core.records import Caveat, Evaluation, Status, TrialRecord
from raydp.core.secrets import without_passwords
from raydp.core.spec import TrialSpec
from raydp.driver.checkpoints import Checkpoint, Checkpoints
from raydp.executors import TrialExecutor


class TrialRun:
    """One trial in progress. `run` drives it, and `record` can be asked for from another thread at any time."""

    def __init__(
        self, spec: TrialSpec, executor: TrialExecutor, checkpoints: Checkpoints, listeners: Sequence[Listener]
    ) -> None:
        self._spec, self._executor, self._checkpoints, self._listeners = spec, executor, checkpoints, listeners
        self._history = History()
        self._checkpoint: Checkpoint | None = None
        self._began, self._may_restart = time.monotonic(), False

    def run(self) -> None:
        """Runs attempts until one finishes, one fails through the job's own fault, or `max_restarts` is used up."""
        name, most = self._spec.trial.name, self._spec.settings.max_restarts
        if checkpoint := self._checkpoints.latest(self._spec.key):
            self._resume(checkpoint)
        for attempt in range(most + 1):
            self._may_restart = attempt < most
            if not self._is_followed_by_restart(outcome := self._attempt()):
                return
            logger.warning(f"{name}: {outcome.reason}\nRestarting ({attempt + 1} of {most}).")
            self._rewind(restarts=self._history.restarts + 1)

    def _is_followed_by_restart(self, outcome: TrialFinished | TrialFailed | None) -> TypeGuard[TrialFailed]:
        return isinstance(outcome, TrialFailed) and outcome.retryable and self._may_restart

    def _attempt(self) -> TrialFinished | TrialFailed:
        state = self._checkpoint.state if self._checkpoint else None
        with contextlib.closing(self._executor.run(self._spec, state)) as events:
            for event in events:
                self._history = fold(self._history, event, time.monotonic() - self._began)
                if isinstance(event, Checkpointed):
                    self._checkpoint = Checkpoint(step=event.step, history=self._history, state=event.state)
                    self._checkpoints.save(self._spec.key, self._checkpoint)
                for listener in self._listeners:
                    listener.on_events(self._spec.trial, event)
        assert self._history.outcome, "An executor has to end with TrialFinished or TrialFailed."
        return self._history.outcome

    def _resume(self, checkpoint: Checkpoint) -> None:
        """Takes over from an earlier driver."""
        history, self._checkpoint = checkpoint.history, checkpoint
        self._began -= history.wall_seconds
        self._rewind(restarts=history.restarts + 1)
        logger.info(f"{self._spec.trial.name}: going on from step {checkpoint.step}.")
        for listener in self._listeners:
            listener.on_events(self._spec.trial, *history.progress, *as_events(history.evaluations))

    def _rewind(self, restarts: int) -> None:
        """Takes the history back to the last checkpoint, or to the start."""
        now, then = self._history, self._checkpoint.history if self._checkpoint else History()
        steps = then.first_attempt_steps or then.steps or None
        self._history = dataclasses.replace(
            then, first_attempt_steps=steps, restarts=restarts, started=now.started, versions=now.versions
        )

    def record(self) -> TrialRecord:
        """Returns the trial's record. Until the trial has come to an end, its status is `interrupted`."""
        history = self._history
        outcome = None if self._is_followed_by_restart(history.outcome) else history.outcome
        finished = outcome if isinstance(outcome, TrialFinished) else TrialFinished(step=history.steps)
        status, reason = _status(outcome, self._spec.settings.max_restarts)
        speed = None
        if history.started and status != "diverged":  # infinities and denormals compute at another speed
            speed = measure_speed(
                history.timing_windows, history.started, history.first_attempt_steps, finished.buckets
            )
        caveats: dict[Caveat, object] = {
            "extrapolated": speed and speed.sec_per_epoch and not speed.epoch_seconds,
            "simulated": history.simulated,
            "contended": history.contended,
            "uneven": history.started and history.started.uneven,
            "restarted": history.restarts,
        }
        return TrialRecord(
            trial=self._spec.trial,
            status=status,
            reason=reason and without_passwords(reason),
            started=history.started,
            ranks=history.ranks,
            steps=history.steps,
            evaluations=history.evaluations,
            speed=speed,
            wall_seconds=history.wall_seconds if outcome else time.monotonic() - self._began,
            peak_memory_bytes=finished.peak_memory_bytes,
            compilations=finished.compilations,
            restarts=history.restarts,
            caveats=tuple(caveat for caveat, applies in caveats.items() if applies),
            versions=history.versions,
        )


def as_events(evaluations: Sequence[Evaluation]) -> list[Evaluated]:
    """Returns stored evaluations as the events that they came from, for listeners that have not seen those."""
    return [Evaluated(step=each.step, metrics=each.metrics) for each in evaluations]


def _status(outcome: TrialFinished | TrialFailed | None, max_restarts: int) -> tuple[Status, str | None]:
    match outcome:
        case TrialFailed(retryable=True):
            return "failed", f"{outcome.reason}\nIt was restarted {max_restarts} times, which is max_restarts."
        case TrialFailed():
            return "failed", outcome.reason
        case TrialFinished(diverged=True):
            return "diverged", f"the loss blew up by step {outcome.step}"
        case TrialFinished(pruned=True):
            return "pruned", f"it was far behind the search's best by step {outcome.step}"
    return "finished" if outcome else "interrupted", None
