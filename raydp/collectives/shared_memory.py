"""Implements a collective through memory that the ranks of one Linux host share.

A tensor is sent in chunks. Each rank copies its chunk to its slot, waits at a barrier, and then reads all the slots.

- Ordering: the barrier uses POSIX semaphores, which the standard requires to synchronise memory on any processor.
- Reuse: two sets of slots alternate. A rank writes a set again only after a later barrier, which no rank reaches
  before it has read that set.
- Leaks: the memory is a memfd. It has no name to remove, and is freed when the last process that holds it ends.
- Lost ranks: each rank locks one byte of that file, and the kernel unlocks it when the rank leaves or dies.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import torch

from raydp.collectives.distributed import call_on_peers, open_store
from raydp.collectives.protocol import COMBINE, Collective, CollectiveError, Op
from raydp.collectives.rendezvous import Rendezvous
from raydp.collectives.waiting import SPIN_SECONDS, waiting_for_peers
from raydp.core.errors import InputError

CHUNK_BYTES = 512 * 1024  # two of them stay in a core's cache
SPLIT_ABOVE_BYTES = 32 * 1024  # above this, it is faster for each rank to reduce one part, despite a second barrier
_SEMAPHORE_BYTES = 128  # more than a sem_t, and a cache line to itself


class SharedMemory(Collective):
    """A collective for two or more ranks on one host. A group of one uses `SingleProcess` instead.

    Each rank's own core does the work, so an allreduce cannot run in the background.
    """

    def __init__(self, rendezvous: Rendezvous) -> None:
        if not hasattr(os, "memfd_create"):
            raise InputError("collective: shm needs Linux. Use gloo.")
        self.rank, self.size, self._timeout = rendezvous.rank, rendezvous.size, rendezvous.timeout_seconds
        self._libc, self._turn = ctypes.CDLL(None), 0
        self._slots_by_dtype: dict[torch.dtype, list[Sequence[torch.Tensor]]] = {}
        header = self.size**2 * _SEMAPHORE_BYTES
        length = header + 2 * self.size * CHUNK_BYTES
        store, label = open_store(rendezvous, "shm"), f"raydp-group-{rendezvous.name}"
        if self.rank == 0:
            self._file: BinaryIO = os.fdopen(os.memfd_create(label), "r+b")
            self._file.truncate(length)
        else:
            self._file = _open_memory_of_rank_zero(call_on_peers(lambda: store.get("path")).decode(), label)
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self.rank)
        memory = torch.frombuffer(mmap.mmap(self._file.fileno(), length), dtype=torch.uint8)
        self._slots = memory[header:].view(2, self.size, CHUNK_BYTES)
        semaphores = [ctypes.c_void_p(memory.data_ptr() + offset) for offset in range(0, header, _SEMAPHORE_BYTES)]
        peers = [peer for peer in range(self.size) if peer != self.rank]
        self._to = [semaphores[peer * self.size + self.rank] for peer in peers]
        self._from = {peer: semaphores[self.rank * self.size + peer] for peer in peers}
        if self.rank == 0:
            if any(self._libc.sem_init(each, 1, 0) for each in semaphores):
                raise InputError("collective: shm needs semaphores that processes can share. Use gloo.")
            store.set("path", f"{_process_table()} /proc/{os.getpid()}/fd/{self._file.fileno()}")
        store.set(f"locked {self.rank}", "")
        call_on_peers(lambda: store.wait([f"locked {peer}" for peer in peers]))

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        """Reduces `tensor` over the ranks with `op`."""
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().view(-1)
        for chunk in _chunks(flat):
            slots = self._next_slots(chunk)
            slots[self.rank].copy_(chunk)
            self._barrier()
            if self.size == 2 or chunk.nbytes <= SPLIT_ABOVE_BYTES:
                _reduce(COMBINE[op], slots, chunk)
            else:
                parts = [slot.tensor_split(self.size)[self.rank] for slot in slots]
                _reduce(COMBINE[op], parts, parts[0])
                self._barrier()
                chunk.copy_(slots[0])

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Copies rank 0's `tensor` to the other ranks."""
        for chunk in _chunks(tensor.detach().view(-1).view(torch.uint8)):
            slot = self._next_slots(chunk)[0]
            if self.rank == 0:
                slot.copy_(chunk)
            self._barrier()
            if self.rank != 0:
                chunk.copy_(slot)

    def close(self) -> None:
        """Unmaps the memory and releases this rank's lock, which shows the others that it has left."""
        self._file.close()
        del self._slots, self._slots_by_dtype, self._to, self._from

    def _next_slots(self, chunk: torch.Tensor) -> Sequence[torch.Tensor]:
        """Switches to the other set of slots, and returns each rank's slot in the dtype and size of `chunk`."""
        if chunk.dtype not in self._slots_by_dtype:
            self._slots_by_dtype[chunk.dtype] = [each.unbind() for each in self._slots.view(chunk.dtype)]
        self._turn ^= 1
        slots = self._slots_by_dtype[chunk.dtype][self._turn]
        return slots if chunk.nbytes == CHUNK_BYTES else [slot[: chunk.numel()] for slot in slots]

    @waiting_for_peers()
    def _barrier(self) -> None:
        """Waits for all the other ranks, and raises if one has left or is late. It spins before it sleeps."""
        for semaphore in self._to:
            self._libc.sem_post(semaphore)
        began = time.monotonic()
        for peer, semaphore in self._from.items():
            while self._libc.sem_trywait(semaphore):
                if (waited := time.monotonic() - began) < SPIN_SECONDS:
                    os.sched_yield()  # to a peer, where there are more ranks than cores
                    continue
                gone = self._has_left(peer)  # checked first, as it may post and then leave
                if not self._libc.sem_timedwait(semaphore, (ctypes.c_long * 2)(*divmod(time.time_ns() + 10**8, 10**9))):
                    break
                if gone or waited > self._timeout:
                    raise CollectiveError(f"rank {peer} {'has left' if gone else f'is {waited:.0f} s late'}.")

    def _has_left(self, peer: int) -> bool:
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, peer)
            return True
        return False


def _process_table() -> str:
    """Returns an id that is equal for processes that see each other in /proc."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{Path('/proc/self/ns/pid').readlink()}"


def _open_memory_of_rank_zero(location: str, label: str) -> BinaryIO:
    """Opens the memfd that rank 0 made. `location` is that rank's `_process_table` and the file's path."""
    table, path = location.split()
    if table != _process_table():
        raise InputError("collective: shm needs all replicas on one host, and in one container. Use gloo.")
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if label in os.path.realpath(path):
            return Path(path).open("r+b")
    raise CollectiveError("rank 0 has left.")


def _chunks(flat: torch.Tensor) -> Sequence[torch.Tensor]:
    return (flat,) if flat.nbytes <= CHUNK_BYTES else flat.split(CHUNK_BYTES // flat.itemsize)


def _reduce(combine: Callable[..., torch.Tensor], terms: Sequence[torch.Tensor], result: torch.Tensor) -> None:
    """Combines `terms` into `result` in the order of the ranks, so that every rank gets the same bits."""
    combine(terms[0], terms[1], out=result)
    for term in terms[2:]:
        combine(result, term, out=result)
