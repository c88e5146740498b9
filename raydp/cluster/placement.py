"""Which nodes a trial's replicas go to. Pure functions, with no Ray in them."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from raydp.core.settings import Accelerator

Resources = Mapping[str, float]

MAX_CPUS_PER_ACCELERATOR = 8
_TOKEN_CPU = 0.01  # what a replica that shares its cores reserves
_NOUNS = {"CPU": "CPU core", "GPU": "GPU", "TPU": "TPU chip"}


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    resources: Resources = field(compare=False)

    @property
    def model(self) -> str:
        return next((name for name in self.resources if name.startswith("accelerator_type:")), "")


@dataclass(frozen=True)
class ResourceRequest:
    accelerator: Accelerator
    resource: str  # CPU, GPU or TPU
    devices: int
    cpus_per_device: int | None = None
    devices_per_node: int | None = None
    may_share: bool = False
    env: tuple[tuple[str, str], ...] = ()
    only_on: frozenset[str] | None = None  # node ids

    def cpus(self, node: Node) -> int:
        """An accelerator gets its fair part of the node's cores, for loading data."""
        if self.cpus_per_device or self.resource == "CPU":
            return self.cpus_per_device or 1
        fair = node.resources.get("CPU", 0) // max(1, node.resources.get(self.resource, 0))
        return min(int(fair), MAX_CPUS_PER_ACCELERATOR)

    def device(self, node: Node) -> dict[str, float]:
        """One whole device."""
        return {name: amount for name, amount in ({self.resource: 1} | {"CPU": self.cpus(node)}).items() if amount}

    def bundle(self, node: Node, sharing: int) -> dict[str, float]:
        """What one replica reserves, when `sharing` of them go on each device."""
        if self.resource == "CPU" and self.may_share:
            return {"CPU": _TOKEN_CPU}  # whatever `sharing` is, so that replicas stay warm when it changes
        if sharing > 1:
            return {"CPU": _TOKEN_CPU, self.resource: 10_000 // sharing / 10_000}
        return self.device(node)

    def capacity(self, node: Node, free: Resources) -> int:
        return int(min((free.get(name, 0) + 1e-6) // amount for name, amount in self.device(node).items()))

    def describe(self) -> str:
        if self.resource != "CPU":
            cores = f" with {_count(self.cpus_per_device, 'CPU')} each" if self.cpus_per_device else ""
            text = _count(self.devices, self.resource) + cores
        elif (cpus := self.cpus_per_device or 1) > 1:
            text = f"{self.devices} × {_count(cpus, 'CPU')}, each on one node"
        else:
            text = _count(self.devices, "CPU")
        if self.devices_per_node and self.devices_per_node < self.devices:
            text += f" on {-(-self.devices // self.devices_per_node)} nodes"
        return text


@dataclass(frozen=True)
class Layout:
    nodes: tuple[Node, ...]  # of each rank; a node's ranks are consecutive
    sharing: int


def place(
    need: ResourceRequest,
    nodes: Sequence[Node],
    free: Mapping[str, Resources] | None = None,
    avoid: Collection[str] = (),
    warm: Mapping[str, int] | None = None,
) -> Layout | None:
    """Packs onto the fewest nodes, of one device model where that is possible.

    Nodes to `avoid` are a last resort, and among equals those with `warm` replicas come first.
    """
    capacity = {node: need.capacity(node, node.resources if free is None else free[node.id]) for node in nodes}
    usable = [node for node in nodes if capacity[node] and (need.only_on is None or node.id in need.only_on)]
    models: Counter[str] = Counter()
    for node in usable:  # the most plentiful first, so that small and large trials get the same one
        models[node.model] += need.capacity(node, node.resources)
    groups = [*([node for node in usable if node.model == model] for model, _ in models.most_common()), usable]
    for sharing in range(1, need.devices + 1 if need.may_share and need.resource != "TPU" else 2):
        room = {node: capacity[node] * sharing for node in usable}
        for group, picky in itertools.product(groups, (True, False)):
            candidates = [node for node in group if not (picky and node.id in avoid)]
            if ranks := _fill(need, candidates, room, warm or {}):
                return Layout(ranks, sharing)
    return None


def _fill(
    need: ResourceRequest, nodes: list[Node], room: Mapping[Node, int], warm: Mapping[str, int]
) -> tuple[Node, ...]:
    ranks: list[Node] = []
    while left := need.devices - len(ranks):
        wanted = min(left, need.devices_per_node or left)
        best = max(nodes, key=lambda node: (min(room[node], wanted), warm.get(node.id, 0)), default=None)
        if best is None or (need.devices_per_node and room[best] < wanted):
            return ()
        ranks += [best] * min(room[best], wanted)
        nodes = [node for node in nodes if node != best]
    return tuple(ranks)


def shortfall(need: ResourceRequest, nodes: Sequence[Node]) -> str:
    """Asked against available, with the remedy."""
    amounts = Counter((node.host, int(node.resources.get(need.resource, 0))) for node in nodes)
    total = sum(amount * times for (_, amount), times in amounts.items())
    each = ", ".join(
        f"{host}: {amount}" + (f" ×{times}" if times > 1 else "") for (host, amount), times in amounts.items()
    )
    if total == 0 and need.resource != "CPU":
        remedy = "Set accelerator: cpu, or use another cluster."
    elif need.devices_per_node and len(nodes) * need.devices_per_node < need.devices:
        remedy = "Raise devices_per_node, or add nodes."
    elif need.cpus_per_device and need.cpus_per_device > 1:
        remedy = "Lower devices or cpus_per_device."
    else:
        remedy = "Lower it, or set share_devices: true."
    return (
        f"{need.devices} needs {need.describe()}, but the cluster has {_count(total, need.resource)} ({each}). {remedy}"
    )


def _count(amount: int, resource: str) -> str:
    return f"{amount} {_NOUNS[resource]}{'' if amount == 1 else 's'}"
