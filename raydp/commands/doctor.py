"""`raydp doctor`: is this cluster fit for a sweep, and if not, what has to be fixed?"""

import contextlib
import dataclasses
import ipaddress
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raydp.cluster.inventory import live_nodes
from raydp.cluster.messages import NodeFacts
from raydp.cluster.pool import DevicesUnavailable, ReplicaPool, open_pool
from raydp.cluster.replica_group import GroupError, ReplicaGroup
from raydp.collectives.request import BenchmarkRequest
from raydp.core.comparable import CollectiveResult
from raydp.core.errors import InputError
from raydp.core.formats import pick
from raydp.core.messages import logger
from raydp.core.resources import Node, ResourceRequest
from raydp.core.settings import Accelerator, Settings
from raydp.core.spec import TrialSpec
from raydp.driver.interruption import interruptible
from raydp.driver.resolved_job import ResolvedJob
from raydp.driver.resolver import resolve_trial
from raydp.report.table import in_bytes

TIMEOUT_SECONDS = 30.0
SMALL, LARGE = 8, 4 * 2**20
MIN_SHARED_MEMORY = 512 * 2**20
_ACCELERATORS: tuple[tuple[Accelerator, str, str], ...] = (("cuda", "GPU", "nccl"), ("xla", "TPU", "xla"))


@dataclass(frozen=True)
class Diagnosis:
    where: str
    check: str
    found: str
    fix: str | None = None  # None if all is well; empty if `found` says what to do

    def as_json(self) -> dict[str, object]:
        return pick(self, "where check found") | {"fix": self.fix or None, "ok": self.fix is None}


def run_doctor(job: ResolvedJob | None, address: str | None) -> list[Diagnosis]:
    with interruptible(), open_pool(address) as pool:
        nodes = pool.inventory.live if any(each.resources.get("CPU") for each in pool.inventory.live) else _summon(pool)
        specs = [resolve_trial(job, pool.inventory, settings) for settings in job.spec.grid] if job else []
        reasons = dict.fromkeys(spec.skip_reason for spec in specs)
        findings = [Diagnosis(where="job", check="fit", found=reason, fix="") for reason in reasons if reason]
        if len(nodes) < pool.inventory.limits.expected:
            found = f"{len(nodes)} of {pool.inventory.limits.expected} nodes have joined"
            findings.append(
                Diagnosis(
                    where="cluster", check="nodes", found=found, fix="See `ray monitor CLUSTER_FILE` for the reason."
                )
            )
        sound = []
        for node in nodes:
            if node.resources.get("CPU"):
                logger.info(f"Checking {node.host}.")
                own = list(_check_node(pool, node, len(nodes) > 1, specs[0] if specs else None))
                sound += [node] if own[0].fix is None else []
                findings += own
        findings += _check_network(pool, sound)
        if not sound and not findings:
            findings.append(
                Diagnosis(
                    where="cluster", check="nodes", found="no node offers a CPU", fix="See `ray status` for the reason."
                )
            )
    return findings


def _summon(pool: ReplicaPool) -> list[Node]:
    """With no worker running, starts two, so that the network between them can be checked."""
    resource = next((name for name in ("GPU", "TPU") if pool.inventory.has(name)), "CPU")
    requests = (ResourceRequest(devices=count, resource=resource, devices_per_node=1) for count in (2, 1))
    if request := next((request for request in requests if not pool.inventory.shortfall(request)), None):
        # The checks will show any fault. Until then these replicas stay warm, which keeps their nodes from idling out.
        with (
            contextlib.suppress(InputError, GroupError, DevicesUnavailable),
            pool.group(request, Settings.timeout_seconds),
        ):
            pass
    return live_nodes()


def _check_node(pool: ReplicaPool, node: Node, has_peers: bool, spec: TrialSpec | None) -> Iterator[Diagnosis]:
    host = node.host
    try:
        with pool.group(
            ResourceRequest(devices=1, may_share=True, only_on=frozenset([node.id])), TIMEOUT_SECONDS
        ) as group:
            yield Diagnosis(
                where=host, check="versions", found=", ".join(map(" ".join, group.replicas[0].versions.items()))
            )
            (facts,) = group.call(lambda replica: replica.facts())
            yield from _judge(node, group, facts, has_peers)
            if spec:
                yield _check_workload(group, spec, host)
    except (InputError, GroupError, DevicesUnavailable) as error:
        yield Diagnosis(where=host, check="replica", found=str(error), fix="")


