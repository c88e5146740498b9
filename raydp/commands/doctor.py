"""Implements `raydp doctor`, which checks that a cluster can run a sweep and says what to fix."""

import contextlib
import functools
import ipaddress
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raydp.cluster.inventory import live_nodes
from raydp.cluster.messages import NodeFacts
from raydp.cluster.pool import DevicesUnavailable, ReplicaPool, open_pool
from raydp.cluster.replica_group import GroupError, ReplicaGroup
from raydp.collectives.request import BenchmarkRequest
from raydp.core.comparable import CollectiveResult
from raydp.core.errors import InputError, StorageError
from raydp.core.events import RankInfo
from raydp.core.formats import pick
from raydp.core.messages import counted, logger
from raydp.core.network import FALLBACK_ADVICE
from raydp.core.resources import Node, ResourceRequest
from raydp.core.secrets import without_passwords
from raydp.core.settings import Accelerator, Settings
from raydp.core.spec import TrialSpec
from raydp.driver.interruption import interruptible
from raydp.driver.resolved_job import ResolvedJob
from raydp.driver.resolver import resolve_trial
from raydp.report.table import in_bytes
from raydp.tracking.checkup import rights_in_words, version_in_words
from raydp.tracking.store import Store

TIMEOUT_SECONDS = 30.0
_BENCHMARK = BenchmarkRequest(sizes=(8, 4 * 2**20), iterations=3, warmup=1)
MIN_DRIVERS = {"12": 525, "13": 580}  # by the major version of CUDA
MIN_SHARED_MEMORY = 512 * 2**20
_ACCELERATORS: tuple[tuple[Accelerator, str, str], ...] = (("cuda", "GPU", "nccl"), ("xla", "TPU", "xla"))
_GROUP_ERRORS = (InputError, GroupError, DevicesUnavailable)


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """The result of one check."""

    where: str = "cluster"  # or a host's name, `job` or `MLflow`
    check: str
    found: str
    fix: str | None = None  # None if all is well; empty if `found` says what to do

    def as_json(self) -> dict[str, object]:
        """Returns the result as `--json` prints it."""
        return pick(self, "where check found") | {"fix": self.fix or None, "ok": self.fix is None}


def run_doctor(job: ResolvedJob | None, address: str | None) -> list[Diagnosis]:
    """Checks the store, every node and the network between them. With a `job`, also that the job fits and loads."""
    with interruptible():
        store = list(_check_store(job.spec.name if job else None))
        return [*_check_cluster(job, address), *store]


def _check_store(job_name: str | None) -> Iterator[Diagnosis]:
    check = "version"
    try:
        yield Diagnosis(where="MLflow", check=check, found=version_in_words(store := Store()))
        check = "rights"
        yield Diagnosis(where="MLflow", check=check, found=rights_in_words(store, job_name))
    except (InputError, StorageError) as error:
        yield Diagnosis(where="MLflow", check=check, found=without_passwords(str(error)), fix="")


def _check_cluster(job: ResolvedJob | None, address: str | None) -> list[Diagnosis]:
    with open_pool(address) as pool:
        inventory = pool.inventory
        nodes = inventory.live if any(node.devices["CPU"] for node in inventory.live) else _start_nodes(pool)
        specs = [resolve_trial(job, inventory, settings) for settings in job.spec.grid] if job else []
        reasons = dict.fromkeys(spec.skip_reason for spec in specs)
        findings = [Diagnosis(where="job", check="fit", found=reason, fix="") for reason in reasons if reason]
        if len(nodes) < inventory.limits.expected:
            found = f"{len(nodes)} of {inventory.limits.expected} nodes have joined"
            findings.append(Diagnosis(check="nodes", found=found, fix="See `ray monitor CLUSTER_FILE` for the reason."))
        working = []
        for node in nodes:
            if node.devices["CPU"]:
                logger.info(f"Checking {node.host}.")
                of_node = list(_check_node(pool, node, len(nodes) > 1, specs[0] if specs else None))
                findings += of_node
                if of_node[0].fix is None:  # a replica has started there
                    working.append(node)
        if working:
            findings += _check_network(pool, working)
    return findings or [Diagnosis(check="nodes", found="no node offers a CPU", fix="See `ray status` for the reason.")]


