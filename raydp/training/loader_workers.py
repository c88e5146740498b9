"""Holds what runs in a `DataLoader`'s worker processes, and tells what one was doing when it failed or hung."""

import contextlib
import faulthandler
import fcntl
import mmap
import os
import signal
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import Dataset

from raydp.core.errors import InputError
from raydp.training.batches import seed_for, seed_host
from raydp.workloads.loading import explain

HINT = (
    "Loader workers are forked, so they share any file handle or connection that the data set had opened. "
    "Set loader_workers=0 to rule that out."
)
IDLE, COLLATING, READING = -1, -2, -3  # in place of the index of a sample
_PID, _INDEX = 0, 1  # the columns of `WorkerWatch`'s table


class LoaderError(Exception):
    """The data set or the collate function failed. The message has the user's own traceback."""


class Loaded(NamedTuple):
    """A micro-batch or the text of an error in its place, and the seconds that a worker spent on it."""

    batch: Any
    seconds: float


class WorkerWatch:
    """Lets a replica see which sample each of its workers is loading, and where in the code it is."""

    def __init__(self, workers: int) -> None:
        self._table = np.frombuffer(mmap.mmap(-1, 16 * (workers or 1)), np.int64).reshape(-1, 2)  # shared by forks
        self._stacks = [tempfile.TemporaryFile("a+") for _ in range(workers)]  # noqa: SIM115  (closed with this object)
        self.size = workers
        self._own: int | None = None  # the worker's number, in a worker

    def start_worker(self, worker: int) -> None:
        """Prepares a worker that has just been forked."""
        _unshare_file_offsets()
        self._own, self._table[worker] = worker, (os.getpid(), IDLE)
        faulthandler.enable(self._stacks[worker], all_threads=False)
        faulthandler.register(signal.SIGUSR1, self._stacks[worker], all_threads=False)  # also works in a stuck C call

    def at(self, index: int) -> None:
        """Notes the sample that this worker is loading."""
        if self._own is not None:
            self._table[self._own, _INDEX] = index

    @property
    def pids(self) -> list[int]:
        """The process ids of the workers that have started."""
        return [pid for pid in self._table[:, _PID].tolist() if pid]

    def dump_stacks(self) -> None:
        """Has each worker write down where it is, for `report`."""
        for pid in self.pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
        time.sleep(0.3 if self.pids else 0)  # for their handlers to write

    def report(self) -> str:
        """Returns what the workers are busy with, or were when they died. It is empty if all are idle."""
        busy = [(number, index) for number, (pid, index) in enumerate(self._table.tolist()) if pid and index != IDLE]
        lines = []
        for number, index in busy:
            self._stacks[number].seek(0)
            stack = self._stacks[number].read().rpartition("(most recent call first):\n")[2]
            users = stack.partition(f'  File "{__file__}"')[0].splitlines()
            lines += [f"Loader worker {number} was at {_describe(index)}.", *reversed(users)]
        return "\n".join([*lines, HINT] if lines else [])


class MicroBatches(Dataset[Loaded]):
    """Makes one micro-batch for each request. A sample's random draws do not depend on the worker or the replica."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], watch: WorkerWatch) -> None:
        self._dataset, self._collate, self._watch = dataset, collate, watch
        self._has_started = False  # in this worker

    def __getitem__(self, request: tuple[int, list[int]]) -> Loaded:
        began = time.perf_counter()
        with _disable_current_modes():  # a check may have turned the model's random draws off
            batch = self._load(*request)
        seconds = time.perf_counter() - began if self._has_started else 0.0  # the first may open files
        self._has_started = True
        return Loaded(batch, seconds)

    def _load(self, draws: int, indices: list[int]) -> Any:
        samples = []
        try:
            for index in indices:
                self._watch.at(index)
                seed_host(seed_for(draws, index))
                samples.append(self._dataset[index])
            self._watch.at(index := COLLATING)
            batch = self._collate(samples)
        except Exception as error:  # which torch would bury under its own frames, and without the index
            batch = failure(index, error)
        self._watch.at(IDLE)
        return batch


def failure(index: int, error: Exception) -> str:
    """Returns the text of an error that came while a worker was at `index`."""
    if isinstance(error, InputError):
        return explain(error)
    return f"{_describe(index).capitalize()} failed: {explain(error)}"


def _describe(index: int) -> str:
    return {COLLATING: "the collate function", READING: "the stream"}.get(index, f"the sample with index {index}")


def _unshare_file_offsets() -> None:
    """Opens each inherited file anew, or one worker's `seek` would make another read the wrong record."""
    for descriptor, flags in _readable_files():
        with contextlib.suppress(OSError):
            own = os.open(f"/proc/self/fd/{descriptor}", flags)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)


def _readable_files() -> Iterator[tuple[int, int]]:
    """Yields the descriptor and the access mode of each regular file that is open for reading. Only Linux tells."""
    for descriptor in [int(path.name) for path in Path("/proc/self/fd").glob("*")]:
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_log = descriptor <= 2 or flags & os.O_APPEND or flags & os.O_ACCMODE == os.O_WRONLY
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and not is_log:
                yield descriptor, flags & os.O_ACCMODE
