"""Runs one trial to its end, from its checkpoint and on new replicas as often as it must."""

import dataclasses
import functools
import json
import time
from dataclasses import dataclass

from pydantic import TypeAdapter

from raydp.analysis.speed import measure_speed
from raydp.cluster.pool import DevicesUnavailable, ReplicaPool
from raydp.cluster.replica_group import GroupError, ReplicaGroup
from raydp.core.errors import InputError
from raydp.core.events import Checkpointed, Evaluated, Event, Progress, StepTimings, TrialFinished, TrialStarted
from raydp.core.records import Caveat, Evaluation, RankInfo, Status, TrialRecord
from raydp.core.secrets import without_passwords
from raydp.driver.checkpoints import Checkpoint, Checkpoints
from raydp.driver.resolver import Fitted
from raydp.report.progress import Display
from raydp.tracking.sweep_log import SweepLog


@dataclass(frozen=True)
class History:
    """What the trial has shown so far. It is saved with each checkpoint, and taken back to it on a restart."""

    steps: int = 0
    progress: tuple[Progress, ...] = ()  # for MLflow, which may not have had it when the node was lost
    stretches: tuple[StepTimings, ...] = ()
    first_attempt_steps: int | None = None
    evaluations: tuple[Evaluation, ...] = ()
    seats: tuple[RankInfo, ...] = ()
    simulated: bool = False
    contended: bool = False
    wall_seconds: float = 0.0
    restarts: int = 0


@functools.cache
def _histories() -> TypeAdapter[History]:
    return TypeAdapter(History)


class TrialRun:
    def __init__(
        self, fitted: Fitted, pool: ReplicaPool, log: SweepLog, checkpoints: Checkpoints, display: Display
    ) -> None:
        self.fitted, self.trial = fitted, fitted.trial
        self._pool, self._log, self._checkpoints, self._display = pool, log, checkpoints, display
        self._place = f"{log.sweep_id}/{self.trial.key}"
        self._history = History()
        self._started: TrialStarted | None = None
        self._finished: TrialFinished | None = None
        self._versions: dict[str, str] = {}
        self._began = self._paused_at = time.monotonic()
        self._restarts = 0
        self._saved: tuple[History, bytes] | None = None
        self.outcome: TrialRecord | None = None

    @property
    def weights(self) -> bytes:
        return self._finished.weights if self._finished else b""

    def run(self) -> TrialRecord:
        settings = self.trial.settings
        if checkpoint := self._checkpoints.latest(self._place):
            self._resume(checkpoint)
        for attempt in range(settings.max_restarts + 1):
            try:
                self._attempt()
            except (DevicesUnavailable, InputError) as error:
                return self.record("failed", str(error))
            except GroupError as error:
                if error.cause != "lost":
                    return self.record("failed", f"{error}{self._advice(error)}")
                if attempt == settings.max_restarts:
                    return self.record("failed", f"{error}\nIt was restarted {attempt} times, which is max_restarts.")
                self._restarts += 1
                self._display.tell(
                    f"{self.trial.name}: {error}\nRestarting ({attempt + 1} of {settings.max_restarts})."
                )
            else:
                break
        assert self._finished
        if self._finished.diverged:
            return self.record("diverged", f"the loss blew up by step {self._finished.step}")
        if self._finished.pruned:
            return self.record("pruned", f"it was far behind the search's best by step {self._finished.step}")
        return self.record("finished")

    def _resume(self, checkpoint: Checkpoint) -> None:
        history = _histories().validate_python(json.loads(checkpoint.notes))
        self._saved = history, checkpoint.state
        self._began -= history.wall_seconds
        self._restarts = history.restarts + 1
        self._display.tell(f"{self.trial.name}: going on from step {checkpoint.step}.")
        evaluations = (Evaluated(each.step, each.metrics) for each in history.evaluations)
        self._log.trial_progressed(self.trial, *history.progress, *evaluations)

    def _attempt(self) -> None:
        assignment = self.fitted.assignment
        self._history, state = self._saved or (History(), None)
        if state:
            self._note(first_attempt_steps=self._history.first_attempt_steps or self._history.steps)
        with self._pool.team(self.fitted.need, assignment.settings.timeout_seconds) as team:
            self._seat(team)
            team.load(assignment)
            for event in team.together(assignment.settings.collective, "train", assignment, state):
                self._take(event, team)

    def _seat(self, team: ReplicaGroup) -> None:
        def conditions(seats: tuple[RankInfo, ...]) -> object:
            return [(seat.device, seat.threads) for seat in seats], len({seat.node_id for seat in seats})

        if conditions(self._history.seats) != conditions(team.seats):  # those timings are of other hardware
            self._note(stretches=(), first_attempt_steps=None, simulated=False, contended=False)
        self._note(seats=team.seats, simulated=self._history.simulated or team.simulated)
        self._versions = team.members[0].versions

    def _take(self, event: Event, team: ReplicaGroup) -> None:
        history = self._history
        match event:
            case TrialStarted():
                self._started = event
                self._display.trial_started(self.trial, event, history.steps)
            case Progress():
                if event.losses:
                    self._note(steps=event.first_step + len(event.losses), progress=(*history.progress, event))
                self._log.trial_progressed(self.trial, event)
                self._display.trial_progressed(self.trial, event)
            case StepTimings():
                self._paused_at = time.monotonic()
                contended = history.contended or team.contended or self._pool.shares_nodes_with_others(team)
                self._note(stretches=(*history.stretches, event), contended=contended)
            case Evaluated():
                evaluation = Evaluation(event.step, event.metrics, time.monotonic() - self._paused_at)
                self._note(evaluations=(*history.evaluations, evaluation))
                self._log.trial_progressed(self.trial, event)
            case Checkpointed():
                self._note(wall_seconds=time.monotonic() - self._began, restarts=self._restarts)
                self._saved = self._history, event.state
                notes = json.dumps(_histories().dump_python(self._history)).encode()
                self._checkpoints.save(self._place, Checkpoint(event.step, notes, event.state))
            case TrialFinished():
                self._finished = event

    def _note(self, **changes: object) -> None:
        self._history = dataclasses.replace(self._history, **changes)  # type: ignore[arg-type]

    def _advice(self, error: GroupError) -> str:
        settings = self.trial.settings
        piece = settings.micro_batch or -(-settings.global_batch // settings.devices)
        if error.cause != "memory" or piece == 1:
            return ""
        return f"\nOut of memory at {piece} samples a pass. Set micro_batch: {piece // 2} to keep the batch in less."

    def record(self, status: Status, reason: str | None = None) -> TrialRecord:
        history, started, finished = self._history, self._started, self._finished
        # Infinities and denormals compute at another speed.
        speed = None
        if started and status != "diverged":
            speed = measure_speed(
                history.stretches, started, history.first_attempt_steps, finished.buckets if finished else ()
            )
        caveats: dict[Caveat, bool] = {
            "extrapolated": speed is not None and not speed.epoch_seconds,
            "simulated": history.simulated,
            "contended": history.contended,
            "uneven": started is not None and started.uneven,
            "restarted": self._restarts > 0,
        }
        return TrialRecord(
            self.trial,
            status,
            reason and without_passwords(reason),
            started=started,
            seats=history.seats,
            steps=history.steps,
            evaluations=history.evaluations,
            speed=speed,
            wall_seconds=time.monotonic() - self._began,
            peak_memory_bytes=finished.peak_memory_bytes if finished else None,
            compilations=finished.compilations if finished else None,
            restarts=self._restarts,
            caveats=tuple(caveat for caveat, applies in caveats.items() if applies),
            versions=self._versions,
        )
