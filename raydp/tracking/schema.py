"""Keeps MLflow's client from upgrading a database unasked, after which an older MLflow could not open it."""

import contextlib
import functools
import shlex
from collections.abc import Iterator
from importlib import metadata

import sqlalchemy
from alembic.script import ScriptDirectory
from mlflow.store.db.utils import _get_alembic_config, _get_schema_version, _upgrade_db, create_sqlalchemy_engine

from raydp.core.errors import InputError
from raydp.tracking.location import no_results

_LOCK_KEY = int.from_bytes(b"raydp")


@contextlib.contextmanager
def left_as_it_is(uri: str, shown: str, may_be_empty: bool) -> Iterator[None]:
    """Raises unless the database has this MLflow's tables, or none yet. The block may then open it.

    `shown` is the URI for messages.
    """
    with contextlib.ExitStack() as stack:
        stack.callback((engine := create_sqlalchemy_engine(uri)).dispose)
        connection = stack.enter_context(engine.connect())
        if engine.name == "postgresql":  # or two users who both find it empty would both make its tables
            connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_xact_lock(_LOCK_KEY)))
        revision = _get_schema_version(engine)
        if revision or sqlalchemy.inspect(connection).has_table("experiments"):
            _check(revision, shown)
        elif not may_be_empty:
            raise no_results()
        yield


def is_older(revision: str | None) -> bool:
    """Returns whether this MLflow can upgrade a database with that revision of the tables."""
    return revision is None or revision in _revisions()[1:]


def upgrade(uri: str) -> None:
    """Does what `mlflow db upgrade` does."""
    _upgrade_db(sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool))


@functools.cache
def _revisions() -> list[str]:
    """Returns the revisions that this MLflow knows, its own first."""
    return [each.revision for each in ScriptDirectory.from_config(_get_alembic_config("sqlite://")).walk_revisions()]


def _check(revision: str | None, shown: str) -> None:
    if revision == _revisions()[0]:
        return
    problem = f"{shown} was made by another version of MLflow than raydp's {metadata.version('mlflow')}"
    if is_older(revision):
        remedy = (
            f"To upgrade it, take a backup and run `mlflow db upgrade {shlex.quote(shown)}`. "
            "The MLflow that made it cannot open it after that."
        )
    else:
        remedy = "If that version is a later one, install it: pip install --upgrade mlflow."
    raise InputError(
        f"{problem}, and is left as it is. {remedy} "
        "If a tracking server uses this database, set MLFLOW_TRACKING_URI to the server instead."
    )
