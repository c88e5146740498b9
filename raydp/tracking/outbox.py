"""Keeps a sweep's updates on disk until MLflow has accepted them."""

import contextlib
import itertools
import os
import shutil
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from raydp.core.errors import StorageError
from raydp.core.formats import NewerFormatError, decode, encode
from raydp.core.home import home, write_atomically
from raydp.core.messages import logger
from raydp.core.run_update import SWEEP, Update

_DAMAGED = (OSError, ValueError, KeyError, TypeError)


@dataclass(frozen=True)
class OutboxEntry:
    """One update, and the file in which it waits."""

    path: Path
    update: Update

    @property
    def files(self) -> Path:
        """The folder with the update's artifacts. It exists only if there are any."""
        return self.path.with_suffix(".files")


class OutboxLocked(Exception):
    """Another process holds the outbox."""


def outboxes() -> list[str]:
    """Returns the ids of the sweeps that have an outbox."""
    return sorted(path.name for path in (home() / "outbox").glob("*") if path.is_dir())


def waiting_files(sweep_id: str, names: Collection[str]) -> dict[str, list[bytes]]:
    """Returns the artifacts with those names that wait in a sweep's outbox, oldest first. It changes nothing."""
    try:
        entries = _readable_entries(home() / "outbox" / sweep_id)
    except NewerFormatError as error:
        logger.warning(str(error))
        return {}
    contents: dict[str, list[bytes]] = {}
    for entry, name in itertools.product(entries, names):
        with contextlib.suppress(FileNotFoundError):  # it has none, or the sweep's driver has just delivered it
            if content := (entry.files / name).read_bytes():
                contents.setdefault(name, []).append(content)
    return contents


def _readable_entries(folder: Path) -> list[OutboxEntry]:
    entries = []
    for path in sorted(folder.glob("*.json")):
        try:
            entries.append(OutboxEntry(path, decode(path.read_bytes(), Update)))
        except NewerFormatError:
            problem = f"Sweep {folder.name} has records in {folder} that a newer raydp wrote."
            raise NewerFormatError(f"{problem} They stay there until that version delivers them.") from None
        except _DAMAGED:
            continue
    return entries


class Outbox:
    """A sweep's queue of updates. Opening it takes a file lock, so that a sweep has only one driver in a home.

    It raises `NewerFormatError` if a later release wrote any of the updates, as their order matters.
    """

    def __init__(self, sweep_id: str) -> None:
        self.sweep_id = sweep_id
        self.folder = home() / "outbox" / sweep_id
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.folder.with_suffix(".lock"), thread_local=False)
        try:
            self._lock.acquire(timeout=0)  # the kernel frees it however the process ends
        except Timeout:
            raise OutboxLocked from None
        try:
            self.folder.mkdir(exist_ok=True)
            _readable_entries(self.folder)
        except BaseException:
            self._lock.release()
            raise
        last = max((int(path.stem) for path in self.folder.iterdir() if path.stem.isdecimal()), default=0)
        self._numbers = itertools.count(last + 1)
        self._writing = threading.Lock()
        self._latest: dict[str, Path] = {}

    def put_files(self, run: str, files: Mapping[str, bytes]) -> None:
        """Queues `files` as artifacts of `run`, which is a trial's key or `SWEEP`."""
        self.put(Update(run=run), files)

    def put(self, update: Update, files: Mapping[str, bytes] | None = None) -> None:
        """Queues `update`, with any `files` as artifacts of its run."""
        with self._writing:
            entry = OutboxEntry(self.folder / f"{next(self._numbers):09}.json", update)
            try:
                for name, content in (files or {}).items():
                    write_atomically(entry.files / name, content)
                write_atomically(entry.path, encode(update))
            except OSError as error:
                shutil.rmtree(entry.files, ignore_errors=True)
                raise StorageError(f"Cannot write results under {home()}: {error.strerror}.") from None
            self._latest[update.run] = entry.path

    def waiting(self) -> bool:
        """Returns whether any update has yet to be delivered."""
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as entries:
            return any(entry.name.endswith(".json") for entry in entries)
        return False

    def is_delivered(self, run: str) -> bool:
        """Returns whether the last update that this process queued for `run` has left the outbox."""
        return run not in self._latest or not self._latest[run].exists()

    def entries(self, limit: int) -> list[OutboxEntry]:
        """Returns up to `limit` entries, oldest first. It sets aside any that are corrupt."""
        with self._writing:
            paths = sorted(self.folder.glob("*.json"))[:limit]
        entries = []
        for path in paths:
            try:
                entries.append(OutboxEntry(path, decode(path.read_bytes(), Update)))
            except _DAMAGED as error:  # cut short by a power failure, for example
                if isinstance(error, OSError) and path.is_file():  # it may be readable later
                    raise
                folder = self.set_aside(OutboxEntry(path, Update(run=SWEEP)))
                logger.warning(f"The update {path.name} is damaged, so it is now in {folder}.")
        return entries

    def remove(self, entry: OutboxEntry) -> None:
        """Deletes an entry that has been delivered."""
        entry.path.unlink()
        shutil.rmtree(entry.files, ignore_errors=True)

    def set_aside(self, entry: OutboxEntry) -> Path:
        """Moves an entry that can never be delivered out of the queue, and returns the folder that now has it."""
        folder = home() / "undelivered" / self.sweep_id
        folder.mkdir(parents=True, exist_ok=True)
        for path in (entry.path, entry.files):
            if os.path.lexists(path):
                path.rename(folder / f"{entry.update.time_ms}-{path.name}")
        return folder

    def close(self) -> None:
        """Releases the lock, and deletes the folder if no update waits in it."""
        if not self.waiting():
            shutil.rmtree(self.folder, ignore_errors=True)
        self._lock.release()
