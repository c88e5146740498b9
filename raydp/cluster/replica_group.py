"""The replicas of one trial: calls to all of them at once, and whose fault it is when one fails."""

import ipaddress
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import ray
from ray.util.placement_group import PlacementGroup

from raydp.cluster.messages import Assignment, ReplicaConfig, ReplicaError, Stack
from raydp.cluster.placement import Node
from raydp.collectives.rendezvous import Rendezvous
from raydp.core.records import RankInfo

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


@dataclass(eq=False)
class ReplicaHandle:
    """The driver's handle on one replica."""

    actor: Any
    reservation: PlacementGroup
    node: Node
    kind: ReplicaConfig
    seat: RankInfo | None = None
    store: str | tuple[str, int] = ""
    versions: dict[str, str] = field(default_factory=dict)
    group: tuple[object, str] | None = None  # who was in its last group, and that group's name
    usable: bool = True


class ReplicaGroup:
    def __init__(
        self, members: Sequence[ReplicaHandle], sharing: int, timeout: float, cancelled: threading.Event
    ) -> None:
        self.members, self.timeout = list(members), timeout
        self.contended = False
        self.sharing, self._cancelled = sharing, cancelled
        self._start_seconds = self._patience = max(timeout, START_SECONDS)

    @property
    def seats(self) -> tuple[RankInfo, ...]:
        return tuple(member.seat for member in self.members if member.seat)

    @property
    def simulated(self) -> bool:
        """Whether replicas share a device, as they also do when Ray is told of more cores than a host has."""
        threads: Counter[str] = Counter()
        for seat in self.seats:
            threads[seat.address] += seat.threads
        on_cores = [name for name, _ in self.members[0].kind.bundle] == ["CPU"]
        return self.sharing > 1 or (on_cores and any(threads[seat.address] > seat.cores for seat in self.seats))

    def introduce(self) -> None:
        if not all(member.seat for member in self.members):
            for member, (seat, store) in zip(self.members, self.call("introduce"), strict=True):
                member.seat, member.store = seat, store

    def load(self, assignment: Assignment) -> None:
        """Loading may take long, but no replica may take `timeout` longer than the first to finish."""
        for _, seconds in self._events("load", [(assignment,)] * len(self.members), self._start_seconds):
            self._patience = min(self._patience, seconds + self.timeout)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Each replica's one answer, with no group formed."""
        answers = dict(self._events(method, [arguments] * len(self.members), self._start_seconds))
        return [answers[rank] for rank in range(len(self.members))]

    def together(self, collective: str, method: str, *arguments: Any) -> Iterator[Any]:
        """Forms a group, or keeps the last if it is the same, and yields what rank 0 reports."""
        for seat in self.seats if len({seat.host for seat in self.seats}) > 1 else ():
            if ipaddress.ip_address(seat.address).is_loopback:
                remedy = "Pass --node-ip-address to `ray start` there."
                raise GroupError("input", f"Ray knows {seat.host} as {seat.address}, which no peer can reach. {remedy}")
        identity = [id(member) for member in self.members], collective, self.timeout
        name = uuid.uuid4().hex
        if len(self.members) > 1:
            last = self.members[0].group
            if last and last[0] == identity and all(member.group == last for member in self.members):
                name = last[1]
            for member in self.members:
                member.group = identity, name
        # The driver's timer fires first, as only it can tell which rank hangs. The collective's is a backstop.
        backstop = self.timeout + 30
        meetings = [
            Rendezvous(name, collective, rank, len(self.members), seat.address, self.members[0].store, backstop)
            for rank, seat in enumerate(self.seats)
        ]
        # Or Ray would store a checkpoint once for each rank.
        shared = [ray.put(each) if isinstance(each, bytes) else each for each in arguments]
        for _, event in self._events(method, [(each, *shared) for each in meetings], self.timeout):
            yield event

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self.members[rank].node.host}"

    def _events(self, method: str, arguments: Sequence[tuple[Any, ...]], patience: float) -> Iterator[tuple[int, Any]]:
        self._patience = patience
        calls = zip(self.members, arguments, strict=True)
        running = {member.actor.stream.remote(method, *each): rank for rank, (member, each) in enumerate(calls)}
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
                        failures[rank], self.members[rank].usable = error, False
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
                self.members[rank].usable = False
            if running or failures:
                for member in self.members:
                    member.group = None

    def _root_cause(self, failures: dict[int, ReplicaError | ray.exceptions.RayError]) -> GroupError:
        for rank, failure in sorted(failures.items()):
            if isinstance(failure, ReplicaError) and failure.cause != "peer":
                for member in self.members:  # an error inside a GPU kernel spoils the process for good
                    member.usable &= member.kind.accelerator == "cpu" or failure.cause == "memory"
                everywhere = failure.cause == "input" and list(failures.values()) == [failure] * len(self.members)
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
        asked = {rank: self.members[rank].actor.stack.remote() for rank in ranks}
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=GRACE_SECONDS)
        stacks = {}
        for rank, answer in asked.items():
            try:
                stacks[rank] = ray.get(answer, timeout=0)
            except ray.exceptions.RayError:
                stacks[rank] = Stack("  (no stack: the process does not answer)", waiting=False)
        late = [rank for rank in ranks if not stacks[rank].waiting]
        names = ", ".join(map(self.name, late[:4])) if late else "every rank waited for the others, and"
        return GroupError(
            "lost",
            f"{names} made no progress for {seconds:.0f} s. If it is only slow, raise timeout_seconds.\n"
            + stacks[(late or ranks)[0]].text,
        )
