"""Lets `RAYDP_HOME` be copied to another place, as happens when results are saved from a cluster."""

import contextlib
import sqlite3

from raydp.core.home import home, write_atomically

# MLflow keeps each artifact's absolute location, and has no call that changes one.
_LOCATIONS = {"experiments": "artifact_location", "runs": "artifact_uri", "logged_models": "artifact_location"}


def update_artifact_locations() -> None:
    """Rewrites the artifact paths in the local database if the home has moved since it was last opened."""
    marker = home() / "location"
    now = (home() / "artifacts").as_uri() + "/"
    before = marker.read_text() if marker.exists() else None
    if before == now:
        return
    if before and (home() / "mlflow.db").exists():
        with contextlib.closing(sqlite3.connect(home() / "mlflow.db", timeout=60)) as database, database:
            for table, column in _LOCATIONS.items():
                database.execute(
                    f"UPDATE {table} SET {column} = :now || substr({column}, length(:before) + 1) "
                    f"WHERE substr({column}, 1, length(:before)) = :before",
                    {"now": now, "before": before},
                )
    write_atomically(marker, now.encode())
