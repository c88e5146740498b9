"""Gets samples to the device, either by indexing tensors that stay in memory or through a `DataLoader`'s workers."""

import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure
from torch.utils.data import DataLoader, Dataset, StackDataset, Subset, TensorDataset

from raydp.training.batches import made_ahead
from raydp.training.devices import Device
from raydp.training.loader_workers import HINT, LoaderError, MicroBatches, WorkerWatch
from raydp.training.model_inputs import Pairs

Batch = tuple[Any, Any]
MIN_SHARED_MEMORY = 512 * 2**20


class BatchLoader(Protocol):
    """Loads micro-batches of one data set onto the device."""

    samples: int
    kind: str  # resident, streamed, lazy or iterable
    fingerprint: dict[str, float]  # the same on every replica that has the same data
    note: str | None
    workers: WorkerWatch
    busy_seconds: float  # that the workers, side by side, took to make the micro-batches that have been yielded

    def batches(self, order: torch.Tensor, micro_batches: Iterable[range], draws: int) -> Iterator[Batch]:
        """Yields `(inputs, targets)` of the samples `order[positions]`, for each range in `micro_batches`.

        `draws` seeds what the data set draws at random.
        """

    def may_have_label(self, label: int) -> bool:
        """Returns False if it is known that no target has this value."""

    def close(self) -> None:
        """Ends any worker processes. The loader can be used again afterwards."""


def open_loader(dataset: Any, form: Pairs, device: Device, workers: int) -> BatchLoader:
    """Returns a loader that indexes tensors if the data set consists of nothing else, or one that uses workers."""
    whole, indices = dataset, None
    while type(whole) is Subset:
        inner = torch.as_tensor(whole.indices, dtype=torch.int64)
        whole, indices = whole.dataset, inner if indices is None else inner[indices]
    tensors = None if form.own_collate else _as_tensors(whole, form)
    if tensors is None:
        return WorkerLoader(dataset, form, device, workers)
    return _TensorLoader(form.split(tensors), indices, device)


def _as_tensors(dataset: Any, form: Pairs) -> Any:
    """Returns the whole data set as nested tensors, or None if indexing it may do more than index them."""
    if isinstance(dataset, torch.Tensor):
        return dataset
    if type(dataset) is TensorDataset:
        return list(dataset.tensors)  # a list, as default_collate makes of a tuple
    if type(dataset) is StackDataset:
        members = dataset.datasets
        named = members if isinstance(members, dict) else dict(enumerate(members))
        tensors = {name: _as_tensors(member, form) for name, member in named.items()}
        if all(member is not None for member in tensors.values()):
            return tensors if isinstance(members, dict) else list(tensors.values())
    if type(dataset) is list:
        try:
            tensors = form.collate(dataset)
        except (RuntimeError, TypeError):
            return None
        return tensors if all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(tensors)) else None
    return None


class _TensorLoader:
    """A `BatchLoader` for tensors. They are kept on the device if they fit, and a micro-batch is one indexing."""

    note: str | None = None
    busy_seconds = 0.0

    def __init__(self, tensors: Batch, indices: torch.Tensor | None, device: Device) -> None:
        leaves = tree_leaves(tensors)
        self.samples = len(leaves[0] if indices is None else indices)
        resident = device.holds(sum(leaf.nbytes for leaf in leaves))
        self.kind = "resident" if resident and not device.lazy else "streamed"
        self._place = device.data_target if resident else torch.device("cpu")
        self._leaves = [leaf.detach().to(self._place) for leaf in leaves]
        self._nesting = None if all(map(torch.is_tensor, tensors)) else tree_structure(tensors)
        self._targets = self._leaves[-1] if torch.is_tensor(tensors[1]) else None
        self._indices, self._device, self.workers = indices, device, WorkerWatch(0)
        self.fingerprint = self._fingerprint(leaves)

    def _fingerprint(self, leaves: list[torch.Tensor]) -> dict[str, float]:
        """Returns a checksum of the integers in 64 samples, and a sum of their floats that depends on their order."""
        rows = torch.linspace(0, self.samples - 1, 64, dtype=torch.float64).long()
        rows = rows if self._indices is None else self._indices[rows]
        checksum, values = zlib.crc32(rows.numpy().tobytes(), self.samples), 0.0
        for sample in (leaf.detach()[rows].cpu() for leaf in leaves):
            if sample.is_floating_point() or sample.is_complex():
                magnitudes = sample.abs().double().nan_to_num(0, 0).reshape(64, sample[0].numel())
                values += float(magnitudes.sum(1).cumsum(0).sum())
            else:
                checksum = zlib.crc32(sample.numpy().tobytes(), checksum)
        return {"data": checksum, "values": values}

    def batches(self, order: torch.Tensor, micro_batches: Iterable[range], draws: int) -> Iterator[Batch]:
        order = (order if self._indices is None else self._indices[order]).to(self._place)
        for rows in made_ahead(order[positions.start : positions.stop] for positions in micro_batches):
            taken = [self._device.upload(leaf.index_select(0, rows)) for leaf in self._leaves]
            inputs, targets = self._nesting.unflatten(taken) if self._nesting else taken
            yield inputs, targets

    def may_have_label(self, label: int) -> bool:
        return self._targets is None or bool((self._targets == label).any())

    def close(self) -> None:
        pass


