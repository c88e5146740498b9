"""Reads what a script has logged to MLflow, from the store of its own that it is given.

With the trial's real run, a script would need to reach the store from its node, could end the run, and would crash on
a param that raydp has logged with another value.
"""

import contextlib
import math
import sqlite3
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from raydp.core.events import Logged
from raydp.core.metric import stored_name
from raydp.core.secrets import redacted, without_secrets

DATABASE_FILE = "mlflow.db"
MAX_ARTIFACT_BYTES = 100 * 2**20  # in all; the rest stay on the node


def logged_by_script(folder: Path, secrets: Collection[str]) -> Logged:
    """Returns the params, tags, metrics and artifacts of all the runs in the store in `folder`."""

    def texts(query: str) -> dict[str, str]:
        return {key: without_secrets(redacted(value or "", key), secrets) for key, value in _rows(folder, query)}

    metrics = _rows(folder, "SELECT key, value, is_nan, step FROM metrics ORDER BY step, timestamp")
    uris = [urlsplit(uri) for (uri,) in _rows(folder, "SELECT artifact_uri FROM runs")]
    return Logged(
        params=texts("SELECT key, value FROM params"),
        tags=texts("SELECT key, value FROM tags WHERE key NOT LIKE 'mlflow.%'"),
        points=[(key, math.nan if is_nan else value, step) for key, value, is_nan, step in metrics],
        files=_artifacts([Path(url2pathname(uri.path)) for uri in uris if uri.scheme in ("", "file")]),
    )


def logged_values(folder: Path, name: str) -> list[tuple[float, float]]:
    """Returns the time and the value of each point of the metric whose stored name is `name`, in order."""
    rows = _rows(folder, "SELECT key, timestamp, value, is_nan FROM metrics ORDER BY timestamp, step")
    # A timestamp is cut to milliseconds, and must not come before the step that has just ended.
    return [((ms + 1) / 1000, math.nan if nan else value) for key, ms, value, nan in rows if stored_name(key) == name]


def _rows(folder: Path, query: str) -> list[Any]:
    """Returns a query's rows. There are none if the script has made no store, or was ended while MLflow made it."""
    path = folder / DATABASE_FILE
    if path.exists():
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path)) as database:
            return database.execute(query).fetchall()
    return []


def _artifacts(folders: list[Path]) -> dict[str, bytes]:
    found = {path: folder for folder in folders for path in folder.rglob("*") if path.is_file()}
    files, total = {}, 0
    for path in sorted(found, key=lambda path: path.stat().st_size):
        if (total := total + path.stat().st_size) <= MAX_ARTIFACT_BYTES:
            files[f"script/{path.relative_to(found[path])}"] = path.read_bytes()
    return files
