"""Says which store the results go to, and how to serve it. This module does not import MLflow."""

import contextlib
import os
import re
import sqlite3
import sys
from pathlib import Path
from urllib.parse import unquote

from raydp.core.errors import InputError
from raydp.core.home import home

DATABASE_FILE = "mlflow.db"


def tracking_uri() -> str:
    """Returns `MLFLOW_TRACKING_URI`, or else the URI of the SQLite database in raydp's home."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    if re.fullmatch(r"[\w.-]+:\d+/?", uri):
        raise InputError(f"MLFLOW_TRACKING_URI: {uri} lacks its scheme. Write http://{uri} or https://{uri}.")
    return uri or sqlite_uri(home() / DATABASE_FILE)


def sqlite_uri(path: Path) -> str:
    """Returns the URI of a SQLite file. In a URI, `%` starts an escape and `?` starts the options."""
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")


def sqlite_file(uri: str) -> Path | None:
    """Returns the file that a SQLite URI names, or None for any other store."""
    name = unquote(uri.removeprefix("sqlite:///").partition("?")[0])
    return Path(name).absolute() if uri.startswith("sqlite:///") else None


def misplaced_database() -> Path | None:
    """Returns the file in which the first releases kept this home's runs, if that is outside the home.

    They did not escape the home's path, so `a%20b` led to the folder `a b`, and `a?b` to the file `a`.
    """
    proper = home() / DATABASE_FILE
    stray = sqlite_file(f"sqlite:///{proper}")
    if stray is None or stray == proper or proper.exists():
        return None
    query = "SELECT 1 FROM experiments WHERE instr(artifact_location, ?) = 1"
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(f"{stray.as_uri()}?mode=ro", uri=True)) as database,
    ):
        return stray if database.execute(query, [f"{(home() / 'artifacts').as_uri()}/"]).fetchone() else None
    return None


def is_database(uri: str) -> bool:
    """Returns whether `uri` names a database, with or without a driver as in `postgresql+psycopg://`."""
    return bool(re.match(r"(sqlite|postgresql|mysql|mssql)[:+]", uri))


def is_local(uri: str) -> bool:
    """Returns whether MLflow's client opens the store itself. Any other URI is a server's or a managed service's."""
    return is_database(uri) or (not re.match(r"(?!file:)[\w+.-]+:", uri) and uri not in ("databricks", "databricks-uc"))


def is_http(uri: str) -> bool:
    """Returns whether `uri` names a tracking server, whose UI is at the same address."""
    return uri.startswith(("http://", "https://"))


def is_in_home(uri: str) -> bool:
    """Returns whether `uri` names the database in raydp's home."""
    return sqlite_file(uri) == home() / DATABASE_FILE


def require_results() -> Path | None:
    """Returns the SQLite file with the results, or None for another store. It raises if that file does not exist."""
    path = sqlite_file(tracking_uri())
    if path == home() / DATABASE_FILE:
        path = misplaced_database() or path
    if path and not os.path.isfile(path):
        raise no_results()
    return path


def no_results() -> InputError:
    """Returns the error for a store that has not been made yet."""
    return InputError(f"There are no results at {tracking_uri()}. Run a sweep first, or set RAYDP_HOME.")


def ui_command(port: int) -> tuple[list[str], dict[str, str]]:
    """Returns the command and the environment that serve the local store. The URI stays off the command line."""
    require_results()
    variables = {"MLFLOW_BACKEND_STORE_URI": tracking_uri(), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    flags = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    flags += ["--artifacts-destination", str(home() / "artifacts")]
    return [sys.executable, "-m", "mlflow", "server", *flags], os.environ | variables
