"""What `raydp.sweep` returns and `--json` prints. Users' programs rely on these fields, so none is ever renamed."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raydp.analysis.findings import Findings
from raydp.analysis.frontier import Option
from raydp.analysis.rows import Row
from raydp.analysis.target import dollars
from raydp.core.records import Caveat, Status, SweepInfo, TrialRecord
from raydp.report.answer import answer, command
from raydp.report.files import Origin, report_files
from raydp.report.notebook import notebook_html
from raydp.report.spreadsheets import RunIds
from raydp.report.summary import summary
from raydp.report.sweep_tables import row_notes
from raydp.tracking.links import link, run_page, where_to_look
from raydp.tracking.location import is_local
from raydp.tracking.store import Run

if TYPE_CHECKING:
    import pandas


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
class ConfigurationResult:
    """One row of the table of configurations. The answer takes its figures from these."""

    name: str
    params: dict[str, Any]
    recommended: bool
    metrics: dict[str, float]
    main_limit: str | None
    notes: list[str]
    run_ids: list[str]
    timing_run_ids: list[str]  # of the runs that its timing is pooled over


@dataclass(frozen=True)
class FrontierPoint:
    """A configuration that no other beats in both time and cost."""

    params: dict[str, Any]
    seconds: float  # of training, up to the target or else for the job's length
    device_seconds: float
    cost: float | None  # in dollars, if there is a price
    interval: tuple[float, float]  # of `seconds`
    measured: bool  # False for a prediction


@dataclass(frozen=True)
class Spent:
    """What counts against the budget of `plan: auto`."""

    seconds: float
    device_seconds: float
    cost: float | None
    ran_out: bool  # the planner would have gone on with a larger budget


@dataclass(frozen=True)
class Recommendation:
    """The trial to take, the command that runs it again, and its closest rivals."""

    run_id: str | None
    command: str | None
    tied_run_ids: list[str]
    fastest_run_id: str | None
    cheapest_run_id: str | None
    weights: str | None = None  # the URI of the stored weights that deliver the result
    fits: bool | None = None  # whether it keeps to the job's `within`, if there is one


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
    configurations: list[ConfigurationResult] = field(default_factory=list)
    energy_wh: float | None = None
    frontier: list[FrontierPoint] = field(default_factory=list)
    spent: Spent | None = None

    def to_pandas(self) -> "pandas.DataFrame":
        """Returns a table with a row for each trial, and a column for each setting and each metric."""
        import pandas

        rows = (
            {"run_id": each.run_id, "status": each.status, "caveats": " ".join(each.caveats)}
            | each.params
            | each.metrics
            for each in self.trials
        )
        return pandas.DataFrame(rows)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Returns what a notebook shows. The findings are no field, as those are the JSON's keys."""
        if not (findings := vars(self).get("_findings")):
            return {}
        return {"text/html": notebook_html(findings), "text/plain": "\n".join(summary(findings))}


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
        energy_wh=findings.energy_wh,
        trials=[_trial(record, findings, run_id) for record in findings.trials],
        timings=[_trial(record, findings, run_id) for record in findings.timings],
        configurations=[_configuration(row, findings, run_id) for row in findings.rows],
        frontier=[_frontier_point(option, findings.info.price) for option in findings.frontier.points()],
        spent=_spent(findings.info),
    )
    vars(result)["_findings"] = findings
    return result, [*summary(findings), "", *where_to_look(uri, sweep.info.experiment_id, result.sweep_id, page)]


def sweep_report(
    findings: Findings, sweep: Run, uri: str, run_id: RunIds, just_ended: bool = False
) -> dict[str, bytes]:
    """Returns the files of the report on a sweep that is stored at `uri`, by their names."""
    info = sweep.info
    stored_end = info.end_time / 1000 if info.end_time and findings.info.ended else None
    origin = Origin(
        sweep_id=info.run_id,
        started=info.start_time / 1000,
        ended=time.time() if just_ended else stored_end,
        link=link(uri, run_page(info.experiment_id, info.run_id)),
        needs_ui=is_local(uri),
    )
    return report_files(findings, origin, run_id)


def _run_ids(records: Iterable[TrialRecord], run_id: RunIds) -> list[str]:
    return list(filter(None, (run_id(record.trial.key) for record in records)))


def _configuration(row: Row, findings: Findings, run_id: RunIds) -> ConfigurationResult:
    return ConfigurationResult(
        name=row.name,
        params=row.params(),
        recommended=bool(findings.recommended and row is findings.row_of(findings.recommended)),
        metrics=row.figures,
        main_limit=row.limit,
        notes=row_notes(findings, row),
        run_ids=_run_ids(row.records, run_id),
        timing_run_ids=_run_ids(findings.in_reading_order(row.point.pooled), run_id) if row.point else [],
    )


def _spent(info: SweepInfo) -> Spent | None:
    if not (info.auto and (spent := info.auto.spent)):
        return None
    cost = dollars(spent.device_seconds, info.price) if info.price else None
    return Spent(
        seconds=spent.seconds, device_seconds=spent.device_seconds, cost=cost, ran_out=bool(info.auto.shortfall)
    )


def _frontier_point(option: Option, price: float | None) -> FrontierPoint:
    return FrontierPoint(
        params=option.params(),
        seconds=option.seconds,
        device_seconds=option.amount.device_seconds,
        cost=dollars(option.amount.device_seconds, price) if price else None,
        interval=option.interval,
        measured=option.measured,
    )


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
    if not ((record := findings.to_take) and findings.info.ended):  # the trials that are missing may be the best
        return None
    choice = findings.choice
    weights = findings.recommended_weights()
    holder = weights and run_id(weights[0].trial.key)
    option = findings.recommended_option if findings.info.auto and findings.info.auto.within else None
    return Recommendation(
        run_id=run_id(record.trial.key),
        command=command(findings),
        tied_run_ids=_run_ids((each.typical for each in choice.recommended.ties), run_id) if choice else [],
        fastest_run_id=run_id(choice.fastest.record.trial.key) if choice and choice.fastest else None,
        cheapest_run_id=run_id(choice.cheapest.record.trial.key) if choice and choice.cheapest else None,
        weights=f"runs:/{holder}/{weights[1]}" if weights and holder else None,
        fits=findings.frontier.fits(option) if option else None,
    )
