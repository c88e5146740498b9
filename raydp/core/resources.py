"""The nodes of a cluster, and the devices that a trial asks of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from raydp.core.messages import counted
from raydp.core.settings import Accelerator

Resources = Mapping[str, float]

MAX_CPUS_PER_ACCELERATOR = 8
_TOKEN_CPU = 0.01  # what a replica that shares its cores reserves
UNITS = {"CPU": "CPU core", "GPU": "GPU", "TPU": "TPU chip"}


@dataclass(frozen=True, kw_only=True)
class Node:
    id: str
    host: str
    resources: Resources = field(compare=False)

    @property
    def model(self) -> str:
        return next((name for name in self.resources if name.startswith("accelerator_type:")), "")


ANY_NODE = Node(id="", host="", resources={})  # stands for a node that an autoscaler has yet to start


@dataclass(frozen=True, kw_only=True)
class ResourceRequest:
    accelerator: Accelerator = "cpu"
    resource: str = "CPU"  # CPU, GPU or TPU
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
            cores = f" with {counted(self.cpus_per_device, 'CPU core')} each" if self.cpus_per_device else ""
            text = counted(self.devices, UNITS[self.resource]) + cores
        elif (cpus := self.cpus_per_device or 1) > 1:
            text = f"{self.devices} × {counted(cpus, 'CPU core')}, each on one node"
        else:
            text = counted(self.devices, "CPU core")
        if self.devices_per_node and self.devices_per_node < self.devices:
            text += f" on {-(-self.devices // self.devices_per_node)} nodes"
        return text
