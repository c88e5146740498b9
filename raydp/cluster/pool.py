"""Replicas that stay warm from trial to trial, each in a placement group on the node chosen for it."""

import heapq
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from raydp.cluster.connection import connect
from raydp.cluster.inventory import AutoscalerLimits, Inventory, find_autoscaler_limits, live_nodes
from raydp.cluster.launch import await_start, start
from raydp.cluster.messages import ReplicaConfig
from raydp.cluster.placement import Placement, place
from raydp.cluster.ray_private import available_resources_per_node
from raydp.cluster.replica_group import POLL_SECONDS, Cancelled, ReplicaGroup, ReplicaHandle
from raydp.core.messages import logger
from raydp.core.resources import ANY_NODE, Node, ResourceRequest, Resources

SETTLE_SECONDS = 1.0  # Ray's count of free resources lags behind a release
SUSPECT_SECONDS = 30.0  # Ray lists a lost node as alive for a while
BOOT_FACTOR = 3  # a new node has to boot and install PyTorch


class DevicesUnavailable(Exception):
    """The devices did not come in time."""


@contextmanager
def open_pool(address: str | None) -> Iterator["ReplicaPool"]:
    with connect(address) as private:
        pool = ReplicaPool(Inventory(AutoscalerLimits() if private else find_autoscaler_limits()))
        try:
            yield pool
        finally:
            pool.close()


