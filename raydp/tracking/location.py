"""Says which store the results go to, and where to view them. This module does not import MLflow."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

from raydp.core.errors import InputError
from raydp.core.home import home

UI_PORT = 5000


def tracking_uri() -> str:
    """Returns `MLFLOW_TRACKING_URI`, or else the URI of the SQLite database in raydp's home."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"


def is_server(uri: str) -> bool:
    """Returns whether `uri` names a tracking server, and not a database."""
    return uri.startswith(("http://", "https://", "databricks"))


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


def require_results() -> None:
    """Raises if the local database does not exist. Commands that only read call this, so as not to create one."""
    uri = tracking_uri()
    if uri.startswith("sqlite:///") and not os.path.exists(uri.removeprefix("sqlite:///").partition("?")[0]):
        raise InputError(f"There are no results at {uri}. Run a sweep first, or set RAYDP_HOME.")


def ui_command(port: int) -> tuple[list[str], dict[str, str]]:
    """Returns the command and the environment that serve the local store. The URI stays off the command line."""
    require_results()
    variables = {"MLFLOW_BACKEND_STORE_URI": tracking_uri(), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    flags = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    flags += ["--artifacts-destination", str(home() / "artifacts")]
    return [sys.executable, "-m", "mlflow", "server", *flags], os.environ | variables
