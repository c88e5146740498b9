"""Checkpoints in a folder or at a URI. One file holds a replica's state and the driver's notes on the trial."""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pyarrow import ArrowException, fs

from raydp.core.errors import InputError, StorageError
from raydp.core.home import home, write_atomically
from raydp.core.secrets import without_passwords
from raydp.job.job import JobSpec

FORMAT = 1
KEPT = 2  # so that a damaged one has one before it


@dataclass(frozen=True)
class Checkpoint:
    step: int
    notes: bytes
    state: bytes  # what `torch.load(weights_only=True)` reads


def encode(checkpoint: Checkpoint) -> bytes:
    """A line of JSON, then the notes, then the state."""
    body = checkpoint.notes + checkpoint.state
    header = {"format": FORMAT, "step": checkpoint.step, "notes": len(checkpoint.notes)}
    digest = hashlib.sha256(json.dumps(header).encode())
    digest.update(body)
    return json.dumps(header | {"sha256": digest.hexdigest()}).encode() + b"\n" + body


def decode(content: bytes) -> Checkpoint | None:
    """None if it is damaged."""
    line, _, body = content.partition(b"\n")
    try:
        header = json.loads(line)
        digest = hashlib.sha256(json.dumps({name: header[name] for name in ("format", "step", "notes")}).encode())
        digest.update(body)
        if digest.hexdigest() != header["sha256"]:
            return None
    except (ValueError, KeyError, TypeError):
        return None
    if header["format"] > FORMAT:
        raise InputError("The checkpoint was written by a newer raydp. Upgrade to resume from it.")
    return Checkpoint(header["step"], body[: header["notes"]], body[header["notes"] :])


class Checkpoints:
    def __init__(self, job: JobSpec, tell: Callable[[str], None], resuming: bool) -> None:
        self._resuming, self.outlive_the_node = resuming, job.storage is not None
        storage = job.storage or str(home() / "checkpoints")
        self._tell, self._shown = tell, without_passwords(storage)
        try:
            if "://" in storage:
                self._files, self._root = fs.FileSystem.from_uri(storage)
            else:
                self._files, self._root = fs.LocalFileSystem(), str(job.path(storage))
            self._local = isinstance(self._files, fs.LocalFileSystem)
            probe = f"{self._root}/probe-{uuid.uuid4().hex}"
            self._write(probe, b"raydp")
            self._files.delete_file(probe)
        except (OSError, ArrowException) as error:
            problem = f"cannot write to {self._shown}: {without_passwords(str(error))}"
            raise (job.error("storage", problem) if job.storage else InputError(f"RAYDP_HOME: {problem}")) from None

    def save(self, trial: str, checkpoint: Checkpoint) -> None:
        """`trial` is the sweep's id and the trial's key, as a path."""
        name = f"{self._root}/{trial}/step-{checkpoint.step:012}.ckpt"
        try:
            self._write(name, encode(checkpoint))
            earlier = [path for path in self._paths(trial) if path < name]
            for path in earlier[KEPT - 1 :]:
                self._files.delete_file(path)
        except OSError as error:
            problem = f"Cannot write a checkpoint to {self._shown}: {error.strerror or without_passwords(str(error))}."
            if self._local:
                raise StorageError(problem) from None
            self._tell(f"{problem} Training goes on.")

    def latest(self, trial: str) -> Checkpoint | None:
        """What an earlier driver left."""
        try:
            for path in self._paths(trial) if self._resuming else ():
                with self._files.open_input_stream(path) as file:
                    if checkpoint := decode(file.read()):
                        return checkpoint
                self._tell(f"The checkpoint {path} is damaged, so the trial goes back further.")
                self._files.delete_file(path)
        except OSError as error:
            raise StorageError(
                f"Cannot read checkpoints from {self._shown}: {without_passwords(str(error))}."
            ) from None
        return None

    def remove(self, trial: str) -> None:
        with contextlib.suppress(OSError):
            self._files.delete_dir(f"{self._root}/{trial}")
            if self._local:
                Path(self._root, trial).parent.rmdir()  # the sweep's, if that was its last

    def _paths(self, trial: str) -> list[str]:
        """The latest first."""
        found = self._files.get_file_info(fs.FileSelector(f"{self._root}/{trial}", allow_not_found=True))
        return sorted((each.path for each in found if each.path.endswith(".ckpt")), reverse=True)

    def _write(self, path: str, content: bytes) -> None:
        if self._local:
            write_atomically(Path(path), content, durable=True)
        else:
            with self._files.open_output_stream(path) as file:  # an object appears whole or not at all
                file.write(content)
