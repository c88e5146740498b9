"""Calls all the replicas of one trial at once, and finds the rank that caused a failure or a hang."""

import contextlib
import functools
import ipaddress
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import ray
from ray.util.placement_group import PlacementGroup

from raydp.cluster.messages import ReplicaConfig, ReplicaError, Stack
from raydp.cluster.post_mortem import fatal_kernel_error
from raydp.collectives.rendezvous import Rendezvous
from raydp.core.events import RankInfo
from raydp.core.network import Network, network_of_group
from raydp.core.resources import Node
from raydp.core.spec import TrialSpec

if TYPE_CHECKING:
    from raydp.cluster.replica import Replica

T = TypeVar("T")

POLL_SECONDS = 0.25
GRACE_SECONDS = 3.0  # for the others to notice a failure and stay warm
START_SECONDS = 600.0  # for imports and downloads, when no peer shows how long they take

FailureCause = Literal["input", "workload", "memory", "lost"]
Failures = dict[int, ReplicaError | ray.exceptions.RayError]  # by rank, in the order in which they showed

FAILED_KERNEL = "That ended the process. To find the line that causes it, set accelerator=cpu."


class GroupError(Exception):
    """A replica has failed. Only the cause `lost` lies with the cluster, so only it is worth a retry."""

    def __init__(self, cause: FailureCause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Cancelled(Exception):
    """The command is ending, so a wait for replicas was abandoned."""


@dataclass(eq=False, kw_only=True)
class ReplicaHandle:
    """The driver's handle on one replica."""

    actor: Any
    reservation: PlacementGroup
    node: Node
    config: ReplicaConfig
    info: RankInfo | None = None
    store: str | tuple[str, int] = ""
    worker_id: str = ""  # by which Ray names its logs
    versions: dict[str, str] = field(default_factory=dict)
    last_group: tuple[object, str] | None = None  # the replicas and options of its last group, and that group's name
    usable: bool = True


class ReplicaGroup:
    """The replicas of one trial, in the order of their ranks. `sharing` of them run on each device."""

    def __init__(
        self, replicas: Iterable[ReplicaHandle], sharing: int, timeout: float, cancelled: threading.Event
    ) -> None:
        self.replicas, self.timeout = list(replicas), timeout
        self.contended = False
        self.sharing, self._cancelled = sharing, cancelled
        self._start_seconds = self._silence_limit = max(timeout, START_SECONDS)

    @property
    def ranks(self) -> tuple[RankInfo, ...]:
        """Where each rank runs."""
        return tuple(replica.info for replica in self.replicas if replica.info)

    @property
    def simulated(self) -> bool:
        """Whether replicas share a device, as they also do when Ray is told of more cores than a host has."""
        threads: Counter[str] = Counter()
        for info in self.ranks:
            threads[info.address] += info.threads
        on_cores = [name for name, _ in self.replicas[0].config.bundle] == ["CPU"]
        return self.sharing > 1 or (on_cores and any(threads[info.address] > info.cores for info in self.ranks))

    def fetch_rank_info(self) -> None:
        """Asks the replicas where they run, unless all of them have answered before."""
        if not all(replica.info for replica in self.replicas):
            answers = self.call(lambda replica: (*replica.rank_info(), ray.get_runtime_context().get_worker_id()))
            for handle, answer in zip(self.replicas, answers, strict=True):
                handle.info, handle.store, handle.worker_id = answer

    def load(self, spec: TrialSpec) -> None:
        """Loads the workload on every replica. None may take `timeout` longer than the first one to finish.

        A download of built-in data may take any time, as long as it moves.
        """
        for _, seconds in self._events(lambda replica: [replica.load(spec)], self._start_seconds, may_download=True):
            self._silence_limit = min(self._silence_limit, seconds + self.timeout)

    def network(self, collective: str) -> Network | None:
        """Returns the network of the group that has just used `collective`, if that is NCCL and every rank answers."""
        if collective == "nccl" and len(self.replicas) > 1:
            with contextlib.suppress(GroupError):
                return network_of_group(self.call(lambda replica: replica.network()))
        return None

    def call(self, work: "Callable[[Replica], T]") -> list[T]:
        """Runs `work` in each replica's process, and returns the results by rank. `work` is pickled to get there."""
        answers = dict(self._events(lambda replica: [work(replica)], self._start_seconds))
        return [answers[rank] for rank in range(len(self.replicas))]

    def stream(self, collective: str, work: "Callable[[Replica, Rendezvous], Iterable[T]]") -> Generator[T, None, None]:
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
        common = functools.partial(Rendezvous, name=name, collective=collective, timeout_seconds=self.timeout + 30)
        size, store = len(self.replicas), self.replicas[0].store
        peers = [common(rank=n, size=size, own_address=info.address, store=store) for n, info in enumerate(self.ranks)]
        for _, event in self._events(work, self.timeout, peers):
            yield event

    def describe_rank(self, rank: int) -> str:
        """Returns a rank with its host, such as `rank 1 on node-2`."""
        return f"rank {rank} on {self.replicas[rank].node.host}"

    def _events(
        self, work: Any, limit: float, peers: Sequence[Rendezvous] = (), may_download: bool = False
    ) -> Iterator[tuple[int, Any]]:
        """Yields each rank with what it yields. If one fails, or all are silent for `limit` seconds, it raises."""
        self._silence_limit, stored = limit, ray.put(work)  # or Ray would store a checkpoint once for each rank
        running = {each.actor.stream.remote(stored, *peers[n : n + 1]): n for n, each in enumerate(self.replicas)}
        failures: Failures = {}
        last_event_at = time.monotonic()
        try:
            while running and not (failures and time.monotonic() - last_event_at > GRACE_SECONDS):
                if self._cancelled.is_set():
                    raise Cancelled
                ready, _ = ray.wait(list(running), timeout=POLL_SECONDS)
                if ready and running[ready[0]]:  # the other ranks answer together, and a wait looks at every stream
                    ready, _ = ray.wait(list(running), num_returns=len(running), timeout=0)
                if not ready and not failures and time.monotonic() - last_event_at > self._silence_limit:
                    if not (may_download and self._is_downloading(running.values())):
                        raise self._hang_error(sorted(running.values()), self._silence_limit)
                    last_event_at = time.monotonic()
                for stream in cast(list[Any], ready):
                    rank = running[stream]
                    try:
                        event = ray.get(next(stream))
                    except StopIteration:
                        del running[stream]
                    except ray.exceptions.RayError as error:
                        del running[stream]
                        self.replicas[rank].usable = False
                        reported = failures.get(rank)  # as it may die while it cleans up after an error
                        if not isinstance(reported, ReplicaError) or reported.cause == "peer":
                            failures[rank] = error
                    else:
                        if isinstance(event, ReplicaError):
                            failures[rank] = event
                        elif not failures:
                            yield rank, event
                        else:
                            continue
                    last_event_at = time.monotonic()
            if failures:
                raise self._root_cause(failures)
        finally:
            for rank in running.values():
                self.replicas[rank].usable = False
            if running or failures:
                for replica in self.replicas:
                    replica.last_group = None

    def _is_downloading(self, ranks: Iterable[int]) -> bool:
        asked = [self.replicas[rank].actor.is_downloading.remote() for rank in ranks]
        try:
            return any(ray.get(asked, timeout=GRACE_SECONDS))
        except ray.exceptions.RayError:
            return False

    def _root_cause(self, failures: Failures) -> GroupError:
        """Returns the error that best explains `failures`. One rank's failure makes the others fail too."""
        failures = failures | self._fatal_kernel_error(failures)
        for rank, failure in sorted(failures.items()):
            if isinstance(failure, ReplicaError) and failure.cause != "peer":
                for replica in self.replicas:  # an error inside a GPU kernel spoils the process for good
                    replica.usable &= replica.config.accelerator == "cpu" or failure.cause == "memory"
                everywhere = failure.cause == "input" and list(failures.values()) == [failure] * len(self.replicas)
                where = "" if everywhere else f"{self.describe_rank(rank)}: "
                return GroupError(failure.cause, where + failure.text)
        for rank, failure in sorted(failures.items()):
            name = self.describe_rank(rank)
            if isinstance(failure, ray.exceptions.OutOfMemoryError):
                return GroupError("memory", f"{name}: Ray killed it, as the node ran out of memory.")
            if isinstance(failure, ray.exceptions.RayTaskError):
                return GroupError("workload", f"{name}: {failure}")
            if not isinstance(failure, ReplicaError):
                return GroupError("lost", f"{name} died: its process or its node is gone.")
        rank, failure = next(iter(failures.items()))
        return GroupError("lost", f"{self.describe_rank(rank)} lost its peers: {getattr(failure, 'text', failure)}")

    def _fatal_kernel_error(self, failures: Failures) -> Failures:
        """Returns the error that the first dead replica on a GPU would have reported, if that is what ended it."""
        dead = [rank for rank, failure in failures.items() if isinstance(failure, ray.exceptions.RayActorError)]
        if not dead:
            return {}
        replica = self.replicas[dead[0]]
        on_gpu = replica.config.accelerator == "cuda" and not replica.config.runs_script
        if on_gpu and (text := fatal_kernel_error(replica.node.id, replica.worker_id)):
            return {dead[0]: ReplicaError(cause="workload", text=f"{text}. {FAILED_KERNEL}")}
        return {}

    def _hang_error(self, ranks: list[int], seconds: float) -> GroupError:
        """Returns an error that names the ranks that are not waiting for others, with the first one's stack."""
        asked = {rank: self.replicas[rank].actor.stack.remote() for rank in ranks}
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=GRACE_SECONDS)
        stacks = {}
        for rank, answer in asked.items():
            try:
                stacks[rank] = ray.get(answer, timeout=0)
            except ray.exceptions.RayError:
                stacks[rank] = Stack(text="  (no stack: the process does not answer)", waiting=False)
        late = [rank for rank in ranks if not stacks[rank].waiting]
        names = ", ".join(map(self.describe_rank, late[:4])) if late else "every rank waited for the others, and"
        problem = f"{names} made no progress for {seconds:.0f} s. If it is only slow, raise timeout_seconds."
        return GroupError("lost", f"{problem}\n{stacks[(late or ranks)[0]].text}")
