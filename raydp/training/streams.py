"""Feeds a trial from an `IterableDataset`.

By default every replica reads the whole stream and keeps its own part of each batch, so a step is the same on any
number of devices. With `shard_stream`, each loader worker reads a shard of its own.
"""

import dataclasses
import io
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from raydp.collectives.protocol import Collective, gather, gather_objects
from raydp.core.errors import InputError
from raydp.core.settings import Settings
from raydp.training.batches import BatchSampler, LocalBatch, MicroBatch, seed_for
from raydp.training.data import WorkerLoader, data_loader, usable_workers, watched
from raydp.training.devices import Device
from raydp.training.loader_workers import HINT, LoaderError, WorkerWatch
from raydp.training.model_inputs import Pairs
from raydp.training.stream_contents import fingerprint, is_cut_by_position
from raydp.training.stream_reader import Bookmark, Portion, Request, StreamReader
from raydp.training.timer import Lap

if TYPE_CHECKING:
    from raydp.training.loaded_workload import LoadedWorkload

HEAD_SAMPLES = 256


def read_head(dataset: Any, device: Device, workers: int) -> list[Any]:
    """Returns the first samples of a stream. A worker reads them, so that the data set itself stays untouched."""
    import cloudpickle  # here, so that the rest of the training loop needs torch alone

    def packed(samples: list[Any]) -> bytes:
        torch.save(samples, content := io.BytesIO(), pickle_module=cloudpickle)  # or each tensor takes a descriptor
        return content.getvalue()

    request = Request(seed=0, epoch=0, size=HEAD_SAMPLES, cut=lambda size: (range(size),), collate=packed)
    watch = WorkerWatch(min(1, usable_workers(workers)[0]))
    if not (portion := next(_read(dataset, request, device, watch, 0), None)):
        raise InputError("Workload: train has no samples.")
    return list(torch.load(io.BytesIO(portion.micro_batches[0]), weights_only=False))


def _read(dataset: Any, request: Request, device: Device, watch: WorkerWatch, worker: int) -> Iterator[Portion | None]:
    """Yields what a `StreamReader` does. Each has a `DataLoader` of its own, so that its turn can be chosen."""
    workers = range(worker, worker + 1) if watch.size else range(0)
    for item in watched(data_loader(StreamReader(dataset, request, watch), device, watch, workers), watch):
        if isinstance(item, str):
            raise LoaderError(f"{item}\n{HINT}" if workers else item)
        yield item


class StreamLoader(WorkerLoader):
    """The `BatchLoader` of a stream. As a loader it has only the stream's head, which is what the checks run on."""

    kind = "iterable"

    def __init__(self, dataset: Any, head: list[Any], form: Pairs, device: Device, workers: int) -> None:
        super().__init__(head, form, device, workers=0)
        self.stream, (self.most_workers, self.note) = dataset, usable_workers(workers)
        ordered = (position * fingerprint(sample)[1] for position, sample in enumerate(head, 1))
        self.fingerprint = {"data": fingerprint(head)[0], "values": sum(ordered)}


def check_stream_settings(settings: Settings, stream: Any | None) -> None:
    """Raises `InputError` if a setting does not suit the kind of training data. `stream` is None for a data set."""
    if stream is None:
        if settings.shard_stream:
            raise InputError("shard_stream: train is not an IterableDataset. Remove it.")
        return
    remedies = {"warmup_epochs": "warmup_steps", "evals_per_epoch": "eval_steps", "train_samples": "samples"}
    if not isinstance(settings.epochs, int):
        remedies["epochs"] = "steps or samples"
    for name in settings.changed(remedies):
        raise InputError(f"{name}: needs the size of the data, which a stream does not tell. Set {remedies[name]}.")
    if not settings.shard_stream:
        return
    if not hasattr(stream, "shard"):
        raise InputError("shard_stream: train needs a method shard(num_shards, index), which returns one shard of it.")
    if is_cut_by_position(stream):
        raise InputError(
            "shard_stream: the shards of a stream with .take or .skip have other samples than the whole, which may be "
            "held-out ones. Split the data by its files, and limit the training with steps or samples."
        )
    if (shards := getattr(stream, "num_shards", settings.devices)) < settings.devices:
        raise InputError(f"shard_stream: {settings.devices} devices need a shard each, and train has {shards}.")
    if settings.global_batch < settings.devices:
        raise InputError(
            f"shard_stream: a batch of {settings.global_batch} leaves a device that never reads its shard."
        )


