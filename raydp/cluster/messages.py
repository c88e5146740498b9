"""Defines the values that the driver and a replica's actor exchange, other than the events of training."""

from dataclasses import dataclass
from typing import Literal

from raydp.core.settings import Accelerator


@dataclass(frozen=True, kw_only=True)
class ReplicaConfig:
    """What is fixed when a replica's process starts. Only a trial with an equal config can reuse the replica."""

    accelerator: Accelerator
    threads: int
    bundle: tuple[tuple[str, float], ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    runs_script: bool = False  # the actor starts a script's rank, and does not train by itself
    mesh: tuple[int, int, int] | None = None  # on TPUs: local rank, chips on this host, and hosts


@dataclass(frozen=True, kw_only=True)
class ReplicaError:
    """An exception raised on a replica. The cause `peer` means that it only follows from another rank's failure."""

    cause: Literal["input", "workload", "memory", "peer"]
    text: str


@dataclass(frozen=True, kw_only=True)
class Stack:
    """The stack trace of a replica's working thread, which the driver asks for when a group hangs."""

    text: str
    waiting: bool  # for its peers, so it is not the one that hangs


@dataclass(frozen=True, kw_only=True)
class NodeFacts:
    """What a replica reports about its node to `raydp doctor`."""

    interface: str | None
    shared_memory_bytes: int | None
    gpus: int  # that torch can use
    driver: str | None  # the version of the NVIDIA driver
    cuda: str | None  # the version that torch was built for
    data: tuple[str, ...]  # built-in data that needs no download


@dataclass(frozen=True, kw_only=True)
class TooLarge:
    """The first size of a benchmark that does not fit in memory."""

    bytes: int
