"""Says which store the results go to, and how to serve it. This module does not import MLflow."""

import os
import sys

from raydp.core.errors import InputError
from raydp.core.home import home


def tracking_uri() -> str:
    """Returns `MLFLOW_TRACKING_URI`, or else the URI of the SQLite database in raydp's home."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"


def is_server(uri: str) -> bool:
    """Returns whether `uri` names a tracking server, and not a database."""
    return uri.startswith(("http://", "https://", "databricks"))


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