class StreamFeed:
    """A `Feed` for a stream. When the stream ends, so does the epoch, and the next one reads it again.

    A replica whose shards have ended takes part in the steps with no samples, until all have.
    """

    def __init__(self, workload: "LoadedWorkload", sampler: BatchSampler, collective: Collective, lap: Lap) -> None:
        loader = workload.loaders["train"]
        assert isinstance(loader, StreamLoader)
        self._workload, self._loader, self._sampler, self._collective = workload, loader, sampler, collective
        self._lap = lap
        self._sharded, count = bool(workload.settings.shard_stream), 1
        if self._sharded:
            each = getattr(loader.stream, "num_shards", 2**31) // collective.size
            count = int(gather(collective, [max(1, min(loader.most_workers, each))]).min())  # nodes may differ
        self._step, self._epoch, self.samples = 0, 0, 0
        self.notes: tuple[str, ...] = ()
        self._bookmarks = [Bookmark()] * count
        self._readers: list[Iterator[Portion | None]] = []

    def local_batches(self, steps: range) -> Iterator[tuple[LocalBatch, Iterator[MicroBatch]]]:
        """Yields this replica's part of each of `steps`. They must come after those of any earlier call."""
        while self._step < steps.stop:
            self._lap("other")
            local, batches = self._next()
            self._lap("data")
            if local.step >= steps.start:
                seeds = (seed_for(self._workload.settings.seed, local.step, each.start) for each in local.micro_batches)
                wanted, loaded = zip(local.micro_batches, seeds, strict=True), map(self._loader.on_device, batches)
                yield local, self._workload.prepared(wanted, loaded, augment=True, lap=self._lap, loading_draws=False)

    def catch_up(self) -> Iterator[None]:
        """Brings the readers to where the checkpoint was made, and yields now and then as a sign of life."""
        strayed = False
        for index, reader in enumerate(self._open()):
            for portion in reader:
                if portion:
                    self._readers[index] = itertools.chain([portion], reader)
                    strayed |= portion.bookmark.strayed
                    break
                yield None
        if gather(self._collective, [strayed]).any():
            self.notes = ("After a restart the stream gave other samples, so some were repeated or lost. Seed it.",)

    def state(self) -> dict[str, Any]:
        """Returns where every rank's readers are. Every rank must call this."""
        own = [tuple(bookmark) for bookmark in self._bookmarks]
        bookmarks = gather_objects(self._collective, own) if self._sharded else [own]
        return {"step": self._step, "epoch": self._epoch, "samples": self.samples, "bookmarks": bookmarks}

    def load_state(self, state: dict[str, Any]) -> None:
        """Restores what `state` returned."""
        self._step, self._epoch, self.samples = state["step"], state["epoch"], state["samples"]
        self._bookmarks = [
            Bookmark(*each) for each in state["bookmarks"][self._collective.rank if self._sharded else 0]
        ]

    def close(self) -> None:
        """Ends the readers' workers."""
        self._readers = []

    def _open(self) -> list[Iterator[Portion | None]]:
        """Returns the readers of this epoch, and starts them if they have not been."""
        if not self._readers:
            loader, count = self._loader, len(self._bookmarks)
            loader.workers = WorkerWatch(count if loader.most_workers else 0)
            self._readers = [
                iter(()) if mark.ended else _read(loader.stream, self._request(n), loader.device, loader.workers, n)
                for n, mark in enumerate(self._bookmarks)
            ]
        return self._readers

    def _request(self, reader: int) -> Request:
        rank, size, count = self._collective.rank, self._collective.size, len(self._bookmarks)
        sampler = self._sampler
        if self._sharded:  # a reader's batch is then the replica's part alone
            own = sum(map(len, sampler.local_batch(0).micro_batches))
            sampler = dataclasses.replace(sampler, batch_size=own, rank=0, size=1)
        return Request(
            seed=self._workload.settings.seed,
            epoch=self._epoch,
            size=sampler.batch_size,
            cut=sampler.cut,
            collate=self._loader.form.collate,
            shard=(size * count, reader * size + rank) if self._sharded else None,
            start=self._bookmarks[reader],
        )

    def _next_portion(self) -> Portion | None:
        """Returns the next portion of the reader that is furthest behind, or None if they have all ended."""
        readers = self._open()
        for index in sorted(range(len(readers)), key=lambda index: self._bookmarks[index].batches):
            portion = None if self._bookmarks[index].ended else next(filter(None, readers[index]), None)
            self._bookmarks[index] = portion.bookmark if portion else self._bookmarks[index]._replace(ended=True)
            if portion:
                first = portion.bookmark.batches == 1  # for which the stream may have opened its files
                self._loader.busy_seconds += (
                    0 if first or not self._loader.most_workers else portion.seconds / len(readers)
                )
                return portion
        return None

    def _next(self) -> tuple[LocalBatch, list[Any]]:
        """Returns the next step, and this replica's collated micro-batches for it."""
        portion = self._next_portion()
        samples, ended = portion.samples if portion else 0, all(each.ended for each in self._bookmarks)
        if self._sharded:
            counts, ends = gather(self._collective, [samples, ended]).long().T.tolist()
            offset, own, samples, ended = sum(counts[: self._collective.rank]), samples, sum(counts), all(ends)
            parts = dataclasses.replace(self._sampler, rank=0, size=1).cut(own)
            parts = tuple(range(offset + each.start, offset + each.stop) for each in parts)
        else:
            parts = self._sampler.cut(samples)
        if not samples:
            raise InputError(f"Workload: train has no samples in epoch {self._epoch + 1}. Let __iter__ start it anew.")
        local = LocalBatch(
            step=self._step,
            global_batch=range(samples),
            micro_batches=parts,
            ends_epoch=self._epoch + 1 if ended else 0,
        )
        self._step, self.samples = self._step + 1, self.samples + samples
        if ended:
            self._epoch, self._bookmarks, self._readers = self._epoch + 1, [Bookmark()] * len(self._bookmarks), []
        return local, portion.micro_batches if portion else []
