"""Starts a sweep's first replicas before the driver is ready for them. It imports little, so that it comes early."""

from collections.abc import Sequence

from raydp.cluster.inventory import Inventory
from raydp.cluster.pool import ReplicaPool
from raydp.core.identity import data_key
from raydp.core.spec import TrialSpec
from raydp.driver.resolved_job import ResolvedJob
from raydp.driver.resolver import resolve_trial

FIRST_TRIALS = 64  # the device count varies the fastest, so these have every count


def start_first_replicas(job: ResolvedJob, pool: ReplicaPool) -> None:
    """Starts the replicas that the first trials need, on nodes that are there already, and does not wait for them."""
    specs = (resolve_trial(job, pool.inventory, settings) for settings in job.spec.grid[:FIRST_TRIALS])
    if runnable := [spec for spec in specs if not spec.skip_reason]:
        pool.start_early(first_group(runnable, pool.inventory).resources)


def first_group(runnable: Sequence[TrialSpec], inventory: Inventory) -> TrialSpec:
    """Returns the trial whose replicas are started first. Unless nodes have to boot, starting more costs nothing."""
    first, placement = runnable[0], ("cpus_per_device", "devices_per_node")
    same_replicas = [spec for spec in runnable if workload_key(spec, *placement) == workload_key(first, *placement)]
    return first if inventory.can_grow else max(same_replicas, key=lambda spec: spec.resources.devices)


def workload_key(spec: TrialSpec, *also: str) -> str:
    """Returns a key that is equal for trials that load the same workload into the same kind of replica."""
    return data_key(spec.settings, also=("accelerator", "env", *also))
