"""Makes the links to pages of MLflow's UI. This module does not import MLflow."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from raydp.tracking.location import is_http, is_local

UI_PORT = 5000
RECOMMENDED_TAG = "recommended"
MAX_LISTED_RUNS = 80  # with more ids, a view would not fit in its tag
MAX_LISTED_METRICS = 8


def link(uri: str, page: str, port: int = UI_PORT) -> str | None:
    """Returns the address of a page: in the server's own UI without credentials, or else in that of `raydp ui`.

    It is None for a managed service, whose URI does not tell where its UI is.
    """
    if is_http(uri):
        parts = urlsplit(uri)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/{page}"
    return f"http://127.0.0.1:{port}/{page}" if is_local(uri) else None


def run_page(experiment_id: str, run_id: str, below: str = "") -> str:
    """Returns the path of a run's page in the UI. Without `workflowType`, the UI shows its pages for generative AI."""
    return f"#/experiments/{experiment_id}/runs/{run_id}{below}?workflowType=machine_learning"


def runs_page(experiment_id: str, view_id: str) -> str:
    """Returns the path of a table of runs in the UI. The view of a sweep's trials has the sweep's id."""
    return f"#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={view_id}"


def runs_view(sweep_id: str, params: Iterable[str], metrics: Iterable[str]) -> tuple[str, str]:
    """Returns the name and the value of the experiment tag that defines the table at `runs_page`.

    MLflow's default view hides a sweep's trials and their metrics. This one has the recommended trial first.
    """
    metrics = (*metrics, "scaling_efficiency", "pooled_time_to_target", "pooled_cost_to_target")
    columns = [f"params.`{name}`" for name in dict.fromkeys(("devices", "batch_size", "lr", *params))]
    columns += [f"metrics.`{name}`" for name in metrics]
    columns += [f"tags.`{name}`" for name in (RECOMMENDED_TAG, "status", "caveats")]
    return _view(sweep_id, f"tags.`mlflow.parentRunId` = '{sweep_id}'", columns, order_by=RECOMMENDED_TAG)


def listed_runs_view(run_ids: Sequence[str], metrics: Sequence[str]) -> tuple[str, str]:
    """Returns the experiment tag for a table of these runs, or of all if they are many. Its id is the first run's."""
    listed = ", ".join(f"'{run_id}'" for run_id in run_ids)
    columns = [*(f"metrics.`{name}`" for name in metrics[:MAX_LISTED_METRICS]), "tags.`source`"]
    return _view(run_ids[0], f"attributes.run_id IN ({listed})" if len(run_ids) <= MAX_LISTED_RUNS else "", columns)


def _view(view_id: str, search_filter: str, columns: list[str], order_by: str = "mlflow.runName") -> tuple[str, str]:
    view = {
        "searchFilter": search_filter,
        "orderByKey": f"tags.`{order_by}`",  # in order of time, trials would be folded into their parent
        "orderByAsc": True,
        "selectedColumns": columns,
    }
    return f"mlflow.sharedViewState.{view_id}", json.dumps(view)


def how_to_open(uri: str, address: str | None) -> list[str]:
    """Returns the lines that say where results are stored, and how to see them at `address`."""
    opening = f"{'Run `raydp ui`, and open' if is_local(uri) else 'Open'} {address}"
    return [f"Results are in {uri}", opening if address else "Open them in that service's own MLflow UI."]


def where_to_look(uri: str, experiment_id: str, sweep_id: str, report: Path | None) -> list[str]:
    """Returns the lines that say where a sweep's report and runs can be seen."""
    table = link(uri, runs_page(experiment_id, sweep_id))
    return [
        *([f"Report: {report}"] if report else []),
        *how_to_open(uri, link(uri, run_page(experiment_id, sweep_id))),
        f"The trials side by side: {table}" if table else f"The sweep is run {sweep_id} of experiment {experiment_id}.",
    ]
