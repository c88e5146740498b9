"""Replicas that stay warm from trial to trial, each in a placement group on the node chosen for it."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import placement_group, remove_placement_group

from raydp.cluster.connection import connect
from raydp.cluster.inventory import AutoscalerLimits, Inventory, find_autoscaler_limits, live_nodes
from raydp.cluster.launch import await_start, start
from raydp.cluster.messages import ReplicaConfig
from raydp.cluster.placement import Layout, Node, ResourceRequest, Resources, place
from raydp.cluster.replica_group import POLL_SECONDS, Cancelled, ReplicaGroup, ReplicaHandle

SETTLE_SECONDS = 1.0  # Ray's count of free resources lags behind a release
SUSPECT_SECONDS = 30.0  # Ray lists a lost node as alive for a while
BOOT_FACTOR = 3  # a new node has to boot and install PyTorch


class DevicesUnavailable(Exception):
    """The devices did not come in time."""


@contextmanager
def open_pool(address: str | None, tell: Callable[[str], None]) -> Iterator["ReplicaPool"]:
    with connect(address) as private:
        pool = ReplicaPool(Inventory(AutoscalerLimits() if private else find_autoscaler_limits()), tell)
        try:
            yield pool
        finally:
            pool.close()


class ReplicaPool:
    """Safe to use from one thread per running trial."""

    def __init__(self, inventory: Inventory, tell: Callable[[str], None]) -> None:
        self.inventory, self._tell = inventory, tell
        self.cancelled = threading.Event()
        self._lock = threading.RLock()
        self._idle: list[ReplicaHandle] = []
        self._teams: list[ReplicaGroup] = []
        self._suspected: dict[str, float] = {}
        self._given_up: dict[ResourceRequest, float] = {}  # until when
        self._released_at = 0.0

    @contextmanager
    def team(self, need: ResourceRequest, timeout: float) -> Iterator[ReplicaGroup]:
        team = self._wait_for(need, timeout)
        try:
            await_start(team, self.cancelled)
            team.introduce()
            yield team
        finally:
            self._take_back(team)

    def keep_only(self, needs: Sequence[ResourceRequest]) -> None:
        """Releases the idle replicas that none of `needs` would use, so that an autoscaler can drop their nodes."""
        with self._lock:
            wanted: Counter[tuple[Node, ReplicaConfig]] = Counter()
            nodes = live_nodes()
            for need in set(needs):
                layout = place(need, nodes, warm=self._warm())
                wanted |= Counter(zip(layout.nodes, _kinds(need, layout), strict=True)) if layout else Counter()
            for member in list(self._idle):
                wanted[member.node, member.kind] -= 1
                if wanted[member.node, member.kind] < 0:
                    self._release(member)

    def keep_at_most(self, idle: int) -> None:
        with self._lock:
            for member in self._idle[idle:]:
                self._release(member)

    def close(self) -> None:
        self.cancelled.set()
        with self._lock:
            for member in [*self._idle, *self._busy()]:
                self._release(member)

    def shares_nodes_with_others(self, team: ReplicaGroup) -> bool:
        """Whether another Ray job holds a core or a device on one of the team's nodes."""
        with self._lock:
            if time.monotonic() - self._released_at < SETTLE_SECONDS:
                return False
            taken = self._taken_by_others({member.node for member in team.members})
        return any(amount > 0.49 for node in taken.values() for amount in node.values())

    def _wait_for(self, need: ResourceRequest, timeout: float) -> ReplicaGroup:
        patience = timeout * (BOOT_FACTOR if self.inventory.can_grow else 1)
        deadline = time.monotonic() + patience
        demand = granted = None
        try:
            while not self.cancelled.is_set():
                with self._lock:
                    if team := self._assemble(need, timeout):
                        self._given_up.pop(need, None)
                        return team
                    if need.only_on and not need.only_on <= {node.id for node in live_nodes()}:
                        raise DevicesUnavailable("A node has left the cluster.")
                    if self._teams:  # waiting for our own trials is not waiting for the cluster
                        deadline = time.monotonic() + patience
                    elif time.monotonic() < self._given_up.get(need, 0):  # or a long sweep would wait for days
                        raise DevicesUnavailable(
                            f"{need.describe()} did not become free for the trial before this one."
                        )
                    elif time.monotonic() > deadline:
                        self._given_up[need] = time.monotonic() + patience
                        raise DevicesUnavailable(
                            f"{need.describe()} did not become free in {patience:g} s (timeout_seconds)."
                        )
                    if demand is None and (not self._teams or self.inventory.can_grow):
                        if granted is None:
                            self._tell(f"Waiting for {need.describe()}, for up to {patience:g} s.")
                        demand = self._ask_for(need)
                        granted = demand.ready()
                    elif demand and ray.wait([granted], timeout=0)[0]:
                        remove_placement_group(demand)
                        demand, self._released_at = None, time.monotonic()
                time.sleep(POLL_SECONDS)
            raise Cancelled
        finally:
            if demand:
                remove_placement_group(demand)

    def _ask_for(self, need: ResourceRequest) -> Any:
        """A pending placement group is how an autoscaler learns of demand. Unlike a request, it ends with the job."""
        for member in list(self._idle):
            self._release(member)
        layout = place(need, self.inventory.nodes)
        device = need.device(layout.nodes[0] if layout else Node("", "", {}))
        devices = -(-need.devices // (layout.sharing if layout else 1))
        if not need.devices_per_node:
            return placement_group([device] * devices, "PACK")
        counts = Counter(rank // need.devices_per_node for rank in range(devices)).values()
        return placement_group(
            [{name: each * count for name, each in device.items()} for count in counts], "STRICT_SPREAD"
        )

    def _assemble(self, need: ResourceRequest, timeout: float) -> ReplicaGroup | None:
        nodes = live_nodes()
        for member in [member for member in self._idle if member.node not in nodes]:
            self._release(member)
        occupied = {member.node.id for member in self._busy()}
        if need.resource == "TPU":  # a mesh takes its host's chips from the first on
            nodes = [node for node in nodes if node.id not in occupied]
        avoid = occupied | {node for node, until in self._suspected.items() if time.monotonic() < until}
        free = _less({node.id: node.resources for node in nodes}, _held(self._busy()))
        layout = place(need, nodes, free, avoid, self._warm())
        if layout and None in self._match(need, layout):
            time.sleep(max(0.0, self._released_at + SETTLE_SECONDS - time.monotonic()))
            free = _less(free, self._taken_by_others(set(nodes)))
            layout = place(need, nodes, free, avoid, self._warm())
        if layout is None:
            return None
        matches = self._match(need, layout)
        self._idle = [member for member in self._idle if member not in matches]
        team = ReplicaGroup([member for member in matches if member], layout.sharing, timeout, self.cancelled)
        members = []
        for match, node, kind in zip(matches, layout.nodes, _kinds(need, layout), strict=True):
            if match is None:
                self._make_room(node, kind, free[node.id], team.members)
                match = start(node, kind)
                team.members.append(match)
            members.append(match)
        team.members = members
        for other in self._teams:
            if {member.node for member in other.members} & set(layout.nodes):
                team.contended = other.contended = True
        self._teams.append(team)
        return team

    def _match(self, need: ResourceRequest, layout: Layout) -> list[ReplicaHandle | None]:
        """A warm replica for each rank that has one."""
        warm = defaultdict(list)
        for member in self._idle:
            warm[member.node, member.kind].append(member)
        places = zip(layout.nodes, _kinds(need, layout), strict=True)
        matches = [warm[key].pop(0) if warm[key] else None for key in places]
        return [None] * len(matches) if need.resource == "TPU" and None in matches else matches

    def _make_room(self, node: Node, kind: ReplicaConfig, free: dict[str, float], members: list[ReplicaHandle]) -> None:
        for member in [member for member in self._idle if member.node == node]:
            left = _less({node.id: free}, _held([*members, *self._idle]))[node.id]
            if kind.mesh or any(left.get(name, 0) < amount - 1e-6 for name, amount in kind.bundle):
                self._release(member)

    def _take_back(self, team: ReplicaGroup) -> None:
        with self._lock:
            self._teams.remove(team)
            survivors = {member.node for member in team.members if member.usable}
            for member in team.members:
                if not member.usable and member.node not in survivors:
                    self._suspected[member.node.id] = time.monotonic() + SUSPECT_SECONDS
            warm = [member for member in team.members if member.usable and member.seat]
            self._idle = [*warm, *self._idle]
            for member in team.members:
                if member not in warm:
                    self._release(member)

    def _release(self, member: ReplicaHandle) -> None:
        if member in self._idle:
            self._idle.remove(member)
        if ray.is_initialized():
            ray.kill(member.actor)
            remove_placement_group(member.reservation)
        self._released_at = time.monotonic()

    def _busy(self) -> list[ReplicaHandle]:
        return [member for team in self._teams for member in team.members]

    def _warm(self) -> Counter[str]:
        return Counter(member.node.id for member in self._idle)

    def _taken_by_others(self, nodes: set[Node]) -> dict[str, dict[str, float]]:
        available = available_resources_per_node()
        totals = {node.id: {name: node.resources.get(name, 0) for name in ("CPU", "GPU", "TPU")} for node in nodes}
        in_use = _less(totals, {node.id: available.get(node.id, node.resources) for node in nodes})
        return _less(in_use, _held([*self._idle, *self._busy()]))


def _held(members: Sequence[ReplicaHandle]) -> dict[str, dict[str, float]]:
    held: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for member in members:
        for name, amount in member.kind.bundle:
            held[member.node.id][name] += amount
    return held


def _less(have: Mapping[str, Resources], taken: Mapping[str, Resources]) -> dict[str, dict[str, float]]:
    return {
        node: {name: max(0.0, amount - taken.get(node, {}).get(name, 0)) for name, amount in amounts.items()}
        for node, amounts in have.items()
    }


def _kinds(need: ResourceRequest, layout: Layout) -> list[ReplicaConfig]:
    sizes = Counter(layout.nodes)
    return [
        ReplicaConfig(
            need.accelerator,
            max(1, need.cpus(node) // (1 if need.resource == "CPU" else layout.sharing)),
            tuple(sorted(need.bundle(node, layout.sharing).items())),
            need.env,
            (local_rank, size, len(sizes)) if need.resource == "TPU" else None,
        )
        for node, size in sizes.items()
        for local_rank in range(size)
    ]