def _start_nodes(pool: ReplicaPool) -> list[Node]:
    """Has the autoscaler start two workers if it can, so that their network can be checked, and returns the live nodes.

    It ignores errors, as the checks will show them. The replicas stay warm, so their nodes are not removed as idle.
    """
    resource = next((name for name in ("GPU", "TPU") if pool.inventory.has(name)), "CPU")
    requests = (ResourceRequest(devices=count, resource=resource, devices_per_node=1) for count in (2, 1))
    if request := next((request for request in requests if not pool.inventory.shortfall(request)), None):
        with contextlib.suppress(*_GROUP_ERRORS), pool.group(request, Settings.timeout_seconds):
            pass
    return live_nodes()


def _check_node(pool: ReplicaPool, node: Node, has_peers: bool, spec: TrialSpec | None) -> Iterator[Diagnosis]:
    """Starts a replica on `node` and yields its checks. The first says whether the replica started."""
    request = ResourceRequest(devices=1, may_share=True, only_on=frozenset([node.id]))
    try:
        with pool.group(request, TIMEOUT_SECONDS) as group:
            versions = ", ".join(map(" ".join, group.replicas[0].versions.items()))
            yield Diagnosis(where=node.host, check="versions", found=versions)
            (facts,) = group.call(lambda replica: replica.facts())
            yield from _check_facts(node, group.ranks[0], facts, has_peers)
            if spec and not spec.settings.command:  # a script could only be checked by running it
                yield _check_workload(group, spec, node.host)
    except _GROUP_ERRORS as error:
        yield Diagnosis(where=node.host, check="replica", found=str(error), fix="")


def _check_facts(node: Node, info: RankInfo, facts: NodeFacts, has_peers: bool) -> Iterator[Diagnosis]:
    """Yields the checks of a node's devices, shared memory, network interface and data."""
    diagnosis = functools.partial(Diagnosis, where=node.host)
    cpus, gpus, tpus = map(int, node.devices.values())
    fix = None
    if gpus > facts.gpus:
        fix = f"torch can use {facts.gpus} of the GPUs. See the check of the NVIDIA driver."
    elif cpus > info.cores:
        fix = f"Timings on more than its {info.cores} cores are simulated. Start Ray with --num-cpus={info.cores}."
    found = f"{counted(cpus, 'core')} ({info.device}), {counted(gpus, 'GPU')}, {counted(tpus, 'TPU chip')}"
    yield diagnosis(check="devices", found=found, fix=fix)
    if gpus:
        yield _check_driver(node.host, facts)
    if facts.shared_memory_bytes is not None:
        small = facts.shared_memory_bytes < MIN_SHARED_MEMORY
        fix = "NCCL and loader workers need more. In Docker, pass --shm-size=8g." if small else None
        yield diagnosis(check="shared memory", found=f"{facts.shared_memory_bytes / 2**30:.2f} GiB", fix=fix)
    unreachable = has_peers and ipaddress.ip_address(info.address).is_loopback
    fix = "Other hosts cannot reach that. Pass --node-ip-address to `ray start`." if unreachable else None
    interface = facts.interface or "no interface of its own"
    yield diagnosis(check="interface", found=f"{info.address} on {interface}", fix=fix)
    yield diagnosis(check="data", found=", ".join(facts.data) or "none yet: built-in data is downloaded on first use")


