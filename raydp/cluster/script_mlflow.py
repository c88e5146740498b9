"""Reads what a script has logged to MLflow, from the store of its own that it is given.

With the trial's real run, a script would need to reach the store from its node, could end the run, and would crash on
a param that raydp has logged with another value.
"""

import contextlib
import math
import sqlite3
from collections.abc import Collection
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from raydp.core.events import Logged
from raydp.core.metric import stored_name
from raydp.core.secrets import redacted, without_secrets

DATABASE_FILE = "mlflow.db"
MAX_ARTIFACT_BYTES = 100 * 2**20  # in all; the rest stay on the node


def logged_by_script(folder: Path, secrets: Collection[str]) -> Logged:
    """Returns the params, tags, metrics and artifacts of all the runs in the store in `folder`."""
    if not (folder / DATABASE_FILE).exists():
        return Logged()
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(folder / DATABASE_FILE)) as database:

        def texts(query: str) -> dict[str, str]:
            return {key: without_secrets(redacted(value or "", key), secrets) for key, value in database.execute(query)}

        metrics = database.execute("SELECT key, value, is_nan, step FROM metrics ORDER BY step, timestamp").fetchall()
        uris = [uri for (uri,) in database.execute("SELECT artifact_uri FROM runs")]
        return Logged(
            params=texts("SELECT key, value FROM params"),
            tags=texts("SELECT key, value FROM tags WHERE key NOT LIKE 'mlflow.%'"),
            points=[(key, math.nan if is_nan else value, step) for key, value, is_nan, step in metrics],
            files=_artifacts(
                [Path(url2pathname(urlsplit(uri).path)) for uri in uris if urlsplit(uri).scheme in ("", "file")]
            ),
        )
    return Logged()  # the script was ended while MLflow made the store


def logged_values(folder: Path, name: str) -> list[tuple[float, float]]:
    """Returns the time and the value of each point of the metric whose stored name is `name`, in order."""
    if (folder / DATABASE_FILE).exists():
        with (
            contextlib.suppress(sqlite3.Error),
            contextlib.closing(sqlite3.connect(folder / DATABASE_FILE)) as database,
        ):
            rows = database.execute("SELECT key, timestamp, value, is_nan FROM metrics ORDER BY timestamp, step")
            # A timestamp is cut to milliseconds, and must not come before the step that has just ended.
            return [
                ((ms + 1) / 1000, math.nan if nan else value)
                for key, ms, value, nan in rows
                if stored_name(key) == name
            ]
    return []


def _artifacts(folders: list[Path]) -> dict[str, bytes]:
    found = {path: folder for folder in folders for path in folder.rglob("*") if path.is_file()}
    files, total = {}, 0
    for path in sorted(found, key=lambda path: path.stat().st_size):
        if (total := total + path.stat().st_size) <= MAX_ARTIFACT_BYTES:
            files[f"script/{path.relative_to(found[path])}"] = path.read_bytes()
    return files
