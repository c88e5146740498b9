"""Lets `RAYDP_HOME` be copied to another place, as happens when results are saved from a cluster."""

import contextlib
import sqlite3

from raydp.core.home import home, write_atomically
from raydp.tracking.location import DATABASE_FILE

# MLflow keeps each artifact's absolute location, and has no call that changes one.
_LOCATIONS = {"experiments": "artifact_location", "runs": "artifact_uri", "logged_models": "artifact_location"}


def update_artifact_locations() -> None:
    """Rewrites the artifact paths in the local database if the home has moved since it was last opened."""
    before, now = _locations()
    if before == now:
        return
    if before and (home() / DATABASE_FILE).exists():
        with contextlib.closing(sqlite3.connect(home() / DATABASE_FILE, timeout=60)) as database, database:
            for table, column in _LOCATIONS.items():
                database.execute(
                    f"UPDATE {table} SET {column} = :now || substr({column}, length(:before) + 1) "
                    f"WHERE substr({column}, 1, length(:before)) = :before",
                    {"now": now, "before": before},
                )
    write_atomically(home() / "location", now.encode(), durable=True)


def in_this_home(artifact_uri: str) -> str:
    """Returns where artifacts are now, if the home has moved and its database still has their old location."""
    before, now = _locations()
    return now + artifact_uri.removeprefix(before) if before and artifact_uri.startswith(before) else artifact_uri


def _locations() -> tuple[str | None, str]:
    """Returns the URI of the home's artifacts when it was last opened for writing, and their URI now."""
    marker = home() / "location"
    return marker.read_text() if marker.exists() else None, (home() / "artifacts").as_uri() + "/"
