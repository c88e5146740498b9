"""Makes the last updates of a sweep's runs: the metrics that compare trials, and the parent run's answer."""

import hashlib
from collections.abc import Iterator

from raydp.analysis.best import best_trial
from raydp.analysis.findings import POOLED_METRICS, Findings
from raydp.analysis.scaling import Curve, ScalingPoint
from raydp.core.run_update import SWEEP, MetricPoint, Update
from raydp.report.files import PAGE, answer_in_markdown
from raydp.report.on_devices import curve_name
from raydp.report.spreadsheets import RunIds
from raydp.tracking.links import RECOMMENDED_TAG, run_page, runs_page
from raydp.tracking.names import MAX_TEXT, safe_name
from raydp.tracking.store import Run

CURVES_TAG = "raydp.curves"
RECOMMENDED_KEY_TAG = "raydp.recommended"  # so that the trial can be unmarked even if a resumed sweep leaves it out
NOTE_TAG = "mlflow.note.content"  # a run's description
MAX_CURVES = 12
_CURVE_METRICS = ("speedup", "scaling_efficiency", "samples_per_sec")
_FIGURES_PREFIX = "recommended/"
_TO_TARGET = tuple(f"{name}_to_target" for name in ("steps", "time", "device_seconds", "cost", "energy_wh"))
_MAY_CEASE = (*_TO_TARGET, *POOLED_METRICS)


def conclusions(findings: Findings, sweep: Run, run_id: RunIds) -> Iterator[Update]:
    """Yields an update for each trial, and then one for `sweep`, the parent run as this driver found it.

    If the sweep has been concluded before, the marks and the metrics that no longer apply are withdrawn.
    """
    if marked := sweep.data.tags.get(RECOMMENDED_KEY_TAG):
        yield Update(run=marked, tags=dict.fromkeys((RECOMMENDED_TAG, NOTE_TAG), ""))
    for record in findings.records:
        scaling, metrics = findings.scaling(record), findings.joint_metrics(record)
        tags = {"scaling_efficiency_interval": ",".join(f"{end:.4f}" for end in (scaling and scaling.interval) or ())}
        if record is findings.recommended:
            page = run_page(sweep.info.experiment_id, sweep.info.run_id)
            tags |= {RECOMMENDED_TAG: "true", NOTE_TAG: f"**Recommended.** [The sweep's answer]({page}) says why."}
        links = {"baseline_run_ids": list(scaling.baseline_keys if scaling else ()), "derived_from": [*record.sources]}
        withdrawn = [name for name in _MAY_CEASE if name not in metrics and CURVES_TAG in sweep.data.tags]
        yield Update(run=record.trial.key, tags=tags, metrics=metrics, links=links, withdrawn=withdrawn)
    yield _sweep_update(findings, sweep, run_id)


def _sweep_update(findings: Findings, sweep: Run, run_id: RunIds) -> Update:
    named = {"best": best_trial(findings.trials), "recommended": findings.recommended}
    links = {f"{role}_run_id": [record.trial.key] if record else [] for role, record in named.items()}
    tags = {f"{role}_trial": record.trial.name if record else "" for role, record in named.items()}
    tags[RECOMMENDED_KEY_TAG] = findings.recommended.trial.key if findings.recommended else ""
    recommended_id = run_id(findings.recommended.trial.key) if findings.recommended else None
    tags[NOTE_TAG] = _description(findings, sweep, recommended_id)

    headline = _headline_curve(findings)
    points, tags[CURVES_TAG] = _with_revision(_curves(findings, headline), sweep.data.tags.get(CURVES_TAG))
    metrics = {"device_seconds": findings.device_seconds} | ({"cost": findings.cost} if findings.cost else {})
    metrics |= {"energy_wh": findings.energy_wh} if findings.energy_wh else {}
    metrics |= _point_metrics(headline[-1]) if headline else {}  # after a revision, these are not yet the last values
    if findings.recommended and (row := findings.row_of(findings.recommended)):
        figures = row.figures | {"devices": findings.recommended.trial.settings.devices}
        metrics |= {_FIGURES_PREFIX + safe_name(name): value for name, value in figures.items()}
    earlier = (name for name in sweep.data.metrics if name in _CURVE_METRICS or name.startswith(_FIGURES_PREFIX))
    withdrawn = [name for name in earlier if name not in metrics]
    return Update(run=SWEEP, tags=tags, points=points, metrics=metrics, links=links, withdrawn=withdrawn)


def _description(findings: Findings, sweep: Run, recommended_id: str | None) -> str:
    """Returns the parent run's description in Markdown: links to the trials and the report, and then the answer.

    The links come first, as MLflow's UI folds away all but the first lines. A long answer is cut between paragraphs,
    so that no escape or code fence is split.
    """
    experiment_id, sweep_id = sweep.info.experiment_id, sweep.info.run_id
    pages = {"The recommended trial": run_page(experiment_id, recommended_id)} if recommended_id else {}
    pages["The report"] = run_page(experiment_id, sweep_id, f"/artifacts/{PAGE}")
    pages["The trials side by side"] = runs_page(experiment_id, sweep_id)
    links = " · ".join(f"[{text}]({page})" for text, page in pages.items())
    answer, room = answer_in_markdown(findings), MAX_TEXT - len(links) - 2
    if len(answer) > room:
        answer = answer[:room].rpartition("\n\n")[0]
    return f"{links}\n\n{answer}"


def _headline_curve(findings: Findings) -> Curve:
    """Returns the recommended configuration's scaling curve, up to its own device count.

    MLflow shows the value at a metric's highest step as the run's result, so this curve must go no further.
    """
    curve = findings.curve_of(findings.recommended)
    if not findings.choice:
        return [point for point in curve if point.scaling]
    if not (own := findings.choice.recommended.configuration.point):
        return []
    return [*(each for each in curve if each.scaling and each.devices < own.devices), own]


def _point_metrics(point: ScalingPoint) -> dict[str, float]:
    return (point.scaling.metrics() if point.scaling else {}) | {"samples_per_sec": point.samples_per_sec}


def _curves(findings: Findings, headline: Curve) -> list[MetricPoint]:
    """Returns the scaling curves with the device count as the step. All but the headline have a suffix."""
    named, first = {"": headline}, findings.curve_of(findings.recommended)
    for curve in sorted(findings.curves, key=lambda curve: curve is not first)[:MAX_CURVES]:
        suffix = f"/{safe_name(curve_name(curve[0].settings, findings.info).replace('=', ' '))}"
        named.setdefault(suffix, [point for point in curve if point.scaling])
    return [
        (name + suffix, value, point.devices)
        for suffix, curve in named.items()
        for point in curve
        for name, value in _point_metrics(point).items()
    ]


def _with_revision(points: list[MetricPoint], stored: str | None) -> tuple[list[MetricPoint], str]:
    """Returns the points to log, and the new value of the `stored` tag, which has their revision and their digest.

    MLflow cannot delete a point, so curves that have changed are logged under names with a new revision number.
    """
    digest = hashlib.sha256(repr([(name, f"{value:.6g}", step) for name, value, step in points]).encode()).hexdigest()
    number, _, before = (stored or "0 ").partition(" ")
    revision = int(number) + (digest[:12] != before)
    prefix = f"revision {revision}/" if revision > 1 else ""
    return [(prefix + name, value, step) for name, value, step in points], f"{revision} {digest[:12]}"
