"""Looks after the SQLite file in raydp's home: it makes or upgrades it whole or not at all, and opens it to read."""

import atexit
import contextlib
import shutil
import sqlite3
import tempfile
from pathlib import Path
from urllib.parse import quote

import sqlalchemy
from mlflow import MlflowClient

from raydp.core.home import write_atomically
from raydp.core.messages import logger
from raydp.tracking import schema
from raydp.tracking.location import misplaced_database, sqlite_uri

_BUSY_SECONDS = 60


def prepare(path: Path) -> None:
    """Makes sure that there is a whole database at `path`. The caller holds the home's lock.

    MLflow makes a database in many steps, and cannot finish one that was interrupted. So it works on a temporary file.
    """
    if path.exists() and not is_half_made(path):
        if revision := _outdated_revision(path):
            _upgrade(path, path.with_name(f"{path.name}.{revision}"))
        return
    with tempfile.TemporaryDirectory(prefix="raydp-") as folder:
        whole = Path(folder, path.name)
        if stray := misplaced_database():
            _copy(stray, whole)
            logger.warning(f"An earlier raydp put this home's database at {stray}. It is being copied to {path}.")
        else:
            MlflowClient(sqlite_uri(whole)).search_experiments(max_results=1)
        if path.exists():
            logger.warning(f"The making of {path} was interrupted before it held any run, so it is made anew.")
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)  # SQLite would apply it to the new file
        write_atomically(path, whole.read_bytes(), durable=True)


def _outdated_revision(path: Path) -> str | None:
    """Returns the database's revision if an older MLflow made it, and every run in it is raydp's.

    `mlflow.db` is MLflow's default name too, so the file may be one that another MLflow still has to open.
    """
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path, _BUSY_SECONDS)) as database:
        (revision,) = database.execute("SELECT max(version_num) FROM alembic_version").fetchone()
        if schema.is_older(revision):
            ours = "SELECT run_uuid FROM tags WHERE key LIKE 'raydp.%'"
            kinds = database.execute(f"SELECT DISTINCT run_uuid IN ({ours}) FROM runs").fetchall()
            return revision if (0,) not in kinds else None
    return None


def _upgrade(path: Path, backup: Path) -> None:
    logger.warning(f"An older MLflow made {path}, so it is being upgraded. {backup} keeps it as it was.")
    upgraded = _upgraded_copy(path)
    write_atomically(backup, path.read_bytes(), durable=True)
    write_atomically(path, upgraded.read_bytes(), durable=True)


def _copy(source: Path, target: Path) -> None:
    with contextlib.closing(sqlite3.connect(source, timeout=_BUSY_SECONDS)) as database:
        database.execute("VACUUM INTO ?", [str(target)])


def is_half_made(path: Path) -> bool:
    """Returns whether a database is known to have no run and no experiment, not even the one that MLflow adds last.

    A file that cannot be read may hold runs, so it does not count.
    """
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=_BUSY_SECONDS)) as database:
            tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            # A migration that was interrupted may have left the rows in its temporary copy of a table.
            watched = [name for name in tables if name.removeprefix("_alembic_tmp_") in ("runs", "experiments")]
            return not any(database.execute(f"SELECT 1 FROM {name} LIMIT 1").fetchone() for name in watched)
    except sqlite3.Error:
        return False


def readable(path: Path) -> Path:
    """Returns `path`, or else a temporary copy if opening the database would change it or needs the right to write.

    That is so after a writer was killed in a transaction, which SQLite has to undo, and in the journal mode WAL.
    """
    with path.open("rb") as file:
        is_wal = file.read(20)[18:] == b"\2\2"
    if not is_wal:
        try:
            with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", _BUSY_SECONDS, uri=True)) as database:
                database.execute("SELECT 1 FROM sqlite_master")
            return path
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                return path
    folder = _folder_until_exit()
    for suffix in ("-journal", "-wal", ""):
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(f"{path}{suffix}", Path(folder, path.name + suffix))
    return Path(folder, path.name)


def up_to_date(path: Path) -> Path:
    """Returns `path`, or else an upgraded temporary copy if it is raydp's own and an older MLflow made it."""
    return _upgraded_copy(path) if _outdated_revision(path) else path


def _upgraded_copy(path: Path) -> Path:
    _copy(path, copy := _folder_until_exit() / path.name)
    schema.upgrade(sqlite_uri(copy))
    return copy


def _folder_until_exit() -> Path:
    folder = tempfile.mkdtemp(prefix="raydp-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def read_only_uri(path: Path) -> str:
    """Returns a URI through which SQLite refuses every write."""
    # With its slashes escaped, MLflow does not take SQLite's own URI for a relative path whose folders it should make.
    name = f"file:{quote(bytes(path), safe='')}"
    return sqlalchemy.URL.create("sqlite", database=name, query={"mode": "ro", "uri": "true"}).render_as_string()
