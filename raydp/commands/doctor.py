"""`raydp doctor`: is this cluster fit for a sweep, and if not, what has to be fixed?"""

import contextlib
import dataclasses
import ipaddress
from collections.abc import Iterator

from raydp.cluster.inventory import live_nodes
from raydp.cluster.messages import Assignment, NodeFacts
from raydp.cluster.placement import Node, ResourceRequest
from raydp.cluster.pool import DevicesUnavailable, ReplicaPool, open_pool
from raydp.cluster.replica_group import GroupError, ReplicaGroup
from raydp.collectives.request import BenchmarkRequest
from raydp.core.comparable import CollectiveResult
from raydp.core.errors import InputError
from raydp.core.settings import Accelerator, Settings
from raydp.driver.interruption import interruptible
from raydp.driver.resolved_job import ResolvedJob
from raydp.driver.resolver import Fitter
from raydp.report.checkup import Diagnosis
from raydp.report.progress import Display
from raydp.report.table import in_bytes

TIMEOUT_SECONDS = 30.0
SMALL, LARGE = 8, 4 * 2**20
MIN_SHARED_MEMORY = 512 * 2**20
_ACCELERATORS: tuple[tuple[Accelerator, str, str], ...] = (("cuda", "GPU", "nccl"), ("xla", "TPU", "xla"))


def run_doctor(plan: ResolvedJob | None, address: str | None) -> list[Diagnosis]:
    with interruptible(), Display() as display, open_pool(address, display.tell) as pool:
        nodes = pool.inventory.live if any(each.resources.get("CPU") for each in pool.inventory.live) else _summon(pool)
        fitted = [Fitter(plan, pool.inventory).fit(settings) for settings in plan.grid] if plan else []
        obstacles = dict.fromkeys(each.obstacle for each in fitted)
        findings = [Diagnosis("job", "fit", reason, "") for reason in obstacles if reason]
        if len(nodes) < pool.inventory.limits.expected:
            found = f"{len(nodes)} of {pool.inventory.limits.expected} nodes have joined"
            findings.append(Diagnosis("cluster", "nodes", found, "See `ray monitor CLUSTER_FILE` for the reason."))
        sound = []
        for node in nodes:
            if node.resources.get("CPU"):
                display.tell(f"Checking {node.host}.")
                own = list(_check_node(pool, node, len(nodes) > 1, fitted[0].assignment if fitted else None))
                sound += [node] if own[0].fix is None else []
                findings += own
        findings += _check_network(pool, sound)
        if not sound and not findings:
            findings.append(Diagnosis("cluster", "nodes", "no node offers a CPU", "See `ray status` for the reason."))
    return findings


def _summon(pool: ReplicaPool) -> list[Node]:
    """With no worker running, starts two, so that the network between them can be checked."""
    resource = next((name for name in ("GPU", "TPU") if pool.inventory.has(name)), "CPU")
    needs = (ResourceRequest("cpu", resource, count, devices_per_node=1) for count in (2, 1))
    if need := next((need for need in needs if not pool.inventory.misfit(need)), None):
        # The checks will show any fault. Until then these replicas stay warm, which keeps their nodes from idling out.
        with contextlib.suppress(InputError, GroupError, DevicesUnavailable), pool.team(need, Settings.timeout_seconds):
            pass
    return live_nodes()


def _check_node(pool: ReplicaPool, node: Node, has_peers: bool, assignment: Assignment | None) -> Iterator[Diagnosis]:
    host = node.host
    try:
        with pool.team(
            ResourceRequest("cpu", "CPU", 1, may_share=True, only_on=frozenset([node.id])), TIMEOUT_SECONDS
        ) as team:
            yield Diagnosis(host, "versions", ", ".join(map(" ".join, team.members[0].versions.items())))
            (facts,) = team.call("facts")
            yield from _judge(node, team, facts, has_peers)
            if assignment:
                yield _check_workload(team, assignment, host)
    except (InputError, GroupError, DevicesUnavailable) as error:
        yield Diagnosis(host, "replica", str(error), "")


