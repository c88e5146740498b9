"""Writes a search as an Optuna study on disk, for people to open. The search itself never reads it."""

import json
import math
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from raydp.core.errors import StorageError
from raydp.core.home import home
from raydp.core.plan import POINT_TAG, Listener, Plan, SweepState
from raydp.core.records import TrialRecord
from raydp.job.job import JobSpec
from raydp.planners.search import Params
from raydp.planners.search_space import SearchSpace


class StudyWriter(Listener):
    """Adds each searched trial to an Optuna journal. A resumed sweep writes the journal anew, from its records."""

    def __init__(self, job: JobSpec, sweep_id: str) -> None:
        self._space, self._path = SearchSpace(job), home() / "studies" / f"{sweep_id}.log"
        self._trials: dict[str, FrozenTrial] = {}
        self._maximize = self._space.search.objective == "accuracy"
        self._study: optuna.Study | None = None

    def on_plan(self, plan: Plan, state: SweepState) -> None:
        """Adds the trials that have ended since the last call."""
        for record in plan.records(state):
            point = state.tags.get(record.trial.key, {}).get(POINT_TAG)
            if point and record.trial.key not in self._trials:
                try:
                    self._add(json.loads(point)["params"], record)
                except OSError as error:
                    raise StorageError(f"Cannot write the study to {self._path}: {error.strerror}.") from None

    def files(self) -> dict[str, bytes]:
        """Returns the journal, under its name in the sweep's run."""
        return {"study.log": self._path.read_bytes()} if self._path.exists() else {}

    def _add(self, params: Params, record: TrialRecord) -> None:
        trial = self._trials[record.trial.key] = self._frozen(params, record)
        if self._maximize and record.quality and record.quality != self._space.objective(record):
            self._maximize, self._study = False, None  # only a trial can show that a lower score is better
        if self._study:
            self._study.add_trial(trial)
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        for stale in (self._path, Path(f"{self._path}.lock")):
            stale.unlink(missing_ok=True)
        storage = JournalStorage(JournalFileBackend(str(self._path)))
        direction = StudyDirection.MAXIMIZE if self._maximize else StudyDirection.MINIMIZE
        self._study = optuna.create_study(storage=storage, study_name=self._space.job.name, direction=direction)
        self._study.add_trials(self._trials.values())

    def _frozen(self, params: Params, record: TrialRecord) -> FrozenTrial:
        value, metric = self._space.objective(record), record.deciding_metric or ""
        if record.status == "finished" and value is None and self._space.search.objective != "accuracy":
            value = math.inf
        state = {"finished": TrialState.COMPLETE, "pruned": TrialState.PRUNED}.get(record.status, TrialState.FAIL)
        state = TrialState.FAIL if state == TrialState.COMPLETE and value is None else state
        scores = {each.step: each.metrics[metric] for each in record.evaluations if metric in each.metrics}
        return create_trial(
            state=state,
            value=None if state == TrialState.FAIL else value,
            params=self._space.with_current_labels(params),
            distributions=self._space.distributions,
            intermediate_values=scores,
            user_attrs={"name": record.trial.name, "status": record.status},
        )
