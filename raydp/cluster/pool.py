"""Keeps replicas warm from trial to trial, and lends them out in groups."""

import heapq
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from raydp.cluster.connection import connect, leaving_ray
from raydp.cluster.inventory import AutoscalerLimits, Inventory, find_autoscaler_limits, live_nodes
from raydp.cluster.launch import await_start, start
from raydp.cluster.messages import ReplicaConfig
from raydp.cluster.meter import Meter
from raydp.cluster.placement import Placement, place
from raydp.cluster.ray_private import available_resources_per_node
from raydp.cluster.replica_group import POLL_SECONDS, Cancelled, ReplicaGroup, ReplicaHandle
from raydp.core.messages import logger
from raydp.core.resources import ANY_NODE, UNITS, Node, ResourceRequest, Resources

SETTLE_SECONDS = 1.0  # Ray's count of free resources lags behind a release
SUSPECT_SECONDS = 30.0  # Ray lists a lost node as alive for a while
BOOT_FACTOR = 3  # a new node has to boot and install PyTorch


class DevicesUnavailable(Exception):
    """The requested devices did not become free in time."""


@contextmanager
def open_pool(address: str | None, keep_ray: bool = False) -> Iterator["ReplicaPool"]:
    """Connects to Ray and yields a pool, whose replicas are all stopped when the block ends."""
    with connect(address, keep_ray) as private:
        pool = ReplicaPool(Inventory(AutoscalerLimits() if private else find_autoscaler_limits()))
        with leaving_ray(pool.close):
            yield pool