def _judge(node: Node, team: ReplicaGroup, facts: NodeFacts, has_peers: bool) -> Iterator[Diagnosis]:
    host, seat = node.host, team.seats[0]
    cpus, gpus, tpus = (int(node.resources.get(name, 0)) for name in ("CPU", "GPU", "TPU"))
    fix = None
    if gpus > facts.gpus:
        fix = f"torch can use {facts.gpus} of the GPUs. Install a CUDA build of torch that suits the NVIDIA driver."
    elif cpus > seat.cores:
        fix = f"Timings on more than its {seat.cores} cores are simulated. Start Ray with --num-cpus={seat.cores}."
    yield Diagnosis(host, "devices", f"{cpus} cores ({seat.device}), {gpus} GPUs, {tpus} TPU chips", fix)
    if facts.shared_memory_bytes is not None:
        small = facts.shared_memory_bytes < MIN_SHARED_MEMORY
        fix = "NCCL and loader workers need more. In Docker, pass --shm-size=8g." if small else None
        yield Diagnosis(host, "shared memory", f"{facts.shared_memory_bytes / 2**30:.2f} GiB", fix)
    unreachable = has_peers and ipaddress.ip_address(seat.address).is_loopback
    fix = "Other hosts cannot reach that. Pass --node-ip-address to `ray start`." if unreachable else None
    yield Diagnosis(host, "interface", f"{seat.address} on {facts.interface or 'no interface of its own'}", fix)
    yield Diagnosis(host, "data", ", ".join(facts.data) or "none yet: built-in data is downloaded on first use")


def _check_workload(team: ReplicaGroup, assignment: Assignment, host: str) -> Diagnosis:
    try:
        team.load(assignment)
    except GroupError as error:
        return Diagnosis(host, "workload", str(error), "")
    return Diagnosis(host, "workload", "loads, with its data")


def _check_network(pool: ReplicaPool, nodes: list[Node]) -> Iterator[Diagnosis]:
    if not nodes:
        return
    across = ResourceRequest("cpu", "CPU", len(nodes), 1, 1, True, only_on=frozenset(node.id for node in nodes))
    yield _check_allreduce(
        pool, across if len(nodes) > 1 else dataclasses.replace(across, devices=2, devices_per_node=None), "gloo"
    )
    for accelerator, resource, collective in _ACCELERATORS:
        if (count := int(sum(node.resources.get(resource, 0) for node in nodes))) > 1:
            pool.keep_only([])
            yield _check_allreduce(
                pool, ResourceRequest(accelerator, resource, count, only_on=across.only_on), collective
            )


def _check_allreduce(pool: ReplicaPool, need: ResourceRequest, collective: str) -> Diagnosis:
    check = f"allreduce ({collective})"
    try:
        with pool.team(need, TIMEOUT_SECONDS) as team:
            events = team.together(collective, "allreduce", BenchmarkRequest((SMALL, LARGE), 3, 1), need.devices, 1)
            rows = [event for event in events if isinstance(event, CollectiveResult)]
            hosts = len({seat.node_id for seat in team.seats})
    except (InputError, GroupError, DevicesUnavailable) as error:
        fix = "Open every TCP port between the nodes." + " Run a job with env.NCCL_DEBUG=INFO." * (collective == "nccl")
        return Diagnosis("cluster", check, str(error), fix)
    where = f"{need.devices} ranks on {hosts} node{'s' * (hosts > 1)}"
    if any(row.out_of_place.wrong for row in rows):
        return Diagnosis("cluster", check, f"{where}: wrong values", "Run `raydp allreduce` to see at which sizes.")
    times = ", ".join(f"{in_bytes(row.bytes)} in {row.out_of_place.time_us:,.0f} µs" for row in rows)
    return Diagnosis("cluster", check, f"{where}: {times}")