def _check_driver(host: str, facts: NodeFacts) -> Diagnosis:
    """Checks that the NVIDIA driver is as new as the CUDA that torch was built for."""
    least, fix = MIN_DRIVERS.get((facts.cuda or "").partition(".")[0], 0), None
    if not facts.cuda:
        fix = "Install a CUDA build of torch."
    elif not facts.driver:
        fix = "The driver's libraries are not in LD_LIBRARY_PATH. On GKE, they are in /usr/local/nvidia/lib64."
    elif int(facts.driver.partition(".")[0]) < least and not facts.gpus:  # an older one may work through cuda-compat
        fix = f"CUDA {facts.cuda} needs driver {least} or later. Upgrade it, or install a torch for an older CUDA."
    build = f"for CUDA {facts.cuda}" if facts.cuda else "without CUDA"
    found = f"{facts.driver or 'none found'}, and torch is built {build}"
    return Diagnosis(where=host, check="NVIDIA driver", found=found, fix=fix)


def _check_workload(group: ReplicaGroup, spec: TrialSpec, host: str) -> Diagnosis:
    try:
        group.load(spec)
    except GroupError as error:
        return Diagnosis(where=host, check="workload", found=str(error), fix="")
    return Diagnosis(where=host, check="workload", found="loads, with its data")


def _check_network(pool: ReplicaPool, nodes: list[Node]) -> Iterator[Diagnosis]:
    """Checks an allreduce over Gloo across the nodes, or within the only one, and then over all GPUs or TPU chips."""
    ids = frozenset(node.id for node in nodes)
    devices, per_node = (len(nodes), 1) if len(nodes) > 1 else (2, None)
    cores = ResourceRequest(devices=devices, cpus_per_device=1, devices_per_node=per_node, may_share=True, only_on=ids)
    yield _check_allreduce(pool, cores, "gloo")
    for accelerator, resource, collective in _ACCELERATORS:
        if (count := int(sum(node.devices[resource] for node in nodes))) > 1:
            pool.keep_only([])
            request = ResourceRequest(devices=count, accelerator=accelerator, resource=resource, only_on=ids)
            yield _check_allreduce(pool, request, collective)


def _check_allreduce(pool: ReplicaPool, request: ResourceRequest, collective: str) -> Diagnosis:
    """Times a small and a large allreduce, and checks their values."""
    check, ranks = f"allreduce ({collective})", request.devices
    try:
        with pool.group(request, TIMEOUT_SECONDS) as group:
            events = group.stream(collective, lambda replica, peers: replica.allreduce(peers, _BENCHMARK, ranks, 1))
            rows = [event for event in events if isinstance(event, CollectiveResult)]
            node_ids, network = [info.node_id for info in group.ranks], group.network(collective)
    except _GROUP_ERRORS as error:
        fix = "Open every TCP port between the nodes."
        if collective == "nccl":
            fix += " Run a job with env.NCCL_DEBUG=INFO."
        says_what_to_do = isinstance(error, GroupError) and error.cause == "input"
        return Diagnosis(check=check, found=str(error), fix="" if says_what_to_do else fix)
    layout = f"{ranks} ranks on {counted(len(set(node_ids)), 'node')}"
    layout += f" over {network.name}" if network and len(set(node_ids)) > 1 else ""
    if any(row.out_of_place.wrong for row in rows):
        fix = "Run `raydp allreduce` to see at which sizes."
        return Diagnosis(check=check, found=f"{layout}: wrong values", fix=fix)
    times = ", ".join(f"{in_bytes(row.bytes)} in {row.out_of_place.time_us:,.0f} µs" for row in rows)
    fell_back = network and network.is_fallback(node_ids, env={})
    return Diagnosis(check=check, found=f"{layout}: {times}", fix=FALLBACK_ADVICE if fell_back else None)


def diagnosis_lines(findings: Sequence[Diagnosis]) -> list[str]:
    """Returns the lines that list the results, grouped by where they were found, and a summary."""
    lines = []
    for where in dict.fromkeys(finding.where for finding in findings):
        lines.append(where)
        for each in (finding for finding in findings if finding.where == where):
            lines.append(f"  {'ok ' if each.fix is None else 'FIX'} {each.check}: {each.found}")
            if each.fix:
                lines.append(f"      {each.fix}")
    problems = sum(finding.fix is not None for finding in findings)
    return [*lines, f"{counted(problems, 'thing')} to fix." if problems else "The cluster is fit."]