def _judge(node: Node, group: ReplicaGroup, facts: NodeFacts, has_peers: bool) -> Iterator[Diagnosis]:
    host, info = node.host, group.ranks[0]
    cpus, gpus, tpus = (int(node.resources.get(name, 0)) for name in ("CPU", "GPU", "TPU"))
    fix = None
    if gpus > facts.gpus:
        fix = f"torch can use {facts.gpus} of the GPUs. Install a CUDA build of torch that suits the NVIDIA driver."
    elif cpus > info.cores:
        fix = f"Timings on more than its {info.cores} cores are simulated. Start Ray with --num-cpus={info.cores}."
    yield Diagnosis(
        where=host, check="devices", found=f"{cpus} cores ({info.device}), {gpus} GPUs, {tpus} TPU chips", fix=fix
    )
    if facts.shared_memory_bytes is not None:
        small = facts.shared_memory_bytes < MIN_SHARED_MEMORY
        fix = "NCCL and loader workers need more. In Docker, pass --shm-size=8g." if small else None
        yield Diagnosis(
            where=host, check="shared memory", found=f"{facts.shared_memory_bytes / 2**30:.2f} GiB", fix=fix
        )
    unreachable = has_peers and ipaddress.ip_address(info.address).is_loopback
    fix = "Other hosts cannot reach that. Pass --node-ip-address to `ray start`." if unreachable else None
    yield Diagnosis(
        where=host,
        check="interface",
        found=f"{info.address} on {facts.interface or 'no interface of its own'}",
        fix=fix,
    )
    yield Diagnosis(
        where=host, check="data", found=", ".join(facts.data) or "none yet: built-in data is downloaded on first use"
    )


def _check_workload(group: ReplicaGroup, spec: TrialSpec, host: str) -> Diagnosis:
    try:
        group.load(spec)
    except GroupError as error:
        return Diagnosis(where=host, check="workload", found=str(error), fix="")
    return Diagnosis(where=host, check="workload", found="loads, with its data")


def _check_network(pool: ReplicaPool, nodes: list[Node]) -> Iterator[Diagnosis]:
    if not nodes:
        return
    ids = frozenset(node.id for node in nodes)
    across = ResourceRequest(devices=len(nodes), cpus_per_device=1, devices_per_node=1, may_share=True, only_on=ids)
    yield _check_allreduce(
        pool, across if len(nodes) > 1 else dataclasses.replace(across, devices=2, devices_per_node=None), "gloo"
    )
    for accelerator, resource, collective in _ACCELERATORS:
        if (count := int(sum(node.resources.get(resource, 0) for node in nodes))) > 1:
            pool.keep_only([])
            yield _check_allreduce(
                pool,
                ResourceRequest(devices=count, accelerator=accelerator, resource=resource, only_on=ids),
                collective,
            )


def _check_allreduce(pool: ReplicaPool, request: ResourceRequest, collective: str) -> Diagnosis:
    check, benchmark = f"allreduce ({collective})", BenchmarkRequest(sizes=(SMALL, LARGE), iterations=3, warmup=1)
    try:
        with pool.group(request, TIMEOUT_SECONDS) as group:
            events = group.stream(
                collective, lambda replica, peers: replica.allreduce(peers, benchmark, request.devices, 1)
            )
            rows = [event for event in events if isinstance(event, CollectiveResult)]
            hosts = len({info.node_id for info in group.ranks})
    except (InputError, GroupError, DevicesUnavailable) as error:
        fix = "Open every TCP port between the nodes." + " Run a job with env.NCCL_DEBUG=INFO." * (collective == "nccl")
        return Diagnosis(where="cluster", check=check, found=str(error), fix=fix)
    where = f"{request.devices} ranks on {hosts} node{'s' * (hosts > 1)}"
    if any(row.out_of_place.wrong for row in rows):
        return Diagnosis(
            where="cluster",
            check=check,
            found=f"{where}: wrong values",
            fix="Run `raydp allreduce` to see at which sizes.",
        )
    times = ", ".join(f"{in_bytes(row.bytes)} in {row.out_of_place.time_us:,.0f} µs" for row in rows)
    return Diagnosis(where="cluster", check=check, found=f"{where}: {times}")


def checkup_lines(findings: Sequence[Diagnosis]) -> list[str]:
    lines = []
    for where in dict.fromkeys(finding.where for finding in findings):
        lines.append(where)
        for each in (finding for finding in findings if finding.where == where):
            lines.append(f"  {'ok ' if each.fix is None else 'FIX'} {each.check}: {each.found}")
            lines += [f"      {each.fix}"] if each.fix else []
    faults = sum(finding.fix is not None for finding in findings)
    return [*lines, f"{faults} thing{'s' * (faults > 1)} to fix." if faults else "The cluster is fit."]
