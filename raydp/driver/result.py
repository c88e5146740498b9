"""What `raydp.sweep` returns and `--json` prints. Users' programs rely on these fields, so none is ever renamed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raydp.analysis.findings import Findings
from raydp.core.records import Caveat, Status, TrialRecord
from raydp.report.answer import answer, command
from raydp.report.summary import summary
from raydp.tracking.links import where_to_look
from raydp.tracking.store import Run

RunIds = Callable[[str], str | None]  # returns the id of the MLflow run that has a trial's key


@dataclass(frozen=True)
class TrialResult:
    """One trial or timing run of a sweep."""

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
    """The trial to take, the command that runs it again, and its closest rivals."""

    run_id: str | None
    command: str | None
    tied_run_ids: list[str]
    fastest_run_id: str | None
    cheapest_run_id: str | None


@dataclass(frozen=True)
class SweepResult:
    """The answer of a sweep, and its trials. The fields are the keys of `raydp sweep --json`."""

    sweep_id: str
    tracking_uri: str
    report: str | None
    answer: list[str]
    recommendation: Recommendation | None
    device_seconds: float
    cost: float | None
    trials: list[TrialResult]
    timings: list[TrialResult]


Outcome = tuple[SweepResult, list[str]]  # the result, and the lines that sum it up for people


def sweep_outcome(findings: Findings, sweep: Run, uri: str, page: Path | None, run_id: RunIds) -> Outcome:
    """Returns the outcome of a sweep that is stored at `uri`, with its report at `page`."""
    result = SweepResult(
        sweep_id=sweep.info.run_id,
        tracking_uri=uri,
        report=str(page) if page else None,
        answer=answer(findings),
        recommendation=_recommendation(findings, run_id),
        device_seconds=findings.device_seconds,
        cost=findings.cost,
        trials=[_trial(record, findings, run_id) for record in findings.trials],
        timings=[_trial(record, findings, run_id) for record in findings.timings],
    )
    return result, [*summary(findings), "", *where_to_look(uri, sweep.info.experiment_id, result.sweep_id, page)]


def _trial(record: TrialRecord, findings: Findings, run_id: RunIds) -> TrialResult:
    scaling = findings.scaling(record)
    return TrialResult(
        run_id=run_id(record.trial.key),
        status=record.status,
        reason=record.reason,
        params=record.params(),
        metrics={name: each if math.isfinite(each) else None for name, each in findings.metrics(record).items()},
        intervals={"scaling_efficiency": scaling.interval} if scaling and scaling.interval else {},
        baseline_run_ids=list(filter(None, map(run_id, scaling.baseline_keys))) if scaling else [],
        caveats=list(record.caveats),
    )


def _recommendation(findings: Findings, run_id: RunIds) -> Recommendation | None:
    if not ((choice := findings.choice) and findings.info.ended):  # the trials that are missing may be the best
        return None
    return Recommendation(
        run_id=run_id(choice.recommended.record.trial.key),
        command=command(findings),
        tied_run_ids=list(filter(None, (run_id(group.typical.trial.key) for group in choice.recommended.ties))),
        fastest_run_id=run_id(choice.fastest.record.trial.key) if choice.fastest else None,
        cheapest_run_id=run_id(choice.cheapest.record.trial.key) if choice.cheapest else None,
    )
