"""Turns settings into a trial for one cluster: it decides what `auto` means there, and whether the trial can run."""

import bisect
import dataclasses
import math
from collections.abc import Collection

from raydp.cluster.inventory import Inventory
from raydp.core.errors import SettingError
from raydp.core.identity import identify
from raydp.core.resources import ResourceRequest
from raydp.core.settings import CollectiveName, Settings
from raydp.core.spec import StopRule, TrialSpec
from raydp.driver.resolved_job import ResolvedJob, too_few_micro_batches
from raydp.job.schema import accelerator_conflict


def resolve_trial(job: ResolvedJob, inventory: Inventory, settings: Settings, timing: bool = False) -> TrialSpec:
    """Returns the trial, or with `timing` the timing run, that has these settings on this cluster."""
    settings, resources, error = fit_to_cluster(settings, inventory, job.earlier_collectives)
    return TrialSpec(
        trial=identify(settings, job.spec.axes, job.source, timing, job.earlier),
        settings=settings,
        source=job.source,
        resources=resources,
        data=job.data_of(settings),
        stop_rule=StopRule(timing=timing),
        skip_reason=str(job.spec.error(error.setting, error.problem)) if error else None,
    )


def with_cluster_devices(job: ResolvedJob, inventory: Inventory) -> ResolvedJob:
    """Returns the job with the device counts that it leaves to `plan: auto`: powers of two, and the whole cluster."""
    if not (job.spec.auto and "devices" in job.spec.auto.open_axes):
        return job
    request = dataclasses.replace(inventory.request(job.spec.grid[0]), may_share=False)
    every = range(1, math.ceil(sum(node.devices[request.resource] for node in inventory.nodes)) + 1)
    most = bisect.bisect(
        every, False, key=lambda count: not inventory.place(dataclasses.replace(request, devices=count))
    )
    counts = sorted({1, most or 1, *(2**power for power in range(most.bit_length()))})
    return dataclasses.replace(job, spec=job.spec.with_device_counts(counts))


def fit_to_cluster(
    settings: Settings, inventory: Inventory, earlier: Collection[str] = ()
) -> tuple[Settings, ResourceRequest, SettingError | None]:
    """Returns the settings with no `auto` left, the resources that they need, and why they cannot run, if so.

    `earlier` has what `auto` has meant on CPUs in a sweep that is being resumed.
    """
    request = inventory.request(settings)
    settings = dataclasses.replace(settings, accelerator=request.accelerator)
    problems = {"micro_batch": too_few_micro_batches(settings), "devices": inventory.shortfall(request)}
    if conflict := accelerator_conflict(settings):
        problems = {conflict.setting: conflict.problem} | problems
    if request.resource == "TPU" and settings.devices > 2 and settings.devices % 4:
        problems["devices"] = f"{settings.devices} TPU chips do not form a mesh. Use 1, 2, 4, or the whole slice."
    if settings.collective == "nccl" and (placement := inventory.place(request)) and placement.sharing > 1:
        problems["collective"] = "nccl refuses two replicas on one GPU. Use auto or gloo with share_devices."
    if settings.collective == "auto":
        settings = dataclasses.replace(
            settings, collective=_automatic_collective(settings, request, inventory, earlier)
        )
    if settings.collective == "shm":
        spread = (request.devices_per_node or request.devices) < request.devices
        request = dataclasses.replace(request, devices_per_node=request.devices)
        if spread or inventory.shortfall(request):
            problems.setdefault("collective", f"shm needs all {request.devices} replicas on one node. Use gloo.")
    return settings, request, next((SettingError(name, text) for name, text in problems.items() if text), None)


def _automatic_collective(
    settings: Settings, request: ResourceRequest, inventory: Inventory, earlier: Collection[str]
) -> CollectiveName:
    """Returns the fastest collective that suits every device count, as a scaling curve has to have one collective.

    It is a part of a trial's key. So on CPUs, where it depends on the cluster, a resumed sweep keeps the one it had.
    """
    if request.resource != "CPU":
        return "xla" if request.resource == "TPU" else "gloo" if settings.share_devices else "nccl"
    if settings.accelerator != "cpu" or settings.command or "gloo" in earlier:
        return "gloo"
    return "shm" if inventory.is_one_host or "shm" in earlier else "gloo"
