"""Stores imported logs and allreduce curves in MLflow, and loads any stored run for `raydp compare`."""

import math
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mlflow.entities import Metric, Param, Run

from raydp.core.comparable import RATE_METRICS, ComparableRun
from raydp.core.errors import InputError
from raydp.core.formats import VERSIONS, decode, encode
from raydp.core.records import TrialRecord
from raydp.tracking.blow_up import DIVERGED_SUFFIX
from raydp.tracking.links import link, listed_runs_view, run_page, runs_page
from raydp.tracking.names import safe_name, texts
from raydp.tracking.ownership import USER_TAG
from raydp.tracking.store import FORMAT_TAG, KIND_TAG, RECORD_FILE, Store
from raydp.tracking.writer import metric

OBSERVED_FILE = "observed.json"
MAX_POINTS = 10_000  # of all of a run's curves in MLflow, which is slow to take more; `OBSERVED_FILE` has them all
_BY_STEP = "/by_step"


def save_run(store: Store, experiment_id: str, run: ComparableRun, files: Mapping[str, bytes]) -> str:
    """Stores an imported or measured run with its `files`, and returns its id."""
    client, now = store.client, int(time.time() * 1000)
    metrics = list(_metrics(run, now))
    tags = {KIND_TAG: "observed", FORMAT_TAG: str(VERSIONS[ComparableRun]), "source": run.kind, USER_TAG: store.me.user}
    tags |= {"notes": " ".join(run.notes), "reason": run.failure or "", "caveats": ",".join(run.caveats)}
    tags |= dict.fromkeys(run.caveats, "true")
    tags = texts({name: value for name, value in tags.items() if value})
    params = [Param(safe_name(name), value) for name, value in texts(run.facts).items()]
    run_id = str(store.with_retry(lambda: client.create_run(experiment_id, now, tags, run.name[:240])).info.run_id)
    status = "KILLED"
    try:
        store.with_retry(lambda: client.log_batch(run_id, metrics, params))
        with tempfile.TemporaryDirectory() as folder:
            for name, content in {**files, OBSERVED_FILE: encode(run)}.items():
                Path(folder, name).write_bytes(content)
            store.with_retry(lambda: client.log_artifacts(run_id, folder))
        status = "FAILED" if run.failure else "FINISHED"
    finally:
        store.with_retry(lambda: client.set_terminated(run_id, status))
    return run_id


def link_to_runs(store: Store, experiment_id: str, runs: Sequence[tuple[str, ComparableRun]]) -> str | None:
    """Returns the link that opens MLflow's UI on stored runs, which come with their ids. Several get a table."""
    first = runs[0][0]
    if len(runs) == 1:
        return link(store.uri, run_page(experiment_id, first))
    metrics = dict.fromkeys(_metric_name(name) for _, run in runs for name in run.metrics)
    view = listed_runs_view([run_id for run_id, _ in runs], list(metrics))
    store.with_retry(lambda: store.client.set_experiment_tag(experiment_id, *view))
    return link(store.uri, runs_page(experiment_id, first))


def _metric_name(name: str) -> str:
    return safe_name(name, keep="/" if name.startswith("step_ms/") or name.endswith(_BY_STEP) else "")


def _metrics(run: ComparableRun, time_ms: int) -> Iterator[Metric]:
    """Yields the run's curves and single values as MLflow metrics. In an allreduce curve, the step is the size."""
    curves = {"train_loss": run.losses, **run.curves}
    if name := RATE_METRICS.get(run.rate_unit):
        curves[f"{name}{_BY_STEP}"] = run.rates
    if run.rows:
        for name in ("time_us", "algbw", "busbw"):
            curves[name] = {row.bytes: getattr(row.out_of_place, name) for row in run.rows}
    curves |= {name: {0: value} for name, value in run.metrics.items() if name not in curves}
    most = max(100, MAX_POINTS // max(1, sum(len(points) > 100 for points in curves.values())))
    for name, points in curves.items():
        stored_name, every = _metric_name(name), max(1, math.ceil(len(points) / most))
        steps = dict.fromkeys([*list(points)[::every], *list(points)[-1:]])
        yield from (metric(stored_name, points[step], step, time_ms) for step in steps)


def load_runs_by_id(store: Store, run_id: str) -> list[ComparableRun]:
    """Returns the run with that id. For a sweep's id, it returns the trials that were trained to an end."""
    run = store.find_run(run_id)
    if run.data.tags.get(KIND_TAG) == "sweep":
        runs = [
            _from_trial(store, store.find_run(each.run_id), each.record)
            for each in store.current_trials(run)[1]
            if each.record and each.record.status in ("finished", "diverged", "failed") and not each.record.sources
        ]
        if not runs:
            raise InputError(f"Sweep {run_id} has no trial that ran to an end.")
        return sorted(runs, key=lambda each: each.name)
    if content := store.artifact(run, RECORD_FILE):
        return [_from_trial(store, run, decode(content, TrialRecord))]
    if content := store.artifact(run, OBSERVED_FILE):
        return [decode(content, ComparableRun)]
    raise InputError(f"Run {run_id} has not ended, or was not made by raydp.")


def _from_trial(store: Store, run: Run, record: TrialRecord) -> ComparableRun:
    def history(name: str) -> dict[int, float]:
        points = store.with_retry(lambda: store.client.get_metric_history(run.info.run_id, name))
        return {point.step: point.value for point in points}

    losses = history("train_loss") | (history(f"train_loss{DIVERGED_SUFFIX}") if record.status == "diverged" else {})
    facts = texts(record.params()) | {"hardware": ", ".join(record.hardware)}
    facts |= {f"version.{name}": version for name, version in record.versions.items()}
    tags = run.data.tags
    facts |= {name: tags[name] for name in ("code_digest", "mlflow.source.git.commit") if name in tags}
    return ComparableRun(
        name=record.trial.name,
        kind="raydp",
        ranks=record.trial.settings.devices,
        losses=dict(sorted(losses.items())),
        rates=dict(enumerate(record.speed.block_rates)) if record.speed else {},
        warm=True,
        metrics=record.metrics(),
        facts=facts,
        caveats=record.caveats,
        failure=(record.reason or "").partition("\n")[0] if record.status == "failed" else None,
    )
