"""Builds Gloo and NCCL collectives from torch.distributed process groups, without using its global default group."""

import ipaddress
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from raydp.collectives.protocol import Collective, CollectiveError, Op, Wait
from raydp.collectives.rendezvous import Rendezvous
from raydp.collectives.waiting import SPIN_SECONDS, waiting_for_peers

_OPS = {"sum": dist.ReduceOp.SUM, "prod": dist.ReduceOp.PRODUCT, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


class StoreServer:
    """Hosts the rendezvous store for the groups in which this process is rank 0. `location` is its address.

    On loopback the store is a folder, because torch's TCP store looks up every address that it sees in DNS. Otherwise
    it is a TCP store that listens on one address, where torch by default would listen on all.
    """

    def __init__(self, address: str, folder: str) -> None:
        if ipaddress.ip_address(address).is_loopback:
            self.location: str | tuple[str, int] = folder
            return
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        self.location = address, listener.getsockname()[1]
        self._server = dist.TCPStore(
            *self.location, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )


@waiting_for_peers()
def open_store(rendezvous: Rendezvous, purpose: str) -> dist.Store:
    """Connects to the group's rendezvous store. Each `purpose` has its own set of keys."""
    if isinstance(rendezvous.store, str):
        store = dist.FileStore(f"{rendezvous.store}/raydp-{rendezvous.name}-{purpose}", rendezvous.size)
        store.set_timeout(rendezvous.timeout)
        return store
    client = dist.TCPStore(*rendezvous.store, timeout=rendezvous.timeout)
    return dist.PrefixStore(f"{rendezvous.name}/{purpose}", client)


@waiting_for_peers()
def call_on_peers(call: Callable[[], Any], peer_error: type[Exception] = RuntimeError) -> Any:
    """Returns the result of `call`, which depends on other ranks. A `peer_error` becomes a `CollectiveError`."""
    try:
        return call()
    except peer_error as error:
        if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or "ncclUnhandledCudaError" in str(error):
            raise  # the fault is on this rank's own GPU
        raise CollectiveError(str(error).partition("\n")[0]) from None


class Distributed(Collective):
    """A `Collective` over a torch process group. If that cannot take CPU tensors, `host` is a group that can."""

    def __init__(self, group: Any, host: Collective | None = None) -> None:
        self.group = group
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._host = host

    @property
    def host(self) -> Collective:
        """The same group, for tensors in host memory."""
        return self._host or self

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        """Reduces `tensor` over the ranks with `op`."""
        self.start_allreduce(tensor, op)()

    def start_allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> Wait:
        """Starts an allreduce in the background, and returns a function that waits for it."""
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        work = call_on_peers(lambda: self.group.allreduce([real], _OPS[op]), dist.DistError)
        return lambda: call_on_peers(_after_spinning(work).wait if tensor.is_cpu else work.wait)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Copies rank 0's `tensor` to the other ranks. It is sent as bytes, so any dtype works."""
        options = dist.BroadcastOptions()
        options.rootRank = 0
        raw = tensor.view(-1).view(torch.uint8)
        call_on_peers(call_on_peers(lambda: self.group.broadcast([raw], options), dist.DistError).wait)

    def close(self) -> None:
        """Closes the connections, which is also how the other ranks learn that this one has left."""
        if self._host:
            self.group.abort()
            self._host.close()
        self.group = None


def _after_spinning(work: Any) -> Any:
    """Returns `work` once it is complete, or after a short while in which the core stays awake for Gloo's threads."""
    deadline = time.monotonic() + SPIN_SECONDS
    while not work.is_completed() and time.monotonic() < deadline:
        os.sched_yield()
    return work


def gloo_group(rendezvous: Rendezvous) -> Any:
    """Joins a Gloo process group and returns it."""
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._timeout = rendezvous.timeout
    # By default Gloo resolves the host's name, which Debian maps to 127.0.1.1.
    options._devices = [backend.create_device(hostname=rendezvous.own_address)]
    return call_on_peers(lambda: backend(open_store(rendezvous, "gloo"), rendezvous.rank, rendezvous.size, options))


def nccl(rendezvous: Rendezvous, host: Collective) -> Collective:
    """Joins an NCCL process group, and returns a collective that uses `host` for CPU tensors."""
    backend: Any = dist.ProcessGroupNCCL
    options = backend.Options(is_high_priority_stream=True)  # or buckets queue behind backward's kernels
    options._timeout = rendezvous.timeout
    return Distributed(backend(open_store(rendezvous, "nccl"), rendezvous.rank, rendezvous.size, options), host)
