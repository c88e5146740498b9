"""Gloo and NCCL, as torch.distributed process groups of our own, apart from its global default group."""

import ipaddress
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from raydp.collectives.protocol import Collective, CollectiveError, Op, Wait
from raydp.collectives.rendezvous import Rendezvous
from raydp.collectives.waiting import waiting_for_peers

_OPS = {"sum": dist.ReduceOp.SUM, "prod": dist.ReduceOp.PRODUCT, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


class StoreServer:
    """Where the ranks of a group that this process leads find each other.

    On loopback that is a folder, as torch's TCP store asks DNS for the name of every address it meets.
    Elsewhere the store listens on one address, not on all as torch would.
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
    if isinstance(rendezvous.store, str):
        store = dist.FileStore(f"{rendezvous.store}/raydp-{rendezvous.name}-{purpose}", rendezvous.size)
        store.set_timeout(rendezvous.timeout)
        return store
    return dist.PrefixStore(
        f"{rendezvous.name}/{purpose}", dist.TCPStore(*rendezvous.store, timeout=rendezvous.timeout)
    )


@waiting_for_peers()
def call_on_peers(call: Callable[[], Any], kind: type[Exception] = RuntimeError) -> Any:
    try:
        return call()
    except torch.OutOfMemoryError:
        raise
    except kind as error:
        raise CollectiveError(str(error).partition("\n")[0]) from None


class Distributed:
    """A `Collective` over a process group. `host` is a second one, where that group cannot take CPU tensors."""

    def __init__(self, group: Any, host: Collective | None = None) -> None:
        self.group = group
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._host = host

    @property
    def host(self) -> Collective:
        return self._host or self

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        self.start_allreduce(tensor, op)()

    def start_allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> Wait:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        work = call_on_peers(lambda: self.group.allreduce([real], _OPS[op]), dist.DistError)
        return lambda: call_on_peers(work.wait)

    def broadcast(self, tensor: torch.Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        raw = tensor.view(-1).view(torch.uint8)
        call_on_peers(call_on_peers(lambda: self.group.broadcast([raw], options), dist.DistError).wait)

    def close(self) -> None:
        """Drops the connections, which is also how peers learn that this rank has given up."""
        if self._host:
            self.group.abort()
            self._host.close()
        self.group = None


def gloo_group(rendezvous: Rendezvous) -> Any:
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._timeout = rendezvous.timeout
    # Left alone, Gloo resolves the host's name, which Debian maps to 127.0.1.1.
    options._devices = [backend.create_device(hostname=rendezvous.own_address)]
    return call_on_peers(lambda: backend(open_store(rendezvous, "gloo"), rendezvous.rank, rendezvous.size, options))


def nccl(rendezvous: Rendezvous, host: Collective) -> Collective:
    backend: Any = dist.ProcessGroupNCCL
    options = backend.Options(is_high_priority_stream=True)  # or buckets queue behind backward's kernels
    options._timeout = rendezvous.timeout
    return Distributed(backend(open_store(rendezvous, "nccl"), rendezvous.rank, rendezvous.size, options), host)
