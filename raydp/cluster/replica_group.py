"""The replicas of one trial: calls to all of them at once, and whose fault it is when one fails."""

import functools
import ipaddress
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import ray
from ray.util.placement_group import PlacementGroup

from raydp.cluster.messages import ReplicaConfig, ReplicaError, Stack
from raydp.collectives.rendezvous import Rendezvous
from raydp.core.events import RankInfo
from raydp.core.resources import Node
from raydp.core.spec import TrialSpec

if TYPE_CHECKING:
    from raydp.cluster.replica import Replica

T = TypeVar("T")

POLL_SECONDS = 0.25
GRACE_SECONDS = 3.0  # for the others to notice a failure and stay warm
START_SECONDS = 600.0  # for imports and downloads, when no peer shows how long they take

FailureCause = Literal["input", "workload", "memory", "lost"]


class GroupError(Exception):
    """Only `lost` is the cluster's doing, and worth another try."""

    def __init__(self, cause: FailureCause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Cancelled(Exception):
    """The command is ending."""


@dataclass(eq=False, kw_only=True)
class ReplicaHandle:
    """The driver's handle on one replica."""

    actor: Any
    reservation: PlacementGroup
    node: Node
    config: ReplicaConfig
    info: RankInfo | None = None
    store: str | tuple[str, int] = ""
    versions: dict[str, str] = field(default_factory=dict)
    last_group: tuple[object, str] | None = None  # who was in its last group, and that group's name
    usable: bool = True


class ReplicaGroup:
    def __init__(
        self, replicas: Sequence[ReplicaHandle], sharing: int, timeout: float, cancelled: threading.Event
    ) -> None:
        self.replicas, self.timeout = list(replicas), timeout
        self.contended = False
        self.sharing, self._cancelled = sharing, cancelled
        self._start_seconds = self._patience = max(timeout, START_SECONDS)

    @property
    def ranks(self) -> tuple[RankInfo, ...]:
        return tuple(replica.info for replica in self.replicas if replica.info)

    @property
    def simulated(self) -> bool:
        """Whether replicas share a device, as they also do when Ray is told of more cores than a host has."""
        threads: Counter[str] = Counter()
        for info in self.ranks:
            threads[info.address] += info.threads
        on_cores = [name for name, _ in self.replicas[0].config.bundle] == ["CPU"]
        return self.sharing > 1 or (on_cores and any(threads[info.address] > info.cores for info in self.ranks))

    def introduce(self) -> None:
        if not all(replica.info for replica in self.replicas):
            for handle, answer in zip(self.replicas, self.call(lambda replica: replica.introduce()), strict=True):
                handle.info, handle.store = answer

    def load(self, spec: TrialSpec) -> None:
        """Loading may take long, but no replica may take `timeout` longer than the first to finish."""
        for _, seconds in self._events(lambda replica: [replica.load(spec)], self._start_seconds):
            self._patience = min(self._patience, seconds + self.timeout)

    def call(self, work: "Callable[[Replica], T]") -> list[T]:
        """Runs `work` in each replica's process, and returns the results by rank. `work` is pickled to get there."""
        answers = dict(self._events(lambda replica: [work(replica)], self._start_seconds))
        return [answers[rank] for rank in range(len(self.replicas))]

    def stream(self, collective: str, work: "Callable[[Replica, Rendezvous], Iterable[T]]") -> Iterator[T]:
        """Runs `work` in each replica's process, with what it needs to join the others, and yields what it yields.

        The process group of the last call is kept if it is of the same replicas.
        """
        for info in self.ranks if len({info.host for info in self.ranks}) > 1 else ():
            if ipaddress.ip_address(info.address).is_loopback:
                remedy = "Pass --node-ip-address to `ray start` there."
                raise GroupError("input", f"Ray knows {info.host} as {info.address}, which no peer can reach. {remedy}")
        identity = [id(replica) for replica in self.replicas], collective, self.timeout
        name = uuid.uuid4().hex
        if len(self.replicas) > 1:
            last = self.replicas[0].last_group
            if last and last[0] == identity and all(replica.last_group == last for replica in self.replicas):
                name = last[1]
            for replica in self.replicas:
                replica.last_group = identity, name
        # The driver's timer fires first, as only it can tell which rank hangs. The collective's is a backstop.
        shared = functools.partial(Rendezvous, name=name, collective=collective, timeout_seconds=self.timeout + 30)
        size, store = len(self.replicas), self.replicas[0].store
        peers = [shared(rank=n, size=size, own_address=info.address, store=store) for n, info in enumerate(self.ranks)]
        for _, event in self._events(work, self.timeout, peers):
            yield event

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self.replicas[rank].node.host}"

    def _events(self, work: Any, patience: float, peers: Sequence[Rendezvous] = ()) -> Iterator[tuple[int, Any]]:
        """Yields each rank with what it yields. If one fails, or all are silent for `patience` seconds, it raises."""
        self._patience, stored = patience, ray.put(work)  # or Ray would store a checkpoint once for each rank
        running = {each.actor.stream.remote(stored, *peers[n : n + 1]): n for n, each in enumerate(self.replicas)}
        failures: dict[int, ReplicaError | ray.exceptions.RayError] = {}
        heard_at = time.monotonic()
        try:
            while running and not (failures and time.monotonic() - heard_at > GRACE_SECONDS):
                if self._cancelled.is_set():
                    raise Cancelled
                ready, _ = ray.wait(list(running), timeout=POLL_SECONDS)
                if ready and running[ready[0]]:  # the other ranks answer together, and a wait looks at every stream
                    ready, _ = ray.wait(list(running), num_returns=len(running), timeout=0)
                if not ready and not failures and time.monotonic() - heard_at > self._patience:
                    raise self._hang(sorted(running.values()), self._patience)
                for stream in cast(list[Any], ready):
                    rank = running[stream]
                    try:
                        event = ray.get(next(stream))
                    except StopIteration:
                        del running[stream]
                    except ray.exceptions.RayError as error:
                        del running[stream]
                        failures[rank], self.replicas[rank].usable = error, False
                    else:
                        if isinstance(event, ReplicaError):
                            failures[rank] = event
                        elif not failures:
                            yield rank, event
                        else:
                            continue
                    heard_at = time.monotonic()
            if failures:
                raise self._root_cause(failures)
        finally:
            for rank in running.values():
                self.replicas[rank].usable = False
            if running or failures:
                for replica in self.replicas:
                    replica.last_group = None

    def _root_cause(self, failures: dict[int, ReplicaError | ray.exceptions.RayError]) -> GroupError:
        for rank, failure in sorted(failures.items()):
            if isinstance(failure, ReplicaError) and failure.cause != "peer":
                for replica in self.replicas:  # an error inside a GPU kernel spoils the process for good
                    replica.usable &= replica.config.accelerator == "cpu" or failure.cause == "memory"
                everywhere = failure.cause == "input" and list(failures.values()) == [failure] * len(self.replicas)
                return GroupError(failure.cause, failure.text if everywhere else f"{self.name(rank)}: {failure.text}")
        for rank, failure in sorted(failures.items()):
            if isinstance(failure, ray.exceptions.OutOfMemoryError):
                return GroupError("memory", f"{self.name(rank)}: Ray killed it, as the node ran out of memory.")
            if isinstance(failure, ray.exceptions.RayTaskError):
                return GroupError("workload", f"{self.name(rank)}: {failure}")
            if not isinstance(failure, ReplicaError):
                return GroupError("lost", f"{self.name(rank)} died: its process or its node is gone.")
        rank, failure = next(iter(failures.items()))
        return GroupError("lost", f"{self.name(rank)} lost its peers: {getattr(failure, 'text', failure)}")

    def _hang(self, ranks: list[int], seconds: float) -> GroupError:
        asked = {rank: self.replicas[rank].actor.stack.remote() for rank in ranks}
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=GRACE_SECONDS)
        stacks = {}
        for rank, answer in asked.items():
            try:
                stacks[rank] = ray.get(answer, timeout=0)
            except ray.exceptions.RayError:
                stacks[rank] = Stack(text="  (no stack: the process does not answer)", waiting=False)
        late = [rank for rank in ranks if not stacks[rank].waiting]
        names = ", ".join(map(self.name, late[:4])) if late else "every rank waited for the others, and"
        return GroupError(
            "lost",
            f"{names} made no progress for {seconds:.0f} s. If it is only slow, raise timeout_seconds.\n"
            + stacks[(late or ranks)[0]].text,
        )
