"""What the driver and a replica's actor say to each other, besides training's events."""

from dataclasses import dataclass
from typing import Literal

from raydp.core.settings import Accelerator


@dataclass(frozen=True, kw_only=True)
class ReplicaConfig:
    """What is fixed when a replica's process starts. A warm replica serves only trials of its kind."""

    accelerator: Accelerator
    threads: int
    bundle: tuple[tuple[str, float], ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    mesh: tuple[int, int, int] | None = None  # on TPUs: local rank, chips on this host, and hosts


@dataclass(frozen=True, kw_only=True)
class ReplicaError:
    """An exception on a replica. `peer` ones are an echo of a failure elsewhere."""

    cause: Literal["input", "workload", "memory", "peer"]
    text: str


@dataclass(frozen=True, kw_only=True)
class Stack:
    text: str
    waiting: bool  # for its peers, so it is not the one that hangs


@dataclass(frozen=True, kw_only=True)
class NodeFacts:
    interface: str | None
    shared_memory_bytes: int | None
    gpus: int  # that torch can use
    data: tuple[str, ...]  # built-in data that needs no download


@dataclass(frozen=True, kw_only=True)
class TooLarge:
    bytes: int  # the first size of a benchmark that does not fit in memory
