"""Opens the MLflow store, and turns its failures into messages."""

import contextlib
import errno
import functools
import time
import uuid
from collections.abc import Callable
from typing import TypeVar

from filelock import FileLock
from mlflow import MlflowClient

from raydp.core.errors import InputError, StorageError
from raydp.core.home import home, write_atomically
from raydp.core.secrets import without_passwords
from raydp.tracking import database
from raydp.tracking.location import (
    DATABASE_FILE,
    is_database,
    is_in_home,
    is_local,
    no_results,
    require_results,
    sqlite_file,
    tracking_uri,
)
from raydp.tracking.ownership import Identity
from raydp.tracking.refusals import FORBIDDEN, http_status, summary
from raydp.tracking.relocation import update_artifact_locations
from raydp.tracking.schema import left_as_it_is

LOCKED_SECONDS = 120.0

T = TypeVar("T")


class _Client(MlflowClient):
    """A client whose calls have been applied when they return, whatever `MLFLOW_ENABLE_ASYNC_LOGGING` says."""

    log_batch = functools.partialmethod(MlflowClient.log_batch, synchronous=True)
    set_tag = functools.partialmethod(MlflowClient.set_tag, synchronous=True)


def _interruption_behind(error: BaseException | None) -> BaseException | None:
    """Returns the Ctrl-C that led to `error`, if one did. A database's clean-up often fails after it."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error


class Connection:
    """An open store, with the identity that this process has in it."""

    def __init__(self, read_only: bool = False) -> None:
        """With `read_only`, the store has to exist, and neither it nor the home is changed in any way."""
        self._uri = tracking_uri()
        self.uri = without_passwords(self._uri)
        self.lock = FileLock(home() / "store.lock")
        try:
            if not read_only:
                self._make_home()
            self.me = Identity.current(self._uri)
            self.client: MlflowClient = self._open_to_read() if read_only else self._open_to_write()
        except StorageError:
            raise
        except OSError as error:
            raise InputError(
                f"RAYDP_HOME: cannot {'read' if read_only else 'write to'} {home()}: {error.strerror}."
            ) from None
        self.with_retry(lambda: self.client.search_experiments(max_results=1))

    def _make_home(self) -> None:
        home().mkdir(parents=True, exist_ok=True)
        with self.lock:
            if not (home() / "id").exists():
                write_atomically(home() / "id", uuid.uuid4().hex.encode(), durable=True)

    def _open_to_write(self) -> MlflowClient:
        with self.lock:  # or two commands that both find no database would both make it
            if is_in_home(self._uri):
                self.with_retry(lambda: database.prepare(home() / DATABASE_FILE))
            elif path := sqlite_file(self._uri):
                self.with_retry(lambda: path.parent.mkdir(parents=True, exist_ok=True))
            client = self.with_retry(lambda: self._unchanged(self._uri, may_be_empty=True))
            self.with_retry(update_artifact_locations)
            return client

    def _open_to_read(self) -> MlflowClient:
        uri = self._uri
        if path := require_results():
            if database.is_half_made(path := database.readable(path)):
                raise no_results()
            if is_in_home(uri):
                path = self.with_retry(functools.partial(database.up_to_date, path))
            uri = database.read_only_uri(path)
        return self.with_retry(lambda: self._unchanged(uri, may_be_empty=False))

    def _unchanged(self, uri: str, may_be_empty: bool) -> MlflowClient:
        """Returns a client for the store, without upgrading it."""
        with left_as_it_is(uri, self.uri, may_be_empty) if is_database(uri) else contextlib.nullcontext():
            return _Client(uri)

    def with_retry(self, call: Callable[[], T]) -> T:
        """Returns the result of `call`, retrying while the database is locked. Other failures become `InputError`."""
        deadline = time.monotonic() + LOCKED_SECONDS
        while True:
            try:
                return call()
            except InputError:
                raise
            except Exception as error:
                if interruption := _interruption_behind(error):
                    raise interruption from None
                if "database or disk is full" in str(error) or getattr(error, "errno", None) == errno.ENOSPC:
                    raise StorageError(f"Cannot write to {self.uri}: No space left on device.") from None
                if (status := http_status(error)) in (401, FORBIDDEN) and not is_local(self._uri):
                    raise InputError(
                        f"MLFLOW_TRACKING_URI: cannot use {self.uri} as {self.me.user}: the server has refused "
                        f"{'the login' if status == 401 else 'a request'} (HTTP {status}). MLflow logs in with "
                        "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or with MLFLOW_TRACKING_TOKEN."
                    ) from None
                if "database is locked" not in str(error) or time.monotonic() > deadline:
                    raise InputError(f"MLFLOW_TRACKING_URI: cannot use {self.uri}: {summary(error, 400)}") from None
                time.sleep(0.5)