class ReplicaPool:
    """Safe to use from one thread per running trial."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.cancelled = threading.Event()
        self._lock = threading.RLock()
        self._idle: list[ReplicaHandle] = []
        self._groups: list[ReplicaGroup] = []
        self._suspected: dict[str, float] = {}
        self._given_up: dict[ResourceRequest, float] = {}  # until when
        self._released_at = 0.0

    @contextmanager
    def group(self, request: ResourceRequest, timeout: float) -> Iterator[ReplicaGroup]:
        group = self._wait_for(request, timeout)
        try:
            await_start(group, self.cancelled)
            group.introduce()
            yield group
        finally:
            self._take_back(group)

    def keep_warm(self, pending: Sequence[ResourceRequest], slots: int, busy: bool) -> None:
        """Releases the idle replicas that the `pending` trials will not need, when `slots` of them run at a time.

        After the last trial it releases none, as one of them will save the best model.
        """
        if pending and slots == 1:
            self.keep_only(pending)
        elif pending or busy:
            with self._lock:
                for replica in self._idle[sum(heapq.nlargest(slots, (request.devices for request in pending))) :]:
                    self._release(replica)

    def keep_only(self, requests: Sequence[ResourceRequest]) -> None:
        """Releases the idle replicas that none of `needs` would use, so that an autoscaler can drop their nodes."""
        with self._lock:
            wanted: Counter[tuple[Node, ReplicaConfig]] = Counter()
            nodes = live_nodes()
            for request in set(requests):
                placement = place(request, nodes, warm=self._warm())
                wanted |= (
                    Counter(zip(placement.nodes, _configs(request, placement), strict=True)) if placement else Counter()
                )
            for replica in list(self._idle):
                wanted[replica.node, replica.config] -= 1
                if wanted[replica.node, replica.config] < 0:
                    self._release(replica)

    def close(self) -> None:
        self.cancelled.set()
        with self._lock:
            for replica in [*self._idle, *self._busy()]:
                self._release(replica)

    def is_contended(self, group: ReplicaGroup) -> bool:
        """Returns whether another trial or another Ray job holds a core or a device on one of the group's nodes."""
        with self._lock:
            if group.contended or time.monotonic() - self._released_at < SETTLE_SECONDS:
                return group.contended
            taken = self._taken_by_others({replica.node for replica in group.replicas})
        return any(amount > 0.49 for node in taken.values() for amount in node.values())

    def _wait_for(self, request: ResourceRequest, timeout: float) -> ReplicaGroup:
        patience = timeout * (BOOT_FACTOR if self.inventory.can_grow else 1)
        deadline = time.monotonic() + patience
        demand = granted = None
        try:
            while not self.cancelled.is_set():
                with self._lock:
                    if group := self._assemble(request, timeout):
                        self._given_up.pop(request, None)
                        return group
                    if request.only_on and not request.only_on <= {node.id for node in live_nodes()}:
                        raise DevicesUnavailable("A node has left the cluster.")
                    if self._groups:  # waiting for our own trials is not waiting for the cluster
                        deadline = time.monotonic() + patience
                    elif time.monotonic() < self._given_up.get(request, 0):  # or a long sweep would wait for days
                        raise DevicesUnavailable(
                            f"{request.describe()} did not become free for the trial before this one."
                        )
                    elif time.monotonic() > deadline:
                        self._given_up[request] = time.monotonic() + patience
                        raise DevicesUnavailable(
                            f"{request.describe()} did not become free in {patience:g} s (timeout_seconds)."
                        )
                    if demand is None and (not self._groups or self.inventory.can_grow):
                        if granted is None:
                            logger.info(f"Waiting for {request.describe()}, for up to {patience:g} s.")
                        demand = self._ask_for(request)
                        granted = demand.ready()
                    elif demand and ray.wait([granted], timeout=0)[0]:
                        remove_placement_group(demand)
                        demand, self._released_at = None, time.monotonic()
                time.sleep(POLL_SECONDS)
            raise Cancelled
        finally:
            if demand:
                remove_placement_group(demand)

    def _ask_for(self, request: ResourceRequest) -> Any:
        """A pending placement group is how an autoscaler learns of demand. Unlike a request, it ends with the job."""
        for replica in list(self._idle):
            self._release(replica)
        placement = self.inventory.place(request)
        device = request.device(placement.nodes[0] if placement else ANY_NODE)
        devices = -(-request.devices // (placement.sharing if placement else 1))
        if not request.devices_per_node:
            return placement_group([device] * devices, "PACK")
        counts = Counter(rank // request.devices_per_node for rank in range(devices)).values()
        return placement_group(
            [{name: each * count for name, each in device.items()} for count in counts], "STRICT_SPREAD"
        )

    def _assemble(self, request: ResourceRequest, timeout: float) -> ReplicaGroup | None:
        nodes = live_nodes()
        for replica in [replica for replica in self._idle if replica.node not in nodes]:
            self._release(replica)
        occupied = {replica.node.id for replica in self._busy()}
        if request.resource == "TPU":  # a mesh takes its host's chips from the first on
            nodes = [node for node in nodes if node.id not in occupied]
        avoid = occupied | {node for node, until in self._suspected.items() if time.monotonic() < until}
        free = _less({node.id: node.resources for node in nodes}, _held(self._busy()))
        placement = place(request, nodes, free, avoid, self._warm())
        if placement and None in self._match(request, placement):
            time.sleep(max(0.0, self._released_at + SETTLE_SECONDS - time.monotonic()))
            free = _less(free, self._taken_by_others(set(nodes)))
            placement = place(request, nodes, free, avoid, self._warm())
        if placement is None:
            return None
        matches = self._match(request, placement)
        self._idle = [replica for replica in self._idle if replica not in matches]
        group = ReplicaGroup([replica for replica in matches if replica], placement.sharing, timeout, self.cancelled)
        replicas = []
        for match, node, config in zip(matches, placement.nodes, _configs(request, placement), strict=True):
            if match is None:
                self._make_room(node, config, free[node.id], group.replicas)
                match = start(node, config)
                group.replicas.append(match)
            replicas.append(match)
        group.replicas = replicas
        for other in self._groups:
            if {replica.node for replica in other.replicas} & set(placement.nodes):
                group.contended = other.contended = True
        self._groups.append(group)
        return group

    def _match(self, request: ResourceRequest, placement: Placement) -> list[ReplicaHandle | None]:
        """A warm replica for each rank that has one."""
        warm = defaultdict(list)
        for replica in self._idle:
            warm[replica.node, replica.config].append(replica)
        places = zip(placement.nodes, _configs(request, placement), strict=True)
        matches = [warm[key].pop(0) if warm[key] else None for key in places]
        return [None] * len(matches) if request.resource == "TPU" and None in matches else matches

    def _make_room(
        self, node: Node, config: ReplicaConfig, free: dict[str, float], replicas: list[ReplicaHandle]
    ) -> None:
        for replica in [replica for replica in self._idle if replica.node == node]:
            left = _less({node.id: free}, _held([*replicas, *self._idle]))[node.id]
            if config.mesh or any(left.get(name, 0) < amount - 1e-6 for name, amount in config.bundle):
                self._release(replica)

    def _take_back(self, group: ReplicaGroup) -> None:
        with self._lock:
            self._groups.remove(group)
            survivors = {replica.node for replica in group.replicas if replica.usable}
            for replica in group.replicas:
                if not replica.usable and replica.node not in survivors:
                    self._suspected[replica.node.id] = time.monotonic() + SUSPECT_SECONDS
            warm = [replica for replica in group.replicas if replica.usable and replica.info]
            self._idle = [*warm, *self._idle]
            for replica in group.replicas:
                if replica not in warm:
                    self._release(replica)

    def _release(self, replica: ReplicaHandle) -> None:
        if replica in self._idle:
            self._idle.remove(replica)
        if ray.is_initialized():
            ray.kill(replica.actor)
            remove_placement_group(replica.reservation)
        self._released_at = time.monotonic()

    def _busy(self) -> list[ReplicaHandle]:
        return [replica for group in self._groups for replica in group.replicas]

    def _warm(self) -> Counter[str]:
        return Counter(replica.node.id for replica in self._idle)

    def _taken_by_others(self, nodes: set[Node]) -> dict[str, dict[str, float]]:
        available = available_resources_per_node()
        totals = {node.id: {name: node.resources.get(name, 0) for name in ("CPU", "GPU", "TPU")} for node in nodes}
        in_use = _less(totals, {node.id: available.get(node.id, node.resources) for node in nodes})
        return _less(in_use, _held([*self._idle, *self._busy()]))


def _held(replicas: Sequence[ReplicaHandle]) -> dict[str, dict[str, float]]:
    held: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for replica in replicas:
        for name, amount in replica.config.bundle:
            held[replica.node.id][name] += amount
    return held


def _less(have: Mapping[str, Resources], taken: Mapping[str, Resources]) -> dict[str, dict[str, float]]:
    return {
        node: {name: max(0.0, amount - taken.get(node, {}).get(name, 0)) for name, amount in amounts.items()}
        for node, amounts in have.items()
    }


def _configs(request: ResourceRequest, placement: Placement) -> list[ReplicaConfig]:
    sizes = Counter(placement.nodes)
    return [
        ReplicaConfig(
            accelerator=request.accelerator,
            threads=max(1, request.cpus(node) // (1 if request.resource == "CPU" else placement.sharing)),
            bundle=tuple(sorted(request.bundle(node, placement.sharing).items())),
            env=request.env,
            mesh=(local_rank, size, len(sizes)) if request.resource == "TPU" else None,
        )
        for node, size in sizes.items()
        for local_rank in range(size)
    ]
