"""Keeps trials' checkpoints in a folder or at a URI, and removes them once they are of no more use."""

import contextlib
import dataclasses
import hashlib
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import parse_qs, urlsplit

from pyarrow import ArrowException, fs

from raydp.core.errors import InputError, StorageError
from raydp.core.home import home, write_atomically
from raydp.core.messages import logger
from raydp.core.plan import Listener, Plan, SweepState
from raydp.core.records import RESULTS
from raydp.core.secrets import without_passwords
from raydp.driver.checkpoint_format import Checkpoint, HistoryFile, decode, encode
from raydp.job.job import JobSpec

if TYPE_CHECKING:  # it imports MLflow, which can wait until Ray is starting
    from raydp.tracking.sweep_log import SweepLog

KEPT = 2  # for each trial, so that it can go back one further if the latest is damaged
RETRY_SECONDS = 15

_READERS = 16  # history files are many and small, and a remote store answers each one slowly


def with_short_retries(storage: str) -> str:
    """Returns `storage`, with a limit on retries if it is on Google Cloud. Arrow's own is 15 minutes for each call."""
    parts = urlsplit(storage)
    if parts.scheme not in ("gs", "gcs") or "retry_limit_seconds" in parse_qs(parts.query):
        return storage
    return f"{storage}{'&' if parts.query else '?'}retry_limit_seconds={RETRY_SECONDS}"


class Checkpoints:
    """The checkpoints of one sweep, by trial key. It is made first, so that a bad `storage` stops a job early."""

    def __init__(self, job: JobSpec, resuming: bool) -> None:
        self.sweep_id = ""  # names their folder; the driver sets it once the sweep has a run
        self._resuming, self.in_shared_storage = resuming, job.storage is not None
        self._kept: dict[str, list[tuple[str, HistoryFile]]] = {}  # by key, the checkpoints that this driver saved last
        storage = job.storage or str(home() / "checkpoints")
        self._shown = without_passwords(storage)
        try:
            if "://" in storage:
                self._files, self._root = fs.FileSystem.from_uri(with_short_retries(storage))
            else:
                self._files, self._root = fs.LocalFileSystem(), str(job.path(storage))
            self._local = isinstance(self._files, fs.LocalFileSystem)
            test_file = f"{self._root}/probe-{uuid.uuid4().hex}"
            self._write(test_file, b"raydp")
            self._files.delete_file(test_file)
        except (OSError, ArrowException) as error:
            problem = f"cannot write to {self._shown}: {without_passwords(str(error))}"
            raise (job.error("storage", problem) if job.storage else InputError(f"RAYDP_HOME: {problem}")) from None

    def save(self, key: str, checkpoint: Checkpoint) -> None:
        """Writes a checkpoint and deletes older ones. If a remote store fails, training goes on without it.

        A checkpoint's history builds on that of the one it replaces, and not on the latest. So the checkpoints that are
        kept share no file, and damage to any one file leaves one of them whole.
        """
        folder, kept = self._folder(key), self._kept.get(key, [])
        path = f"{folder}/step-{checkpoint.step:012}.ckpt"
        replaced, earlier = kept[0] if len(kept) == KEPT else (None, None)
        part = encode(dataclasses.replace(checkpoint, state=b""), earlier)
        history = HistoryFile(name=f"{hashlib.sha256(part).hexdigest()[:24]}.history", history=checkpoint.history)
        try:
            self._write(f"{folder}/{history.name}", part)
            self._write(path, encode(checkpoint, earlier))
            self._kept[key] = kept = [*kept, (path, history)][-KEPT:]
            # Listing the folder takes longer with every epoch, so that is done only to find an earlier driver's files.
            older = [replaced] if replaced else [each for each in self._paths(key, ".ckpt") if each < path][KEPT - 1 :]
            for each in set(older) - {each for each, _ in kept}:
                with contextlib.suppress(FileNotFoundError):
                    self._files.delete_file(each)
        except OSError as error:
            problem = f"Cannot write a checkpoint to {self._shown}: {error.strerror or without_passwords(str(error))}."
            if self._local:
                raise StorageError(problem) from None
            logger.warning(f"{problem} Training goes on.")

    def latest(self, key: str) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint that an earlier driver left for the trial."""
        try:
            paths = self._paths(key, ".ckpt") if self._resuming else []
            histories = self._paths(key, ".history") if paths else []
            with ThreadPoolExecutor(_READERS) as readers:
                parts = dict(zip(map(os.path.basename, histories), readers.map(self._read, histories), strict=True))
            for path in paths:
                if checkpoint := decode(self._read(path), parts.get):
                    return checkpoint
                logger.warning(f"The checkpoint {path} is damaged, so the trial goes back further.")
                self._files.delete_file(path)
        except OSError as error:
            raise StorageError(without_passwords(f"Cannot read checkpoints from {self._shown}: {error}.")) from None
        return None

    def remove(self, key: str) -> None:
        """Deletes all the checkpoints of a trial."""
        self._kept.pop(key, None)
        with contextlib.suppress(OSError):
            self._files.delete_dir(self._folder(key))
            if self._local:
                Path(self._root, self.sweep_id).rmdir()  # which fails unless that was the last trial in it

    def _folder(self, key: str) -> str:
        return f"{self._root}/{self.sweep_id}/{key}"

    def _paths(self, key: str, suffix: str) -> list[str]:
        """Returns the paths of a trial's files with that suffix. Of checkpoints, the latest comes first."""
        found = self._files.get_file_info(fs.FileSelector(self._folder(key), allow_not_found=True))
        return sorted((each.path for each in found if each.path.endswith(suffix)), reverse=True)

    def _read(self, path: str) -> bytes:
        with self._files.open_input_stream(path) as file:
            return bytes(file.read())

    def _write(self, path: str, content: bytes) -> None:
        if self._local:
            write_atomically(Path(path), content, durable=True)
        else:
            with self._files.open_output_stream(path) as file:  # an object appears whole or not at all
                file.write(content)


class CheckpointCleaner(Listener):
    """Deletes the checkpoints of finished trials. One in `storage` is kept until MLflow has the trial's result."""

    def __init__(self, checkpoints: Checkpoints, log: "SweepLog") -> None:
        self._checkpoints, self._log, self._cleaned = checkpoints, log, set[str]()

    def on_plan(self, plan: Plan, state: SweepState) -> None:
        """Deletes the checkpoints that have become needless since the last call."""
        for key in state.records.keys() - self._cleaned:
            if state.records[key].status not in RESULTS:
                continue
            if not self._checkpoints.in_shared_storage or self._log.is_delivered(key):
                self._checkpoints.remove(key)
                self._cleaned.add(key)
