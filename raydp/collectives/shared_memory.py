"""An allreduce through memory that the ranks of one Linux host share.

A tensor goes through in chunks. Each rank copies its chunk to a slot, they all meet, and each reads the slots.

- Order: ranks meet on POSIX semaphores, which the standard requires to synchronise memory on any processor.
- Reuse: two sets of slots take turns. A rank gets to write a set again only after a later meeting, which no rank
  comes to before it has read that set.
- Leaks: the memory is a memfd. It has no name to remove, and goes with the last process that holds it.
- Lost peers: each rank locks one byte of that file, and the kernel unlocks it when the rank leaves or dies.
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
from raydp.collectives.protocol import COMBINE, Collective, CollectiveError, Op, Wait
from raydp.collectives.rendezvous import Rendezvous
from raydp.collectives.waiting import waiting_for_peers
from raydp.core.errors import InputError

CHUNK_BYTES = 512 * 1024  # two of them stay in a core's cache
SPLIT_ABOVE_BYTES = 32 * 1024  # from there on it pays to meet twice, with each rank reducing one part
SPIN_SECONDS = 0.005  # waking a sleeper takes longer than a small allreduce
_SEMAPHORE_BYTES = 128  # more than a sem_t, and a cache line to itself


class SharedMemory:
    """For two ranks or more. One alone is `Solo`, whatever the collective."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        if not hasattr(os, "memfd_create"):
            raise InputError("collective: shm needs Linux. Use gloo.")
        self.rank, self.size, self._timeout = rendezvous.rank, rendezvous.size, rendezvous.timeout_seconds
        self._libc, self._turn = ctypes.CDLL(None), 0
        self._typed: dict[torch.dtype, list[Sequence[torch.Tensor]]] = {}
        header = self.size**2 * _SEMAPHORE_BYTES
        length = header + 2 * self.size * CHUNK_BYTES
        store, label = open_store(rendezvous, "shm"), f"raydp-group-{rendezvous.name}"
        if self.rank == 0:
            self._file: BinaryIO = os.fdopen(os.memfd_create(label), "r+b")
            self._file.truncate(length)
        else:
            self._file = _open_the_first_ranks(call_on_peers(lambda: store.get("path")).decode(), label)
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

    @property
    def host(self) -> Collective:
        return self

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().view(-1)
        for chunk in _chunks(flat):
            slots = self._next_slots(chunk)
            slots[self.rank].copy_(chunk)
            self._meet()
            if self.size == 2 or chunk.nbytes <= SPLIT_ABOVE_BYTES:
                _reduce(COMBINE[op], slots, chunk)
            else:
                parts = [slot.tensor_split(self.size)[self.rank] for slot in slots]
                _reduce(COMBINE[op], parts, parts[0])
                self._meet()
                chunk.copy_(slots[0])

    def start_allreduce(self, tensor: torch.Tensor) -> Wait:
        return lambda: self.allreduce(tensor)  # the rank's own core does the work, so none of it can be hidden

    def broadcast(self, tensor: torch.Tensor) -> None:
        for chunk in _chunks(tensor.detach().view(-1).view(torch.uint8)):
            slot = self._next_slots(chunk)[0]
            if self.rank == 0:
                slot.copy_(chunk)
            self._meet()
            if self.rank != 0:
                chunk.copy_(slot)

    def close(self) -> None:
        self._file.close()
        del self._slots, self._typed, self._to, self._from

    def _next_slots(self, chunk: torch.Tensor) -> Sequence[torch.Tensor]:
        if chunk.dtype not in self._typed:
            self._typed[chunk.dtype] = [each.unbind() for each in self._slots.view(chunk.dtype)]
        self._turn ^= 1
        slots = self._typed[chunk.dtype][self._turn]
        return slots if chunk.nbytes == CHUNK_BYTES else [slot[: chunk.numel()] for slot in slots]

    @waiting_for_peers()
    def _meet(self) -> None:
        for semaphore in self._to:
            self._libc.sem_post(semaphore)
        began = time.monotonic()
        for peer, semaphore in self._from.items():
            while self._libc.sem_trywait(semaphore):
                if (waited := time.monotonic() - began) < SPIN_SECONDS:
                    os.sched_yield()  # to a peer, where there are more ranks than cores
                    continue
                gone = self._has_left(peer)  # asked first: it may post and then leave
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
    """Equal for processes that see each other in /proc."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{Path('/proc/self/ns/pid').readlink()}"


def _open_the_first_ranks(place: str, label: str) -> BinaryIO:
    table, path = place.split()
    if table != _process_table():
        raise InputError("collective: shm needs all replicas on one host, and in one container. Use gloo.")
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if label in os.path.realpath(path):
            return Path(path).open("r+b")
    raise CollectiveError("rank 0 has left.")


def _chunks(flat: torch.Tensor) -> Sequence[torch.Tensor]:
    return (flat,) if flat.nbytes <= CHUNK_BYTES else flat.split(CHUNK_BYTES // flat.itemsize)


def _reduce(combine: Callable[..., torch.Tensor], terms: Sequence[torch.Tensor], result: torch.Tensor) -> None:
    """In the order of the ranks, so that all of them get the same bits."""
    combine(terms[0], terms[1], out=result)
    for term in terms[2:]:
        combine(result, term, out=result)
