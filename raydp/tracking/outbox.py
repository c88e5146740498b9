"""Updates that wait on disk for MLflow. Whoever holds a sweep's outbox is its one driver."""

import contextlib
import itertools
import os
import shutil
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from raydp.core.errors import StorageError
from raydp.core.formats import NewerFormatError, decode, encode
from raydp.core.home import home, write_atomically
from raydp.core.run_update import SWEEP, Update


@dataclass(frozen=True)
class OutboxEntry:
    path: Path
    update: Update

    @property
    def files(self) -> Path:
        return self.path.with_suffix(".files")


class OutboxLocked(Exception):
    """Another process holds the outbox."""


def outboxes() -> list[str]:
    """The sweeps that have one."""
    return sorted(path.name for path in (home() / "outbox").glob("*") if path.is_dir())


class Outbox:
    def __init__(self, sweep_id: str) -> None:
        self.sweep_id = sweep_id
        self.folder = home() / "outbox" / sweep_id
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.folder.with_suffix(".lock"), thread_local=False)
        try:
            self._lock.acquire(timeout=0)  # the kernel frees it however the process ends
        except Timeout:
            raise OutboxLocked from None
        self.folder.mkdir(exist_ok=True)
        last = max((int(path.stem) for path in self.folder.glob("[0-9]*")), default=0)
        self._numbers = itertools.count(last + 1)
        self._writing = threading.Lock()
        self._latest: dict[str, Path] = {}

    def put(self, update: Update) -> None:
        self._put(update, {})

    def put_files(self, run: str, files: Mapping[str, bytes]) -> None:
        self._put(Update(run=run), files)

    def _put(self, update: Update, files: Mapping[str, bytes]) -> None:
        with self._writing:
            entry = OutboxEntry(self.folder / f"{next(self._numbers):09}.json", update)
            try:
                for name, content in files.items():
                    write_atomically(entry.files / name, content)
                write_atomically(entry.path, encode(update))
            except OSError as error:
                shutil.rmtree(entry.files, ignore_errors=True)
                raise StorageError(f"Cannot write results under {home()}: {error.strerror}.") from None
            self._latest[update.run] = entry.path

    def waiting(self) -> bool:
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as entries:
            return any(entry.name.endswith(".json") for entry in entries)
        return False

    def is_delivered(self, run: str) -> bool:
        """Whether the last update that this process put for `run` has gone."""
        return run not in self._latest or not self._latest[run].exists()

    def entries(self, limit: int) -> list[OutboxEntry]:
        """The oldest first."""
        with self._writing:
            paths = sorted(self.folder.glob("*.json"))[:limit]
        entries = []
        for path in paths:
            try:
                entries.append(OutboxEntry(path, decode(path.read_bytes(), Update)))
            except NewerFormatError:  # it waits for the release that wrote it
                continue
            except (ValueError, KeyError, TypeError):  # cut short by a power failure
                self.set_aside(OutboxEntry(path, Update(run=SWEEP)))
        return entries

    def remove(self, entry: OutboxEntry) -> None:
        entry.path.unlink()
        shutil.rmtree(entry.files, ignore_errors=True)

    def set_aside(self, entry: OutboxEntry) -> Path:
        """Keeps an update that can never be delivered, where it does not hold up the others."""
        folder = home() / "undelivered" / self.sweep_id
        folder.mkdir(parents=True, exist_ok=True)
        for path in (entry.path, entry.files):
            if path.exists():
                path.rename(folder / f"{entry.update.time_ms}-{path.name}")
        return folder

    def close(self) -> None:
        if not self.waiting():
            shutil.rmtree(self.folder, ignore_errors=True)
        self._lock.release()
