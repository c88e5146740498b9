"""A search's axes in Optuna's terms, and Optuna's parameters in the job's."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from raydp.core.secrets import redacted
from raydp.job.job import JobSpec

Params = dict[str, Any]  # as Optuna and MLflow store them: plain, short, and free of secrets


class Space:
    def __init__(self, job: JobSpec) -> None:
        self._ends = {axis: job.axes[axis] for axis in job.ranges}
        self._choices = {axis: _labelled(axis, values) for axis, values in job.axes.items() if axis not in job.ranges}
        self.distributions: dict[str, BaseDistribution] = {}
        for axis in job.axes:
            if axis in job.ranges:
                low, high = self._ends[axis]
                kind = IntDistribution if type(low) is type(high) is int else FloatDistribution
                self.distributions[axis] = kind(low, high, log=job.ranges[axis])
            else:
                self.distributions[axis] = CategoricalDistribution(list(self._choices[axis]))

    def rounded(self, params: Params) -> Params:
        """To the few digits that a person would type, which still leave hundreds of values in a range."""
        result = dict(params)
        for axis, (low, high) in self._ends.items():
            if isinstance(params[axis], float):
                digits = 3 + max(0, round(math.log10(max(abs(low), abs(high)) / (high - low))))
                result[axis] = float(min(max(float(f"{params[axis]:.{digits}g}"), low), high))
        return result

    def point(self, params: Mapping[str, Any]) -> dict[str, Any] | None:
        """None if `params` lie outside, as they may after the job has been edited."""
        if params.keys() != self.distributions.keys():
            return None
        for axis, (low, high) in self._ends.items():
            kinds = int if isinstance(self.distributions[axis], IntDistribution) else (int, float)
            if not (isinstance(params[axis], kinds) and low <= params[axis] <= high):
                return None
        if any(params[axis] not in choices for axis, choices in self._choices.items()):
            return None
        return {**params, **{axis: choices[params[axis]] for axis, choices in self._choices.items()}}


def _labelled(axis: str, values: list[Any]) -> dict[Any, Any]:
    shown = [redacted(value, axis) for value in values]
    labels = [json.dumps(each) if isinstance(each, dict | list) else each for each in shown]
    labels = [label[:100] if isinstance(label, str) else label for label in labels]
    times = Counter(labels)
    return {
        label if times[label] == 1 else f"{label} #{index + 1}": value
        for index, (label, value) in enumerate(zip(labels, values, strict=True))
    }