class ReplicaPool:
    """Starts replicas on demand and reuses them. Each running trial may use it from a thread of its own."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.cancelled, self.meter = threading.Event(), Meter()
        self._lock = threading.RLock()
        self._idle: list[ReplicaHandle] = []
        self._groups: list[ReplicaGroup] = []
        self._suspected: dict[str, float] = {}  # the nodes that may be lost, and until when to avoid them
        self._given_up: dict[ResourceRequest, float] = {}  # the requests that timed out, and until when to refuse them
        self._released_at = 0.0

    @contextmanager
    def group(self, request: ResourceRequest, timeout: float) -> Iterator[ReplicaGroup]:
        """Waits for devices and yields a group of started replicas. The healthy ones stay warm afterwards."""
        group = self._wait_for(request, timeout)
        try:
            with self.meter.holding(request.devices):
                await_start(group, self.cancelled)
                group.fetch_rank_info()
                yield group
        finally:
            self._take_back(group)

    def start_early(self, request: ResourceRequest) -> None:
        """Starts the replicas for `request` if its devices are free now, and returns while they import torch."""
        with self._lock:
            if group := self._assemble(request, timeout=0):
                self._groups.remove(group)
                self._idle = [*group.replicas, *self._idle]
                for replica in (replica for replica in group.replicas if not replica.info):
                    replica.actor.stream.remote(lambda _: ())  # an error in it comes again at the next call

    def keep_warm(self, pending: Sequence[ResourceRequest], slots: int, running: Sequence[ResourceRequest]) -> None:
        """Releases the idle replicas that the `pending` trials will not need, when `slots` of them run at a time.

        The `running` trials count too, as some may be waiting for their devices. After the last trial it releases
        none, as one of them will save the best model.
        """
        if pending and slots == 1:
            self.keep_only(pending)
        elif pending or running:
            with self._lock:
                unserved = sum(request.devices for request in running) - len(self._busy())
                upcoming = sum(heapq.nlargest(slots, (request.devices for request in pending)))
                for replica in self._idle[max(0, unserved) + upcoming :]:
                    self._release(replica)

    def keep_only(self, requests: Sequence[ResourceRequest]) -> None:
        """Releases the idle replicas that no request would use, so that an autoscaler can remove their nodes."""
        with self._lock:
            wanted: Counter[tuple[Node, ReplicaConfig]] = Counter()
            nodes = live_nodes()
            for request in set(requests):
                if placement := place(request, nodes, warm=self._warm()):
                    wanted |= Counter(_rank_configs(request, placement))
            for replica in list(self._idle):
                wanted[replica.node, replica.config] -= 1
                if wanted[replica.node, replica.config] < 0:
                    self._release(replica)

    def close(self) -> None:
        """Cancels all waiting and stops every replica, idle or busy."""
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
        return any(amount > 0.49 for resources in taken.values() for amount in resources.values())

    def _wait_for(self, request: ResourceRequest, timeout: float) -> ReplicaGroup:
        """Returns a group once the devices are free. Meanwhile it asks the autoscaler for them."""
        devices, limit = request.describe(), timeout * (BOOT_FACTOR if self.inventory.can_grow else 1)
        deadline = time.monotonic() + limit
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
                        deadline = time.monotonic() + limit
                    elif time.monotonic() < self._given_up.get(request, 0):  # or each trial would wait in turn
                        raise DevicesUnavailable(f"{devices} did not become free for the trial before this one.")
                    elif time.monotonic() > deadline:
                        self._given_up[request] = time.monotonic() + limit
                        raise DevicesUnavailable(f"{devices} did not become free in {limit:g} s (timeout_seconds).")
                    if demand is None and (not self._groups or self.inventory.can_grow):
                        if granted is None:
                            logger.info(f"Waiting for {devices}, for up to {limit:g} s.")
                        demand = self._signal_demand(request)
                        granted = demand.ready()
                    elif demand and ray.wait([granted], timeout=0)[0]:
                        remove_placement_group(demand)
                        demand, self._released_at = None, time.monotonic()
                time.sleep(POLL_SECONDS)
            raise Cancelled
        finally:
            if demand:
                remove_placement_group(demand)

    def _signal_demand(self, request: ResourceRequest) -> Any:
        """Releases the idle replicas, and returns a pending placement group that shows the autoscaler our demand.

        Unlike a call to Ray's `request_resources`, a placement group ends with the job.
        """
        for replica in list(self._idle):
            self._release(replica)
        placement = self.inventory.place(request)
        device = request.device(placement.nodes[0] if placement else ANY_NODE)
        devices = -(-request.devices // (placement.sharing if placement else 1))
        if not request.devices_per_node:
            return placement_group([device] * devices, "PACK")
        counts = Counter(rank // request.devices_per_node for rank in range(devices)).values()
        bundles = [{name: amount * count for name, amount in device.items()} for count in counts]
        return placement_group(bundles, "STRICT_SPREAD")

    def _assemble(self, request: ResourceRequest, timeout: float) -> ReplicaGroup | None:
        """Returns a group of warm and newly started replicas, or None if the devices are not free now."""
        nodes = live_nodes()
        for replica in [replica for replica in self._idle if replica.node not in nodes]:
            self._release(replica)
        busy = self._busy()
        occupied = {replica.node.id for replica in busy}
        if request.resource == "TPU":  # a mesh takes its host's chips from the first on
            nodes = [node for node in nodes if node.id not in occupied]
        avoid = occupied | {node for node, until in self._suspected.items() if time.monotonic() < until}
        free = {node.id: _minus(node.resources, _reserved(node, busy)) for node in nodes}
        placement = place(request, nodes, free, avoid, self._warm())
        if placement and None in self._match(request, placement):
            time.sleep(max(0.0, self._released_at + SETTLE_SECONDS - time.monotonic()))
            free = {node_id: _minus(free[node_id], taken) for node_id, taken in self._taken_by_others(nodes).items()}
            placement = place(request, nodes, free, avoid, self._warm())
        if placement is None:
            return None
        replicas = self._match(request, placement)
        self._idle = [replica for replica in self._idle if replica not in replicas]
        for rank, (node, config) in enumerate(_rank_configs(request, placement)):
            if replicas[rank] is None:
                self._make_room(node, config, _minus(free[node.id], _reserved(node, filter(None, replicas))))
                replicas[rank] = start(node, config)
        group = ReplicaGroup(filter(None, replicas), placement.sharing, timeout, self.cancelled)
        for other in self._groups:
            if {replica.node for replica in other.replicas} & set(placement.nodes):
                group.contended = other.contended = True
        self._groups.append(group)
        return group

    def _match(self, request: ResourceRequest, placement: Placement) -> list[ReplicaHandle | None]:
        """Returns a warm replica for each rank, or None where there is none. A TPU mesh is reused only whole."""
        warm = defaultdict(list)
        for replica in self._idle:
            warm[replica.node, replica.config].append(replica)
        matches = [warm[key].pop(0) if warm[key] else None for key in _rank_configs(request, placement)]
        return [None] * len(matches) if request.resource == "TPU" and None in matches else matches

    def _make_room(self, node: Node, config: ReplicaConfig, free: Resources) -> None:
        """Releases idle replicas on `node` until a new one fits. `free` includes what the idle ones reserve."""
        for replica in [replica for replica in self._idle if replica.node == node]:
            left = _minus(free, _reserved(node, self._idle))
            if config.mesh or any(left.get(name, 0) < amount - 1e-6 for name, amount in config.bundle):
                self._release(replica)

    def _take_back(self, group: ReplicaGroup) -> None:
        """Keeps the group's healthy replicas warm. A node that lost all of its replicas is avoided for a while."""
        with self._lock:
            self._groups.remove(group)
            survivors = {replica.node for replica in group.replicas if replica.usable}
            warm = [replica for replica in group.replicas if replica.usable and replica.info]
            self._idle = [*warm, *self._idle]
            for replica in group.replicas:
                if replica.node not in survivors:
                    self._suspected[replica.node.id] = time.monotonic() + SUSPECT_SECONDS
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
        """Returns the number of idle replicas on each node."""
        return Counter(replica.node.id for replica in self._idle)

    def _taken_by_others(self, nodes: Iterable[Node]) -> dict[str, Resources]:
        """Returns the cores and devices that other Ray jobs hold, by node id."""
        available, ours, taken = available_resources_per_node(), [*self._idle, *self._busy()], {}
        for node in nodes:
            in_use = _minus(node.devices, available.get(node.id, node.resources))
            taken[node.id] = _minus(in_use, _reserved(node, ours))
        return taken


