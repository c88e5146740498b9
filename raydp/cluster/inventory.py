"""The nodes that a cluster has, and those that its autoscaler could add."""

import functools
import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from raydp.cluster.placement import place, shortfall
from raydp.core.errors import InputError
from raydp.core.resources import Node, ResourceRequest
from raydp.core.settings import Accelerator, Settings

_HEAD = "node:__internal_head__"
JOIN_SECONDS = 90


def live_nodes() -> list[Node]:
    alive = (each for each in ray.nodes() if each["Alive"])
    nodes = [Node(id=each["NodeID"], host=each["NodeManagerHostname"], resources=each["Resources"]) for each in alive]
    return sorted(nodes, key=lambda node: (_HEAD in node.resources, node.id))  # the head also runs the driver


@dataclass(frozen=True)
class AutoscalerLimits:
    """What the autoscaler's configuration allows."""

    nodes: tuple[Node, ...] = ()  # at its largest, the head aside
    unknown: bool = False  # it can grow, and does not say how far
    expected: int = 1  # nodes that it starts without being asked


def limits_from(config: dict[str, Any]) -> AutoscalerLimits:
    types = config.get("available_node_types", {})
    if config.get("provider", {}).get("type") == "local":  # machines of unknown size, all started at once
        return AutoscalerLimits(expected=1 + sum(each.get("min_workers", 0) for each in types.values()))
    nodes = [
        Node(id=f"{name}/{index}", host=f"{name} (on demand)", resources=each.get("resources", {}))
        for name, each in types.items()
        for index in range(min(each.get("max_workers", 0), 4096))
    ]
    nodes.sort(key=lambda node: [-node.resources.get(name, 0) for name in ("GPU", "TPU", "CPU")])
    return AutoscalerLimits(
        tuple(nodes[: config.get("max_workers")]), unknown=any(not node.resources for node in nodes)
    )


def _limits_on_head(gcs_port: str) -> AutoscalerLimits:
    """Ray has no API for its autoscaler's limits, so this reads the file that the autoscaler was given."""
    if "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):  # KubeRay's runs in a container apart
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
    context = ray.get_runtime_context()
    port = context.gcs_address.rpartition(":")[2]
    if any(_HEAD in node.resources for node in live_nodes() if node.id == context.get_node_id()):
        return _limits_on_head(port)
    try:
        limits: AutoscalerLimits = ray.get(
            ray.remote(num_cpus=0, resources={_HEAD: 0.001})(_limits_on_head).remote(port), timeout=60
        )
    except ray.exceptions.RayError:
        return AutoscalerLimits(unknown=True)
    return limits


class Inventory:
    """The cluster at its largest, as it stood when the command began."""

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
        def size(node: Node) -> tuple[float, ...]:
            return tuple(node.resources.get(name, 0) for name in ("CPU", "GPU", "TPU"))

        running = Counter(size(node) for node in self.live if _HEAD not in node.resources)
        waiting = []
        for node in self.limits.nodes:
            running[size(node)] -= 1
            if running[size(node)] < 0:
                waiting.append(node)
        return waiting

    @property
    def can_grow(self) -> bool:
        return self.limits.unknown or len(self.nodes) > len(self.live)

    def has(self, resource: str) -> bool:
        return any(node.resources.get(resource) for node in self.nodes)

    def accelerator(self, settings: Settings) -> Accelerator:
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
        accelerator = self.accelerator(settings)
        on_tpu = accelerator == "xla" and (self.has("TPU") or settings.collective == "xla")
        return ResourceRequest(
            accelerator=accelerator,
            resource="GPU" if accelerator == "cuda" else "TPU" if on_tpu else "CPU",
            devices=settings.devices,
            cpus_per_device=settings.cpus_per_device,
            devices_per_node=settings.devices_per_node,
            may_share=settings.share_devices,
            env=tuple(sorted(settings.env.items())),
        )

    def shortfall(self, request: ResourceRequest) -> str | None:
        """Why `need` can never be met, if so."""
        return None if self.limits.unknown or self.place(request) else shortfall(request, self.nodes)
