"""Keeps trials' checkpoints in a folder or at a URI, and removes them once they are of no more use."""

import contextlib
import hashlib
import json
import uuid
from dataclasses import dataclass
from pathlib import Path

from pyarrow import ArrowException, fs

from raydp.core.errors import InputError, StorageError
from raydp.core.formats import VERSIONS, from_json, to_json
from raydp.core.history import History
from raydp.core.home import home, write_atomically
from raydp.core.messages import logger
from raydp.core.plan import Listener, Plan, SweepState
from raydp.core.records import RESULTS
from raydp.core.secrets import without_passwords
from raydp.job.job import JobSpec
from raydp.tracking.sweep_log import SweepLog

KEPT = 2  # for each trial, so that it can go back one further if the latest is damaged


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """All that a trial needs to go on from `step`."""

    step: int
    history: History
    state: bytes  # the executor's own


def encode(checkpoint: Checkpoint) -> bytes:
    """Returns a checkpoint's file: a header as one line of JSON, then the history as JSON, then the state.

    The header's key `notes` holds the history's length in bytes.
    """
    history = json.dumps(to_json(checkpoint.history)).encode()
    body = history + checkpoint.state
    header = {"format": VERSIONS[History], "step": checkpoint.step, "notes": len(history)}
    digest = hashlib.sha256(json.dumps(header).encode())
    digest.update(body)
    return json.dumps(header | {"sha256": digest.hexdigest()}).encode() + b"\n" + body


def decode(content: bytes) -> Checkpoint | None:
    """Returns the checkpoint in a file, or None if the file is damaged."""
    line, _, body = content.partition(b"\n")
    try:
        header = json.loads(line)
        digest = hashlib.sha256(json.dumps({name: header[name] for name in ("format", "step", "notes")}).encode())
        digest.update(body)
        if digest.hexdigest() != header["sha256"]:
            return None
    except (ValueError, KeyError, TypeError):
        return None
    if header["format"] > VERSIONS[History]:
        raise InputError("The checkpoint was written by a newer raydp. Upgrade to resume from it.")
    history = from_json(json.loads(body[: header["notes"]]), History)
    return Checkpoint(step=header["step"], history=history, state=body[header["notes"] :])


class Checkpoints:
    """The checkpoints of one sweep, by trial key. It is made first, so that a bad `storage` stops a job early."""

    def __init__(self, job: JobSpec, resuming: bool) -> None:
        self.sweep_id = ""  # names their folder; the driver sets it once the sweep has a run
        self._resuming, self.in_shared_storage = resuming, job.storage is not None
        storage = job.storage or str(home() / "checkpoints")
        self._shown = without_passwords(storage)
        try:
            if "://" in storage:
                self._files, self._root = fs.FileSystem.from_uri(storage)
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
        """Writes a checkpoint and deletes older ones. If a remote store fails, training goes on without it."""
        name = f"{self._root}/{self.sweep_id}/{key}/step-{checkpoint.step:012}.ckpt"
        try:
            self._write(name, encode(checkpoint))
            earlier = [path for path in self._paths(key) if path < name]
            for path in earlier[KEPT - 1 :]:
                self._files.delete_file(path)
        except OSError as error:
            problem = f"Cannot write a checkpoint to {self._shown}: {error.strerror or without_passwords(str(error))}."
            if self._local:
                raise StorageError(problem) from None
            logger.warning(f"{problem} Training goes on.")

    def latest(self, key: str) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint that an earlier driver left for the trial."""
        try:
            for path in self._paths(key) if self._resuming else ():
                with self._files.open_input_stream(path) as file:
                    if checkpoint := decode(file.read()):
                        return checkpoint
                logger.warning(f"The checkpoint {path} is damaged, so the trial goes back further.")
                self._files.delete_file(path)
        except OSError as error:
            raise StorageError(without_passwords(f"Cannot read checkpoints from {self._shown}: {error}.")) from None
        return None

    def remove(self, key: str) -> None:
        """Deletes all the checkpoints of a trial."""
        with contextlib.suppress(OSError):
            self._files.delete_dir(f"{self._root}/{self.sweep_id}/{key}")
            if self._local:
                Path(self._root, self.sweep_id).rmdir()  # which fails unless that was the last trial in it

    def _paths(self, key: str) -> list[str]:
        """Returns the paths of a trial's checkpoints, the latest first."""
        found = self._files.get_file_info(fs.FileSelector(f"{self._root}/{self.sweep_id}/{key}", allow_not_found=True))
        return sorted((each.path for each in found if each.path.endswith(".ckpt")), reverse=True)

    def _write(self, path: str, content: bytes) -> None:
        if self._local:
            write_atomically(Path(path), content, durable=True)
        else:
            with self._files.open_output_stream(path) as file:  # an object appears whole or not at all
                file.write(content)


class CheckpointCleaner(Listener):
    """Deletes the checkpoints of finished trials. One in `storage` is kept until MLflow has the trial's result."""

    def __init__(self, checkpoints: Checkpoints, log: SweepLog) -> None:
        self._checkpoints, self._log, self._cleaned = checkpoints, log, set[str]()

    def on_plan(self, plan: Plan, state: SweepState) -> None:
        """Deletes the checkpoints that have become needless since the last call."""
        for key in state.records.keys() - self._cleaned:
            if state.records[key].status not in RESULTS:
                continue
            if not self._checkpoints.in_shared_storage or self._log.is_delivered(key):
                self._checkpoints.remove(key)
                self._cleaned.add(key)
