"""A search's axes as Optuna's distributions, and the points that Optuna's samplers propose in them."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from raydp.analysis.target import target_metrics
from raydp.core.records import TrialRecord
from raydp.core.secrets import redacted, redacted_by_first_rule
from raydp.job.job import JobSpec
from raydp.planners.search import Params

GUIDED_DRAWS = 10  # if TPE proposes so many tried points in a row, random draws look for a new one
RANDOM_DRAWS = 3000
_MISSED_TARGET = 1e9  # above the logarithm of any time

optuna.logging.set_verbosity(max(optuna.logging.get_verbosity(), optuna.logging.WARNING))


class SearchSpace:
    """The space that a job's search explores, and the objective that it judges trials by."""

    def __init__(self, job: JobSpec) -> None:
        assert job.search
        self.job, self.search = job, job.search
        self._ends = {axis: job.axes[axis] for axis in job.ranges}
        self._choices = {axis: _labelled(axis, values) for axis, values in job.axes.items() if axis not in job.ranges}
        self._renamed = {
            axis: dict(zip(_labelled(axis, job.axes[axis], redacted_by_first_rule), choices, strict=True))
            for axis, choices in self._choices.items()
        }
        self.distributions: dict[str, BaseDistribution] = {}
        for axis in job.axes:
            if axis in job.ranges:
                low, high = self._ends[axis]
                kind = IntDistribution if type(low) is type(high) is int else FloatDistribution
                self.distributions[axis] = kind(low, high, log=job.ranges[axis])
            else:
                self.distributions[axis] = CategoricalDistribution(list(self._choices[axis]))

    def with_current_labels(self, params: Params) -> Params:
        """Returns a stored point under today's labels. The first releases hid more values, and numbered them."""
        return {axis: self._renamed.get(axis, {}).get(label, label) for axis, label in params.items()}

    def axis_values(self, params: Params) -> dict[str, Any] | None:
        """Returns the value of each axis at a point, or None if an edit of the job has left the point outside."""
        params = self.with_current_labels(params)
        if params.keys() != self.distributions.keys():
            return None
        for axis, (low, high) in self._ends.items():
            kinds = int if isinstance(self.distributions[axis], IntDistribution) else (int, float)
            if not (isinstance(params[axis], kinds) and low <= params[axis] <= high):
                return None
        if any(params[axis] not in choices for axis, choices in self._choices.items()):
            return None
        return {**params, **{axis: choices[params[axis]] for axis, choices in self._choices.items()}}

    def objective(self, record: TrialRecord) -> float | None:
        """Returns the trial's score, or its time or cost to the target, or None if it has none."""
        if self.search.objective == "accuracy":
            return None if record.quality is None else record.scores[str(record.deciding_metric)]
        metrics = target_metrics(record, self.job.target, self.job.price)
        if self.search.objective == "cost_to_target":
            return metrics.get("cost_to_target", metrics.get("device_seconds_to_target"))
        return metrics.get("time_to_target")

    def proposals(self, number: int, results: Iterable[tuple[Params, TrialRecord]]) -> Iterator[Params]:
        """Yields candidates for the trial of that number. Each number has its own seed, so a resume repeats nothing."""
        seed = (self.job.grid[0].seed * 10_007 + number) % 2**32
        if self.search.sampler == "tpe":
            startup = min(10, max(4, (self.search.trials or 15) // 3))
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=startup, seed=seed))
            for params, record in results:
                point = self.with_current_labels(params)
                study.add_trial(create_trial(params=point, distributions=self.distributions, value=self._loss(record)))
            yield from self._draws(study, GUIDED_DRAWS)
        yield from self._draws(optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)), RANDOM_DRAWS)

    def _loss(self, record: TrialRecord) -> float:
        """Ranks a trial for TPE. One that misses the target ranks by its quality, and one with no score comes last."""
        loss = math.inf if record.quality is None else -record.quality
        if self.search.objective == "accuracy":
            return loss
        value = self.objective(record)
        return _MISSED_TARGET + math.asinh(loss) if value is None else math.log(value)

    def _draws(self, study: optuna.Study, count: int) -> Iterator[Params]:
        """Yields points rounded to the few digits that a person would type, which leave hundreds in a range."""
        for _ in range(count):
            draft = study.ask(self.distributions)
            study.tell(draft, state=TrialState.FAIL)  # samplers pass over failed trials
            params = dict(draft.params)
            for axis, (low, high) in self._ends.items():
                if isinstance(params[axis], float):
                    digits = 3 + max(0, round(math.log10(max(abs(low), abs(high)) / (high - low))))
                    params[axis] = float(min(max(float(f"{params[axis]:.{digits}g}"), low), high))
            yield params


def _labelled(axis: str, values: list[Any], hide: Callable[[Any, str], Any] = redacted) -> dict[Any, Any]:
    """Returns an axis's values by labels that Optuna can store: short, distinct and free of secrets."""
    shown = [hide(value, axis) for value in values]
    labels = [json.dumps(each) if isinstance(each, dict | list) else each for each in shown]
    labels = [label[:100] if isinstance(label, str) else label for label in labels]
    times = Counter(labels)
    return {
        label if times[label] == 1 else f"{label} #{index + 1}": value
        for index, (label, value) in enumerate(zip(labels, values, strict=True))
    }
