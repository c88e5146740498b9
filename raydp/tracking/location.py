"""Which store results go to, and how to look at it. This needs no MLflow."""

import os
import sys
from urllib.parse import quote, urlencode, urlsplit

from raydp.errors import InputError
from raydp.home import home

UI_PORT = 5000
_COLUMNS = (
    *(f"params.`{name}`" for name in ("devices", "batch_size", "lr")),
    *(f"metrics.`{name}`" for name in ("test_accuracy", "test_score", "sec_per_epoch", "scaling_efficiency")),
    *(f"tags.`{name}`" for name in ("status", "caveats")),
)


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://", "databricks"))


def ui_address(uri: str, port: int = UI_PORT) -> str:
    if not uri.startswith("http"):
        return f"http://127.0.0.1:{port}/"
    parts = urlsplit(uri)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/"


def run_page(experiment_id: str, run_id: str, below: str = "") -> str:
    """Without the workflow, the UI opens on its pages for generative AI."""
    return f"#/experiments/{experiment_id}/runs/{run_id}{below}?workflowType=machine_learning"


def runs_page(experiment_id: str, sweep_id: str) -> str:
    """Opens on the sweep's trials with their figures, where MLflow's own page would hide both."""
    query = {
        "workflowType": "machine_learning",
        "searchFilter": f"tags.`mlflow.parentRunId` = '{sweep_id}'",
        "selectedColumns": ",".join(_COLUMNS),
    }
    return f"#/experiments/{experiment_id}/runs?{urlencode(query, quote_via=quote, safe=',')}"


def require_results() -> None:
    """For commands that only read, and so should not make a store."""
    uri = tracking_uri()
    if uri.startswith("sqlite:///") and not os.path.exists(uri.removeprefix("sqlite:///").partition("?")[0]):
        raise InputError(f"There are no results at {uri}. Run a sweep first, or set RAYDP_HOME.")


def ui_command(port: int) -> tuple[list[str], dict[str, str]]:
    """The command and environment of a server for the local store. The URI stays off the command line."""
    require_results()
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    flags = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    return [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        *flags,
        "--artifacts-destination",
        str(home() / "artifacts"),
    ], environment
