"""Lists the nodes that a cluster has, and those that its autoscaler could add."""

import functools
import os
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import psutil
import ray
import yaml

from raydp.cluster.placement import place, shortfall
from raydp.core.errors import InputError
from raydp.core.resources import DETERMINISTIC_CUDA, Node, ResourceRequest
from raydp.core.settings import Accelerator, Settings

_HEAD = "node:__internal_head__"
JOIN_SECONDS = 90


def live_nodes() -> list[Node]:
    """Returns the nodes that are alive. The head comes last, as it also runs the driver."""
    alive = (each for each in ray.nodes() if each["Alive"])
    nodes = [
        Node(
            id=each["NodeID"],
            host=each["NodeManagerHostname"],
            resources=each["Resources"],
            tpu_slice=each["Labels"].get("ray.io/tpu-slice-name", ""),
        )
        for each in alive
    ]
    return sorted(nodes, key=lambda node: (_HEAD in node.resources, node.id))


@dataclass(frozen=True)
class AutoscalerLimits:
    """How far the autoscaler's configuration lets the cluster grow."""

    nodes: tuple[Node, ...] = ()  # the worker nodes of the cluster at its largest
    unknown: bool = False  # it can grow, and does not say how far
    expected: int = 1  # nodes that it starts without being asked


def limits_from(config: dict[str, Any]) -> AutoscalerLimits:
    """Returns the limits in a Ray cluster configuration, as read from its YAML file."""
    types = config.get("available_node_types", {})
    if config.get("provider", {}).get("type") == "local":  # machines of unknown size, all started at once
        return AutoscalerLimits(expected=1 + sum(each.get("min_workers", 0) for each in types.values()))
    nodes = [
        Node(id=f"{name}/{index}", host=f"{name} (on demand)", resources=each.get("resources", {}))
        for name, each in types.items()
        for index in range(min(each.get("max_workers", 0), 4096))
    ]
    nodes.sort(key=lambda node: [-node.devices[name] for name in ("GPU", "TPU", "CPU")])
    unknown = any(not node.resources for node in nodes)
    return AutoscalerLimits(nodes=tuple(nodes[: config.get("max_workers")]), unknown=unknown)


def _limits_on_head(gcs_port: str) -> AutoscalerLimits:
    """Returns the limits in the file that this node's autoscaler was started with. Ray has no API for them."""
    if "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):  # KubeRay's has its own container
        return AutoscalerLimits(unknown=True)
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(word.partition("=")[::2] for word in process.info["cmdline"] or () if word.startswith("--"))
        if "--autoscaling-config" in flags and flags.get("--gcs-address", "").endswith(f":{gcs_port}"):
            try:
                return limits_from(yaml.safe_load(Path(flags["--autoscaling-config"]).expanduser().read_text()))
            except OSError:
                return AutoscalerLimits(unknown=True)
    return AutoscalerLimits()


def find_autoscaler_limits() -> AutoscalerLimits:
    """Returns the limits of the connected cluster. A task reads them if the driver is not on the head."""
    context = ray.get_runtime_context()
    port = context.gcs_address.rpartition(":")[2]
    if any(_HEAD in node.resources for node in live_nodes() if node.id == context.get_node_id()):
        return _limits_on_head(port)
    on_head: Any = ray.remote(num_cpus=0, resources={_HEAD: 0.001})(_limits_on_head)
    try:
        return cast(AutoscalerLimits, ray.get(on_head.remote(port), timeout=60))
    except ray.exceptions.RayError:
        return AutoscalerLimits(unknown=True)


class Inventory:
    """The nodes that were alive when the command began, together with those that the autoscaler could add."""

    def __init__(self, limits: AutoscalerLimits) -> None:
        self.limits = limits
        deadline = time.monotonic() + JOIN_SECONDS
        while len(live_nodes()) < limits.expected and time.monotonic() < deadline:
            time.sleep(1)  # `ray up` returns before its workers have joined
        self.live = live_nodes()
        self.nodes = [*self.live, *self._not_started()]
        # Returns where a request would go on the idle cluster at its largest, or None if it does not fit.
        self.place = functools.cache(functools.partial(place, nodes=self.nodes))

    def _not_started(self) -> list[Node]:
        """Returns the autoscaler's nodes that no running worker of the same size accounts for."""
        running = Counter(tuple(node.devices.values()) for node in self.live if _HEAD not in node.resources)
        waiting = []
        for node in self.limits.nodes:
            size = tuple(node.devices.values())
            running[size] -= 1
            if running[size] < 0:
                waiting.append(node)
        return waiting

    @property
    def can_grow(self) -> bool:
        """Whether the autoscaler may add nodes."""
        return self.limits.unknown or len(self.nodes) > len(self.live)

    @property
    def is_one_host(self) -> bool:
        """Whether every trial will run on one Linux host, which is the driver's."""
        return len(self.nodes) == 1 and not self.can_grow and sys.platform == "linux"

    def has(self, resource: str) -> bool:
        """Returns whether any node, running or not, has the Ray resource."""
        return any(node.resources.get(resource) for node in self.nodes)

    def accelerator(self, settings: Settings) -> Accelerator:
        """Returns the accelerator for `settings`. For `auto`, it prefers GPUs, then TPUs, then CPUs."""
        if settings.accelerator != "auto":
            return settings.accelerator
        if self.has("GPU") or self.has("TPU"):
            return "cuda" if self.has("GPU") else "xla"
        if self.limits.unknown:
            raise InputError(
                "accelerator: auto cannot tell whether this cluster's autoscaler can start GPU nodes. "
                "Set it to cuda, xla or cpu."
            )
        return "cpu"

    def request(self, settings: Settings) -> ResourceRequest:
        """Returns the resources that a trial with these settings needs on this cluster."""
        accelerator = self.accelerator(settings)
        on_tpu = accelerator == "xla" and (self.has("TPU") or settings.collective == "xla")
        repeatable = DETERMINISTIC_CUDA if accelerator == "cuda" and settings.deterministic else {}
        return ResourceRequest(
            accelerator=accelerator,
            resource="GPU" if accelerator == "cuda" else "TPU" if on_tpu else "CPU",
            devices=settings.devices,
            cpus_per_device=settings.cpus_per_device,
            devices_per_node=settings.devices_per_node,
            may_share=settings.share_devices,
            env=tuple(sorted({**repeatable, **settings.env}.items())),
            runs_script=settings.command is not None,
        )

    def shortfall(self, request: ResourceRequest) -> str | None:
        """Returns why the cluster can never meet `request`, or None if it can or might."""
        return None if self.limits.unknown or self.place(request) else shortfall(request, self.nodes)
