"""Chooses the nodes for a trial's replicas. These are pure functions that do not use Ray."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from raydp.core.messages import counted
from raydp.core.resources import UNITS, Node, ResourceRequest, Resources


@dataclass(frozen=True)
class Placement:
    """Where the replicas of a trial go."""

    nodes: tuple[Node, ...]  # of each rank; a node's ranks are consecutive
    sharing: int  # the number of replicas on each device


def place(
    request: ResourceRequest,
    nodes: Sequence[Node],
    free: Mapping[str, Resources] | None = None,
    avoid: Collection[str] = (),
    warm: Mapping[str, int] | None = None,
) -> Placement | None:
    """Returns a placement on the fewest nodes, of one device model if possible, or None if the request does not fit.

    `free` has the free resources by node id, and defaults to all of them. The nodes in `avoid` are a last resort. Among
    equally good nodes, those with more `warm` replicas come first.
    """
    capacity = {node: request.capacity(node, node.resources if free is None else free[node.id]) for node in nodes}
    usable = [node for node in nodes if capacity[node] and (request.only_on is None or node.id in request.only_on)]
    models: Counter[str] = Counter()
    for node in usable:  # the most plentiful first, so that small and large trials get the same one
        models[node.model] += request.capacity(node, node.resources)
    node_sets = [*([node for node in usable if node.model == model] for model, _ in models.most_common()), usable]
    if request.resource == "TPU":  # each process would wait for the other hosts of its own slice
        slices = dict.fromkeys((node.model, node.tpu_slice) for nodes in node_sets for node in nodes)
        node_sets = [[node for node in usable if (node.model, node.tpu_slice) == each] for each in slices]
    for sharing in range(1, request.devices + 1 if request.may_share and request.resource != "TPU" else 2):
        room = {node: capacity[node] * sharing for node in usable}
        for node_set, avoiding in _in_order_of_preference(node_sets):
            candidates = [node for node in node_set if not (avoiding and node.id in avoid)]
            if ranks := _fill(request, candidates, room, warm or {}):
                return Placement(nodes=ranks, sharing=sharing)
    return None


def _in_order_of_preference(node_sets: list[list[Node]]) -> Iterator[tuple[list[Node], bool]]:
    """Yields each set with whether to avoid nodes. Sets of one model are all tried that way before any is without."""
    for _, alike in itertools.groupby(node_sets, key=lambda nodes: {node.model for node in nodes}):
        for avoiding, nodes in itertools.product((True, False), list(alike)):
            yield nodes, avoiding


def _fill(
    request: ResourceRequest, nodes: list[Node], room: Mapping[Node, int], warm: Mapping[str, int]
) -> tuple[Node, ...]:
    """Returns the node of each rank, filling the node with the most `room` first. It is empty if they do not fit."""
    ranks: list[Node] = []
    while left := request.devices - len(ranks):
        wanted = min(left, request.devices_per_node or left)
        best = max(nodes, key=lambda node: (min(room[node], wanted), warm.get(node.id, 0)), default=None)
        if best is None or (request.devices_per_node and room[best] < wanted):
            return ()
        ranks += [best] * min(room[best], wanted)
        nodes = [node for node in nodes if node != best]
    return tuple(ranks)


def shortfall(request: ResourceRequest, nodes: Sequence[Node]) -> str:
    """Returns a message that says what `request` needs, what `nodes` have, and which setting to change."""
    nodes = [node for node in nodes if any(node.devices.values())] or nodes  # a head may offer nothing
    amounts = Counter((node.host, int(node.resources.get(request.resource, 0))) for node in nodes)
    total = sum(amount * times for (_, amount), times in amounts.items())
    hosts = [f"{host}: {amount}" + (f" ×{times}" if times > 1 else "") for (host, amount), times in amounts.items()]
    if total == 0 and request.resource != "CPU":
        remedy = "Set accelerator: cpu, or use another cluster."
    elif request.resource == "TPU" and total >= request.devices and len({node.tpu_slice for node in nodes} - {""}) > 1:
        remedy = "A trial has to stay within one TPU slice. Lower it, or use a larger slice."
    elif request.devices_per_node and len(nodes) * request.devices_per_node < request.devices:
        remedy = "Raise devices_per_node, or add nodes."
    elif request.cpus_per_device and request.cpus_per_device > 1:
        remedy = "Lower devices or cpus_per_device."
    else:
        remedy = "Lower it, or set share_devices: true."
    has = counted(total, UNITS[request.resource])
    return f"{request.devices} needs {request.describe()}, but the cluster has {has} ({', '.join(hosts)}). {remedy}"
