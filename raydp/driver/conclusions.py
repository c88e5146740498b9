"""Makes the last updates of a sweep's runs: the metrics that compare trials, and the parent run's answer."""

import hashlib
from collections.abc import Iterator

from raydp.analysis.best import best_trial
from raydp.analysis.findings import Findings
from raydp.core.run_update import SWEEP, MetricPoint, Update
from raydp.report.answer import curve_name
from raydp.report.files import PAGE, answer_in_markdown
from raydp.tracking.links import run_page, runs_page
from raydp.tracking.names import MAX_TEXT, safe_name
from raydp.tracking.store import Run

CURVES_TAG = "raydp.curves"
MAX_CURVES = 12
_TARGET_METRICS = ("time_to_target", "device_seconds_to_target", "cost_to_target")


def conclusions(findings: Findings, sweep: Run) -> Iterator[Update]:
    """Yields an update for each trial, and then one for `sweep`, the parent run as this driver found it.

    If the sweep has been concluded before, a target metric that no longer applies is withdrawn from the trial's run.
    """
    for record in findings.records:
        scaling, metrics = findings.scaling(record), findings.joint_metrics(record)
        tags = {"scaling_efficiency_interval": ",".join(f"{end:.4f}" for end in (scaling and scaling.interval) or ())}
        links = {"baseline_run_ids": list(scaling.baseline_keys if scaling else ()), "derived_from": [*record.sources]}
        withdrawn = [name for name in _TARGET_METRICS if name not in metrics and CURVES_TAG in sweep.data.tags]
        yield Update(run=record.trial.key, tags=tags, metrics=metrics, links=links, withdrawn=withdrawn)
    named = {"best": best_trial(findings.trials), "recommended": findings.recommended}
    links = {f"{role}_run_id": [record.trial.key] if record else [] for role, record in named.items()}
    tags = {f"{role}_trial": record.trial.name if record else "" for role, record in named.items()}
    points, tags[CURVES_TAG] = _with_revision(_curves(findings), sweep.data.tags.get(CURVES_TAG))
    tags["mlflow.note.content"] = _description(findings, sweep.info.experiment_id, sweep.info.run_id)
    metrics = {"device_seconds": findings.device_seconds} | ({"cost": findings.cost} if findings.cost else {})
    yield Update(run=SWEEP, tags=tags, points=points, metrics=metrics, links=links)


def _description(findings: Findings, experiment_id: str, sweep_id: str) -> str:
    """Returns the parent run's description in Markdown: links to the report and the trials, and then the answer.

    The links come first, as MLflow's UI folds away all but the first lines. A long answer is cut between paragraphs,
    so that no escape or code fence is split.
    """
    report, trials = run_page(experiment_id, sweep_id, f"/artifacts/{PAGE}"), runs_page(experiment_id, sweep_id)
    links = f"[The report]({report}) · [The trials side by side]({trials})"
    answer, room = answer_in_markdown(findings), MAX_TEXT - len(links) - 2
    if len(answer) > room:
        answer = answer[:room].rpartition("\n\n")[0]
    return f"{links}\n\n{answer}"


def _curves(findings: Findings) -> list[MetricPoint]:
    """Returns the scaling curves with the device count as the step. The recommended trial's curve has no suffix."""
    named = {"": findings.curve_of(findings.recommended)}
    for curve in findings.curves[:MAX_CURVES] if len(findings.curves) > 1 else ():
        named[f"/{safe_name(curve_name(curve[0], findings.info).replace('=', ' '))}"] = curve
    return [
        (name + suffix, value, point.devices)
        for suffix, curve in named.items()
        for point in curve
        if point.scaling
        for name, value in (point.scaling.metrics() | {"samples_per_sec": point.samples_per_sec}).items()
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