class _Requests:
    """A sampler whose content can be replaced, so that the same workers serve every epoch."""

    current: Iterable[tuple[int, list[int]]] = ()

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        yield from self.current


class WorkerLoader:
    """A `BatchLoader` for any map-style data set. The workers of a `DataLoader` fetch its samples ahead of time."""

    kind = "lazy"
    busy_seconds = 0.0

    def __init__(self, dataset: Any, form: Pairs, device: Device, workers: int) -> None:
        self.samples = len(dataset)
        self.fingerprint: dict[str, float] = {"data": self.samples}  # its samples may be random
        self._workers, self.note = usable_workers(workers)
        self._dataset, self.form, self.device = dataset, form, device
        self._requests, self.workers = _Requests(), WorkerWatch(0)
        self._loader: DataLoader[Any] | None = None

    def batches(self, order: torch.Tensor, micro_batches: Iterable[range], draws: int) -> Iterator[Batch]:
        """Yields the micro-batches, as `BatchLoader.batches` describes."""
        self._requests.current = ((draws, order[each.start : each.stop].tolist()) for each in micro_batches)
        if self._loader is None:
            self.workers = WorkerWatch(self._workers)
            source = MicroBatches(self._dataset, self.form.collate, self.workers)
            self._loader = data_loader(source, self.device, self.workers, range(self._workers), self._requests)
        for batch, seconds in watched(self._loader, self.workers):
            if isinstance(batch, str):
                raise LoaderError(f"{batch}\n{HINT}" if self._workers else batch)
            self.busy_seconds += seconds / self._workers if self._workers else 0
            yield self.on_device(batch)

    def on_device(self, batch: Any) -> Batch:
        """Returns the inputs and the targets of a collated batch, on the device."""
        return self.form.split(tree_map_only(torch.Tensor, self.device.upload, batch))

    def may_have_label(self, label: int) -> bool:
        """Returns True, as only reading every sample could tell."""
        return True

    def close(self) -> None:
        """Ends the workers."""
        self._loader, self.workers = None, WorkerWatch(0)


def usable_workers(wanted: int) -> tuple[int, str | None]:
    """Returns how many loader workers this machine allows, and a note if that is fewer than `wanted`."""
    if wanted and Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").total < MIN_SHARED_MEMORY:
        return 0, "/dev/shm is too small for loader workers, so nothing is prefetched. Raise --shm-size."
    return wanted, None


def data_loader(
    source: Dataset[Any], device: Device, watch: WorkerWatch, workers: range, sampler: Iterable[Any] | None = None
) -> DataLoader[Any]:
    """Returns a `DataLoader` that passes on the items of `source` as they are. `workers` are their rows in `watch`."""
    return DataLoader(
        source,
        batch_size=None,
        sampler=sampler,
        collate_fn=lambda item: item,
        num_workers=len(workers),
        worker_init_fn=lambda number: watch.start_worker(workers[number]),
        persistent_workers=bool(workers),
        multiprocessing_context="fork" if workers else None,  # users' data sets need not pickle
        pin_memory=device.data_target.type == "cuda",
        generator=torch.Generator(),
    )


def watched(loader: DataLoader[Any], watch: WorkerWatch) -> Iterator[Any]:
    """Yields the loader's items. If a worker fails, the error says what it was doing."""
    try:
        yield from loader
    except Exception as error:  # the user's errors come as values, so a worker has died or cannot send
        problem = f"A loader worker failed: {type(error).__name__}: {error}"
        raise LoaderError(f"{problem}\n{watch.report() or HINT}") from None
