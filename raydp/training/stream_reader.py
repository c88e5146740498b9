"""Reads one pass over an `IterableDataset`, or over one shard of it, a step's samples at a time.

This runs in a loader worker, which starts from the data set as the workload made it.
"""

import io
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import IterableDataset, _utils

from raydp.training.batches import seed_for, seed_host
from raydp.training.loader_workers import COLLATING, IDLE, READING, WorkerWatch, failure
from raydp.training.stream_contents import fingerprint, is_cut_by_position, own_copy

SAVING_SHARE = 0.05  # of a reader's time, at most, goes into saving the stream's state
ALIVE_EVERY_SECONDS = 1.0  # while it skips ahead
_NUMPY_TYPES: list[Any] = [np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]]
_NUMPY_TYPES += [type(np.dtype(code)) for code in "?bBhHiIlLqQefd"]


class Bookmark(NamedTuple):
    """Where a reader is in its pass. A checkpoint holds these fields."""

    batches: int = 0  # that have been read
    ended: bool = False
    upcoming: list[float] | None = None  # the fingerprint of the next batch
    state: bytes | None = None  # the stream's own state dict, when it had given `state_batches` batches
    state_batches: int = 0
    strayed: bool = False  # after a restart, the stream did not give the batch that was due


class Portion(NamedTuple):
    """What one reader gives to one step."""

    samples: int
    micro_batches: list[Any]
    bookmark: Bookmark  # after these samples
    seconds: float  # that it took to read and collate them


@dataclass(frozen=True, kw_only=True)
class Request:
    """Which pass to read, from where, and what to keep of each batch."""

    seed: int
    epoch: int
    size: int  # of a batch
    cut: Callable[[int], tuple[range, ...]]  # gives this replica's micro-batches in a batch of so many samples
    collate: Callable[[list[Any]], Any]
    shard: tuple[int, int] | None = None  # the number of shards, and the index of this one
    start: Bookmark = Bookmark()  # noqa: RUF009  (it cannot change)


class _Read(NamedTuple):
    """The samples of the batch with that number, and the stream's state after it if that was saved."""

    number: int
    samples: list[Any]
    state: bytes | None


class StreamReader(IterableDataset[Portion | str | None]):
    """Yields a `Portion` for each step, the text of an error in its place, or None as a sign of life."""

    def __init__(self, dataset: Any, request: Request, watch: WorkerWatch) -> None:
        self._dataset, self._request, self._watch = dataset, request, watch
        self._doing = READING

    def __iter__(self) -> Iterator[Portion | str | None]:
        # A stream that finds itself in a worker may shuffle differently, as Hugging Face's does. Its `.skip(n)` would
        # then leave out other samples than `.take(n)` has put in the validation set.
        _utils.worker._worker_info = None
        portions = self._portions()
        while True:
            try:
                with _disable_current_modes():  # a check may have turned the model's random draws off
                    portion = next(portions)
            except StopIteration:
                return
            except Exception as error:  # which torch would bury under its own frames
                yield failure(self._doing, error)
                return
            self._watch.at(IDLE)
            yield portion

    def _portions(self) -> Iterator[Portion | None]:
        """Reads one batch ahead, so that a portion can say whether it is the last."""
        request, bookmark, current = self._request, self._request.start, None
        # A state dict may be incomplete, as Hugging Face's is with a shuffle buffer. The next batch shows that.
        for state in dict.fromkeys((bookmark.state if any(bookmark.upcoming or ()) else None, None)):
            reads, alive_at = self._reads(state, bookmark.state_batches if state else 0), time.monotonic()
            while (current := next(reads, None)) and current.number < bookmark.batches:
                if time.monotonic() - alive_at > ALIVE_EVERY_SECONDS:
                    yield None
                    alive_at = time.monotonic()
            if current and bookmark.upcoming in (None, _ends(current.samples)):
                break
        else:
            bookmark = bookmark._replace(strayed=True)
        while current:
            began, micro_batches = time.perf_counter(), []
            self._watch.at(COLLATING)
            self._doing = COLLATING
            for part in request.cut(len(current.samples)):
                seed_host(self._seed(current.number, part.start))
                micro_batches.append(request.collate(current.samples[part.start : part.stop]))
            following = next(reads, None)
            upcoming = _ends(following.samples) if following else None
            bookmark = bookmark._replace(batches=current.number + 1, ended=following is None, upcoming=upcoming)
            if current.state:
                bookmark = bookmark._replace(state=current.state, state_batches=bookmark.batches)
            yield Portion(len(current.samples), micro_batches, bookmark, time.perf_counter() - began)
            current = following

    def _reads(self, state: bytes | None, first: int) -> Iterator[_Read]:
        """Yields the batches from number `first` on, which is where `state` was saved. If it cannot be loaded, none."""
        stream, samples, due = self._open(), None, 0.0
        saves = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        if state:
            try:
                with torch.serialization.safe_globals(_NUMPY_TYPES):
                    stream.load_state_dict(torch.load(io.BytesIO(state), weights_only=True))
            except Exception:  # it holds more than plain data, which a checkpoint is not trusted with
                return
        for number in itertools.count(first):
            self._watch.at(READING)
            self._doing = READING
            seed_host(self._seed(number))
            samples = iter(stream) if samples is None else samples
            if not (batch := list(itertools.islice(samples, self._request.size))):
                return
            saved = io.BytesIO()
            if saves and (began := time.perf_counter()) >= due:
                torch.save(stream.state_dict(), saved)
                due = began + (time.perf_counter() - began) / SAVING_SHARE
            yield _Read(number, batch, saved.getvalue() or None)
            if len(batch) < self._request.size:
                return

    def _open(self) -> Any:
        """Returns the stream at the start of the pass. It is a copy, unless a forked worker reads it only once."""
        stream = self._dataset if self._watch.size and not self._request.start.state else own_copy(self._dataset)
        if self._request.shard:
            stream = stream.shard(*self._request.shard)
        if hasattr(stream, "set_epoch") and not is_cut_by_position(stream):
            stream.set_epoch(self._request.epoch)
        return stream

    def _seed(self, *key: int) -> int:
        return seed_for(self._request.seed, self._request.epoch, (self._request.shard or (1, 0))[1], *key)


def _ends(samples: list[Any]) -> list[float]:
    """Returns a batch's fingerprint. It is a list, as a loader that pins memory may turn a tuple into one."""
    return list(fingerprint([samples[0], samples[-1]]))
