"""Keeps one copy of a workload's large tensors on each node, although every replica has loaded its own.

The copy is a memfd that is named by a hash of its content. It is freed with the last replica that maps it. It is mapped
copy-on-write, so a replica's writes stay private.
"""

import contextlib
import hashlib
import mmap
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from filelock import FileLock
from torch.utils.data import Dataset

from raydp.core.memory import available_memory
from raydp.training.devices import return_freed_memory
from raydp.workloads.workload import Workload

MIN_BYTES = 32 * 2**20
MAX_ITEMS = 64  # a longer list holds samples, which are small


def share_on_node(workload: Workload, folder: Path) -> None:
    """Moves the large tensors in the workload's data sets to memory that the node's replicas share.

    In `folder`, the replicas record which processes hold each copy.
    """
    if not hasattr(os, "memfd_create"):
        return
    by_storage: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)
    for tensor in _tensors([workload.train, workload.test, workload.validation]):
        base = [] if tensor._base is None else [tensor._base]  # a view keeps its base alive
        by_storage[tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()] += [tensor, *base]
    for (address, size), tensors in by_storage.items():
        plain = not any(each.is_conj() or each.is_neg() or each.is_quantized or each.is_nested for each in tensors)
        if plain and size >= MIN_BYTES and not _is_mapped_from_a_file(address):
            with contextlib.suppress(OSError, MemoryError):  # the replica then keeps its own copy
                shared = _shared_copy(tensors[0].untyped_storage(), folder)
                for each in tensors:
                    each.data = each.new_empty(0).set_(shared, each.storage_offset(), each.shape, each.stride())
                return_freed_memory()


def _tensors(value: Any, depth: int = 8) -> Iterator[torch.Tensor]:
    """Yields the dense CPU tensors in nested data sets, dicts, lists and tuples."""
    if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
        yield value
    elif depth and isinstance(value, Dataset):
        yield from _tensors(vars(value), depth - 1)
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= MAX_ITEMS:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item, depth - 1)


def _is_mapped_from_a_file(address: int) -> bool:
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, _, _, _, inode, *_ = line.split()
        if address in range(*(int(end, 16) for end in span.split("-"))):
            return inode != "0"
    return False


def _shared_copy(storage: torch.UntypedStorage, folder: Path) -> torch.UntypedStorage:
    """Returns a storage with the same content that maps the node's copy, which it creates if there is none."""
    content = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data
    label = f"raydp-data-{hashlib.sha256(content).hexdigest()}"
    with FileLock(folder / f"{label}.lock"), (folder / label).open("a+") as holders:
        holders.seek(0)
        with _open_existing(holders.read().split(), label) or _create(content, label) as file:
            mapped = mmap.mmap(file.fileno(), len(content), access=mmap.ACCESS_COPY)  # which keeps the file open
        print(os.getpid(), file=holders)
    return torch.frombuffer(mapped, dtype=torch.uint8).untyped_storage()


def _open_existing(processes: list[str], label: str) -> BinaryIO | None:
    """Opens the memfd named `label` through any of `processes` that still holds it, or returns None."""
    for process in reversed(processes):
        with contextlib.suppress(OSError):  # it has ended
            for path in Path(f"/proc/{process}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if str(path.readlink()).startswith(f"/memfd:{label}"):
                        return path.open("rb")
    return None


def _create(content: memoryview, label: str) -> BinaryIO:
    """Returns a new memfd with `content`."""
    if available_memory() < 2 * len(content):  # the node briefly holds one more copy
        raise MemoryError
    file = os.fdopen(os.memfd_create(label), "r+b")
    file.write(content)
    file.flush()
    return file
