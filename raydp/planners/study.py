"""Optuna: the sampler that proposes points, and the study on disk that people open.

The trials' records are the source of both. So a resumed search has all that MLflow has, also on a new head node.
"""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from raydp.analysis.target import target_metrics
from raydp.core.errors import StorageError
from raydp.core.records import SweepInfo, TrialRecord
from raydp.job.search import Search
from raydp.planners.search_space import Params, Space

GUIDED_DRAWS = 10  # that are all spent points, before a small space is searched blindly for a new one
BLIND_DRAWS = 3000
_MISSED = 1e9  # above any logarithm of a time

optuna.logging.set_verbosity(max(optuna.logging.get_verbosity(), optuna.logging.WARNING))


def _value(record: TrialRecord, info: SweepInfo) -> float | None:
    if info.objective == "accuracy":
        return None if record.quality is None else record.scores[str(record.deciding_metric)]
    metrics = target_metrics(record, info.target, info.price)
    if info.objective == "cost_to_target":
        return metrics.get("cost_to_target", metrics.get("device_seconds_to_target"))
    return metrics.get("time_to_target")


class Sampler:
    def __init__(self, space: Space, search: Search, info: SweepInfo, seed: int) -> None:
        self._space, self._search, self._summary, self._seed = space, search, info, seed
        self._study = optuna.create_study()

    def tell(self, params: Params, record: TrialRecord) -> None:
        """TPE goes by rank alone: a trial that misses the target ranks by its quality, and a broken one comes last."""
        loss = math.inf if record.quality is None else -record.quality
        if self._summary.objective != "accuracy":
            value = _value(record, self._summary)
            loss = _MISSED + math.asinh(loss) if value is None else math.log(value)
        self._study.add_trial(create_trial(params=params, distributions=self._space.distributions, value=loss))

    def proposals(self, number: int) -> Iterator[Params]:
        """For the trial of that number, until one is taken. With one seed for all, a resumed search would repeat."""
        seed = (self._seed * 10_007 + number) % 2**32
        if self._search.sampler == "tpe":
            blind = min(10, max(4, (self._search.trials or 15) // 3))
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=blind, seed=seed)
            yield from self._draws(self._study, GUIDED_DRAWS)
        yield from self._draws(optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)), BLIND_DRAWS)

    def _draws(self, study: optuna.Study, count: int) -> Iterator[Params]:
        for _ in range(count):
            draft = study.ask(self._space.distributions)
            study.tell(draft, state=TrialState.FAIL)  # which samplers pass over
            yield self._space.rounded(draft.params)


class StudyFile:
    """An Optuna journal. It is written anew when a sweep resumes, so no trial in it is left RUNNING."""

    def __init__(self, path: Path, space: Space, info: SweepInfo) -> None:
        self.path, self._space, self._summary = path, space, info
        self._trials: list[FrozenTrial] = []
        self._maximize = info.objective == "accuracy"
        self._study: optuna.Study | None = None

    def add(self, params: Params, record: TrialRecord) -> None:
        self._trials.append(self._frozen(params, record))
        if self._maximize and record.quality and record.quality != _value(record, self._summary):
            self._maximize, self._study = False, None  # only a trial can show that a lower score is better
        try:
            if self._study:
                self._study.add_trial(self._trials[-1])
            else:
                self._study = self._begin()
                self._study.add_trials(self._trials)
        except OSError as error:
            raise StorageError(f"Cannot write the study to {self.path}: {error.strerror}.") from None

    def _begin(self) -> optuna.Study:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for stale in (self.path, Path(f"{self.path}.lock")):
            stale.unlink(missing_ok=True)
        storage = JournalStorage(JournalFileBackend(str(self.path)))
        direction = StudyDirection.MAXIMIZE if self._maximize else StudyDirection.MINIMIZE
        return optuna.create_study(storage=storage, study_name=self._summary.name, direction=direction)

    def _frozen(self, params: Params, record: TrialRecord) -> FrozenTrial:
        value = _value(record, self._summary)
        if record.status == "finished" and value is None and self._summary.objective != "accuracy":
            value = math.inf
        state = {"finished": TrialState.COMPLETE, "pruned": TrialState.PRUNED}.get(record.status, TrialState.FAIL)
        state = TrialState.FAIL if state == TrialState.COMPLETE and value is None else state
        metric = record.deciding_metric or ""
        return create_trial(
            state=state,
            value=None if state == TrialState.FAIL else value,
            params=params,
            distributions=self._space.distributions,
            intermediate_values={
                each.step: each.metrics[metric] for each in record.evaluations if metric in each.metrics
            },
            user_attrs={"name": record.trial.name, "status": record.status},
        )
