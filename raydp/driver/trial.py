"""Runs one trial to its end, with as many attempts as it takes, and makes its record."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import TypeGuard

from raydp.analysis.speed import lost_its_cores, measure_speed
from raydp.core.equivalence import Verdict
from raydp.core.events import Checkpointed, Evaluated, RanksPlaced, TrialFailed, TrialFinished
from raydp.core.history import History, fold
from raydp.core.messages import logger
from raydp.core.plan import Listener
from raydp.core.records import Caveat, Evaluation, Status, TrialRecord
from raydp.core.resources import ResourceRequest
from raydp.core.script_facts import NOT_DATA_PARALLEL, ScriptFacts
from raydp.core.secrets import without_passwords
from raydp.core.spec import TrialSpec
from raydp.driver.checkpoints import Checkpoint, Checkpoints
from raydp.executors import TrialExecutor


class TrialRun:
    """One trial in progress. `run` drives it, and `record` can be asked for from another thread at any time."""

    def __init__(
        self,
        spec: TrialSpec,
        executor: TrialExecutor,
        checkpoints: Checkpoints,
        listeners: Sequence[Listener],
        check: Callable[[TrialSpec], Verdict | None] = lambda _: None,
    ) -> None:
        self._spec, self._executor, self._checkpoints, self._listeners = spec, executor, checkpoints, listeners
        self._history = History()
        self._checkpoint: Checkpoint | None = None
        self._check, self._may_restart = check, False
        self._verdict: Verdict | None = None
        self._seconds = 0.0  # for which earlier attempts held devices
        self._placed_at: float | None = None  # when this attempt got its devices

    def run(self) -> None:
        """Runs attempts until one finishes, one fails through the job's own fault, or `max_restarts` is used up."""
        name, most = self._spec.trial.name, self._spec.settings.max_restarts
        self._verdict = self._check(self._spec)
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
                if isinstance(event, RanksPlaced):
                    self._placed_at = time.monotonic()
                self._history = fold(self._history, event, self._wall_seconds())
                if isinstance(event, Checkpointed):
                    self._checkpoint = Checkpoint(step=event.step, history=self._history, state=event.state)
                    self._checkpoints.save(self._spec.key, self._checkpoint)
                for listener in self._listeners:
                    listener.on_events(self._spec.trial, event)
        self._seconds, self._placed_at = self._history.wall_seconds, None
        assert self._history.outcome, "An executor has to end with TrialFinished or TrialFailed."
        return self._history.outcome

    def _wall_seconds(self) -> float:
        """Returns for how long the trial has held devices. The wait for them costs nothing, and so does not count."""
        placed_at = self._placed_at
        return self._seconds + (0 if placed_at is None else time.monotonic() - placed_at)

    def _resume(self, checkpoint: Checkpoint) -> None:
        """Takes over from an earlier driver."""
        history, self._checkpoint = checkpoint.history, checkpoint
        self._seconds = history.wall_seconds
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

    @property
    def resources(self) -> ResourceRequest:
        """The devices that the trial holds, or waits for."""
        return self._spec.resources

    def record(self) -> TrialRecord:
        """Returns the trial's record. Until the trial has come to an end, its status is `interrupted`."""
        history = self._history
        outcome = None if self._is_followed_by_restart(history.outcome) else history.outcome
        finished = outcome if isinstance(outcome, TrialFinished) else TrialFinished(step=history.steps)
        status, reason = _status(outcome, self._spec.settings.max_restarts)
        speed = None
        # Infinities and denormals compute at another speed, and a script's timings need the facts from its end.
        if (
            history.started
            and status != "diverged"
            and (not self._spec.settings.command or (finished.script and finished.step))
        ):
            speed = measure_speed(
                history.timing_windows, history.started, history.first_attempt_steps, finished.buckets
            )
        verdict = self._verdict
        if history.differences:
            known = verdict or Verdict()
            verdict = dataclasses.replace(known, causes=tuple(dict.fromkeys((*known.causes, *history.differences))))
        started = history.started
        started = started and dataclasses.replace(started, notes=(*started.notes, *finished.notes))
        settings, script = self._spec.settings, finished.script or ScriptFacts()
        node_ids = [rank.node_id for rank in history.ranks]
        caveats: dict[Caveat, object] = {
            "extrapolated": speed and speed.sec_per_epoch and not speed.epoch_seconds,
            "simulated": history.simulated,
            "contended": history.contended or (lost_its_cores(history.timing_windows) and not history.simulated),
            "uneven": history.started and history.started.uneven,
            "restarted": history.restarts,
            "not_equivalent": (verdict and verdict.causes) or NOT_DATA_PARALLEL.intersection(script.faults),
            "batch_mismatch": settings.decides("batch_size") and script.batch_size not in (None, settings.global_batch),
            "socket_fallback": finished.network and finished.network.is_fallback(node_ids, settings.env),
        }
        return TrialRecord(
            trial=self._spec.trial,
            status=status,
            reason=reason and without_passwords(reason),
            started=started,
            ranks=history.ranks,
            steps=history.steps,
            evaluations=tuple(history.evaluations),
            speed=speed,
            wall_seconds=history.wall_seconds if outcome else self._wall_seconds(),
            peak_memory_bytes=finished.peak_memory_bytes,
            compilations=finished.compilations,
            restarts=history.restarts,
            caveats=tuple(caveat for caveat, applies in caveats.items() if applies),
            versions=history.versions,
            equivalence=verdict,
            chance=finished.chance,
            target_weights_step=finished.target_weights_step,
            script=finished.script,
            gpus=finished.gpus,
            network=finished.network,
        )


def as_events(evaluations: Sequence[Evaluation]) -> list[Evaluated]:
    """Returns stored evaluations as the events that they came from, for listeners that have not seen those."""
    return [Evaluated(step=each.step, metrics=each.metrics, samples=each.samples) for each in evaluations]


def _status(outcome: TrialFinished | TrialFailed | None, max_restarts: int) -> tuple[Status, str | None]:
    match outcome:
        case TrialFailed(retryable=True):
            return "failed", f"{outcome.reason}\nIt was restarted {max_restarts} times, which is max_restarts."
        case TrialFailed():
            return "failed", outcome.reason
        case TrialFinished(diverged=True):
            return "diverged", f"the loss blew up by step {outcome.step}"
        case TrialFinished(pruned=True):
            return "pruned", f"it was far behind the best so far by step {outcome.step}"
    return "finished" if outcome else "interrupted", None
