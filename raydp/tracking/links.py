"""Makes the links to pages of MLflow's UI. This module does not import MLflow."""

import json
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

UI_PORT = 5000


def ui_address(uri: str, port: int = UI_PORT) -> str:
    """Returns the address of the store's UI: the server's own without credentials, or else that of `raydp ui`."""
    if not uri.startswith("http"):
        return f"http://127.0.0.1:{port}/"
    parts = urlsplit(uri)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/"


def run_page(experiment_id: str, run_id: str, below: str = "") -> str:
    """Returns the path of a run's page in the UI. Without `workflowType`, the UI shows its pages for generative AI."""
    return f"#/experiments/{experiment_id}/runs/{run_id}{below}?workflowType=machine_learning"


def runs_page(experiment_id: str, sweep_id: str) -> str:
    """Returns the path of the UI's table of a sweep's trials."""
    return f"#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={sweep_id}"


def runs_view(sweep_id: str, params: Iterable[str], metrics: Iterable[str]) -> tuple[str, str]:
    """Returns the name and the value of the experiment tag that defines the table at `runs_page`.

    MLflow's default view hides a sweep's trials and their metrics.
    """
    metrics = (*metrics, "scaling_efficiency", "time_to_target", "cost_to_target")
    columns = [f"params.`{name}`" for name in dict.fromkeys(("devices", "batch_size", "lr", *params))]
    columns += [f"metrics.`{name}`" for name in metrics]
    view = {
        "searchFilter": f"tags.`mlflow.parentRunId` = '{sweep_id}'",
        "orderByKey": "tags.`mlflow.runName`",  # in order of time, they would be folded into their parent
        "orderByAsc": True,
        "selectedColumns": [*columns, "tags.`status`", "tags.`caveats`"],
    }
    return f"mlflow.sharedViewState.{sweep_id}", json.dumps(view)


def where_to_look(uri: str, experiment_id: str, sweep_id: str, report: Path | None) -> list[str]:
    """Returns the lines that say where a sweep's report and runs can be seen."""
    address, verb = ui_address(uri), "Open" if uri.startswith("http") else "Run `raydp ui`, and open"
    return [
        *([f"Report: {report}"] if report else []),
        f"Results are in {uri}",
        f"{verb} {address}{run_page(experiment_id, sweep_id)}",
        f"The trials side by side: {address}{runs_page(experiment_id, sweep_id)}",
    ]
