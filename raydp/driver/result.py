"""What `raydp.sweep` returns and `--json` prints. These names are a promise to users' scripts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raydp.analysis.findings import Findings
from raydp.core.records import Caveat, Status, TrialRecord
from raydp.report.answer import answer, command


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
    command: str | None
    tied_run_ids: list[str]
    fastest_run_id: str | None
    cheapest_run_id: str | None


@dataclass(frozen=True)
class SweepResult:
    sweep_id: str
    tracking_uri: str
    report: str | None
    answer: list[str]
    recommendation: Recommendation | None
    device_seconds: float
    cost: float | None
    trials: list[TrialResult]
    timings: list[TrialResult]


def sweep_result(
    findings: Findings, sweep_id: str, uri: str, page: str | None, run_id: Callable[[str], str | None]
) -> SweepResult:
    def trial(record: TrialRecord) -> TrialResult:
        scaling = findings.scaling(record)
        return TrialResult(
            run_id=run_id(record.trial.key),
            status=record.status,
            reason=record.reason,
            params=record.trial.settings.params(),
            metrics={name: each if math.isfinite(each) else None for name, each in findings.metrics(record).items()},
            intervals={"scaling_efficiency": scaling.interval} if scaling and scaling.interval else {},
            baseline_run_ids=list(filter(None, map(run_id, scaling.baseline_keys))) if scaling else [],
            caveats=list(record.caveats),
        )

    recommendation = None
    if (choice := findings.choice) and findings.info.ended:  # the trials that are missing may be the best
        chosen, fastest, cheapest = (
            run_id(winner.record.trial.key) if winner else None
            for winner in (choice.recommended, choice.fastest, choice.cheapest)
        )
        ties = (run_id(group.typical.trial.key) for group in choice.recommended.ties)
        recommendation = Recommendation(chosen, command(findings), list(filter(None, ties)), fastest, cheapest)
    return SweepResult(
        sweep_id,
        uri,
        page,
        answer(findings),
        recommendation,
        findings.device_seconds,
        findings.cost,
        list(map(trial, findings.trials)),
        list(map(trial, findings.timings)),
    )