def _reserved(node: Node, replicas: Iterable[ReplicaHandle]) -> Resources:
    """Returns the resources that `replicas` reserve on `node`."""
    bundles = [dict(replica.config.bundle) for replica in replicas if replica.node.id == node.id]
    return {name: sum(bundle.get(name, 0) for bundle in bundles) for name in UNITS}


def _minus(have: Resources, taken: Resources) -> Resources:
    return {name: max(0.0, amount - taken.get(name, 0)) for name, amount in have.items()}


def _rank_configs(request: ResourceRequest, placement: Placement) -> list[tuple[Node, ReplicaConfig]]:
    """Returns the node and the config of each rank. A warm replica can be reused if it has both."""
    return list(zip(placement.nodes, _configs(request, placement), strict=True))


def _configs(request: ResourceRequest, placement: Placement) -> list[ReplicaConfig]:
    """Returns the config of each rank."""
    sizes = Counter(placement.nodes)
    return [
        ReplicaConfig(
            accelerator=request.accelerator,
            threads=max(1, request.cpus(node) // (1 if request.resource == "CPU" else placement.sharing)),
            bundle=tuple(sorted(request.bundle(node, placement.sharing).items())),
            env=request.env,
            runs_script=request.runs_script,
            mesh=(local_rank, size, len(sizes)) if request.resource == "TPU" else None,
        )
        for node, size in sizes.items()
        for local_rank in range(size)
    ]
