"""Describes the nodes of a cluster, and the devices that a trial asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from raydp.core.messages import counted
from raydp.core.settings import Accelerator

Resources = Mapping[str, float]

MAX_CPUS_PER_ACCELERATOR = 8
_TOKEN_CPU = 0.01  # what a replica that shares its cores reserves
UNITS = {"CPU": "CPU core", "GPU": "GPU", "TPU": "TPU chip"}

DETERMINISTIC_CUDA = {  # the variables of a replica with `deterministic`
    # torch sets this itself, but only in a replica that has trained before. Ranks that disagree on it would hang.
    "NCCL_ALGO": "^NVLS",
    # torch 2.9 demands this. It is not set otherwise, as torch 2.11 parses it anew for every matrix product.
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
}


@dataclass(frozen=True, kw_only=True)
class Node:
    """One machine of a Ray cluster, with the total amounts of its Ray resources."""

    id: str
    host: str
    resources: Resources = field(compare=False)
    tpu_slice: str = ""  # the name of the slice that its TPU chips are wired into

    @property
    def model(self) -> str:
        """Ray's label for the node's accelerator model, or an empty string if it has none."""
        return next((name for name in self.resources if name.startswith("accelerator_type:")), "")

    @property
    def devices(self) -> Resources:
        """The node's numbers of CPU cores, GPUs and TPU chips, in that order."""
        return {name: self.resources.get(name, 0) for name in UNITS}


ANY_NODE = Node(id="", host="", resources={})  # stands for a node that an autoscaler has yet to start


@dataclass(frozen=True, kw_only=True)
class ResourceRequest:
    """The devices that a trial needs, and the rules for placing its replicas on them."""

    accelerator: Accelerator = "cpu"
    resource: str = "CPU"  # CPU, GPU or TPU
    devices: int
    cpus_per_device: int | None = None
    devices_per_node: int | None = None
    may_share: bool = False
    env: tuple[tuple[str, str], ...] = ()
    runs_script: bool = False
    only_on: frozenset[str] | None = None  # node ids

    def cpus(self, node: Node) -> int:
        """Returns the CPU cores for one device. By default, accelerators divide the node's cores for loading data."""
        if self.cpus_per_device or self.resource == "CPU":
            return self.cpus_per_device or 1
        cores_per_device = node.resources.get("CPU", 0) // max(1, node.resources.get(self.resource, 0))
        return min(int(cores_per_device), MAX_CPUS_PER_ACCELERATOR)

    def device(self, node: Node) -> dict[str, float]:
        """Returns the Ray resources of one whole device on `node`."""
        return {name: amount for name, amount in ({self.resource: 1} | {"CPU": self.cpus(node)}).items() if amount}

    def bundle(self, node: Node, sharing: int) -> dict[str, float]:
        """Returns the Ray resources that one replica reserves when each device has `sharing` replicas."""
        if self.resource == "CPU" and self.may_share:
            return {"CPU": _TOKEN_CPU}  # whatever `sharing` is, so that replicas stay warm when it changes
        if sharing > 1:
            return {"CPU": _TOKEN_CPU, self.resource: 10_000 // sharing / 10_000}
        return self.device(node)

    def capacity(self, node: Node, free: Resources) -> int:
        """Returns how many whole devices fit in the `free` resources of `node`."""
        return int(min((free.get(name, 0) + 1e-6) // amount for name, amount in self.device(node).items()))

    def describe(self) -> str:
        """Returns the request in words, such as `4 GPUs on 2 nodes`."""
        text = counted(self.devices, UNITS[self.resource])
        if self.resource != "CPU" and self.cpus_per_device:
            text += f" with {counted(self.cpus_per_device, 'CPU core')} each"
        elif (cpus := self.cpus_per_device or 1) > 1:
            text = f"{self.devices} × {counted(cpus, 'CPU core')}, each on one node"
        if self.devices_per_node and self.devices_per_node < self.devices:
            text += f" on {-(-self.devices // self.devices_per_node)} nodes"
        return text
