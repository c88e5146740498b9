"""What `raydp.sweep` returns and `--json` prints. These names are a promise to users' scripts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raydp.analysis.scaling import Scaling
from raydp.records import Caveat, Status, TrialRecord


@dataclass(frozen=True)
class TrialResult:
    run_id: str | None  # None while the trial's records wait for MLflow
    status: Status
    reason: str | None
    params: dict[str, Any]
    metrics: dict[str, float | None]
    intervals: dict[str, tuple[float, float]]
    baseline_run_ids: list[str]
    caveats: list[Caveat]


@dataclass(frozen=True)
class Recommendation:
    run_id: str | None


@dataclass(frozen=True)
class SweepResult:
    sweep_id: str
    tracking_uri: str
    recommendation: Recommendation | None
    trials: list[TrialResult]
    report: str | None = None  # the path of an HTML report; no sweep writes one yet


def trial_results(
    records: Sequence[TrialRecord], scalings: Mapping[str, Scaling], run_id: Callable[[str], str | None]
) -> list[TrialResult]:
    results = []
    for record in records:
        scaling = scalings.get(record.trial.key)
        metrics = record.metrics() | (scaling.metrics() if scaling else {})
        results.append(
            TrialResult(
                run_id=run_id(record.trial.key),
                status=record.status,
                reason=record.reason,
                params=record.trial.settings.params(),
                metrics={name: value if math.isfinite(value) else None for name, value in metrics.items()},
                intervals={"scaling_efficiency": scaling.interval} if scaling and scaling.interval else {},
                baseline_run_ids=list(filter(None, map(run_id, scaling.baseline_keys))) if scaling else [],
                caveats=list(record.caveats),
            )
        )
    return results
