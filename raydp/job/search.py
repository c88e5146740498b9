"""The options under a job's `search:`, and the axes that a search may give as ranges."""

from dataclasses import dataclass
from typing import Any, Literal

from raydp.core.records import Objective

DEFAULT_TRIALS = 20


@dataclass(frozen=True, kw_only=True)
class Search:
    """How Optuna chooses the trials, and when it stops. `docs/job-file.md` describes each option."""

    sampler: Literal["tpe", "random"] = "tpe"
    trials: int | None = None
    minutes: float | None = None
    objective: Objective = "accuracy"
    prune: bool = False


def is_range(value: Any) -> bool:
    """Returns whether an axis is written as `{low: ..., high: ...}`, and not as a list."""
    return isinstance(value, dict) and bool(value.keys() & {"low", "high"})
