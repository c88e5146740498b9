"""Finds the errors in a job that show only on the cluster, before they have cost more than they must."""

from collections.abc import Callable, Container, Sequence

from raydp.cluster.pool import DevicesUnavailable, ReplicaPool
from raydp.cluster.replica_group import GroupError
from raydp.core.equivalence import DRAWS
from raydp.core.errors import InputError
from raydp.core.identity import group_by_training
from raydp.core.messages import logger
from raydp.core.plan import Listener, Plan, SweepState
from raydp.core.secrets import without_passwords
from raydp.core.settings import Settings
from raydp.core.spec import TrialSpec
from raydp.driver.equivalence import EquivalenceChecks
from raydp.driver.head_start import first_group, workload_key
from raydp.driver.resolved_job import ResolvedJob
from raydp.report.on_scripts import metric_never_seen


def resolve_grid(job: ResolvedJob, resolve: Callable[[Settings], TrialSpec]) -> list[TrialSpec]:
    """Returns the job's distinct trials on this cluster, and raises `InputError` if none of them can run."""
    grid = list({spec.key: spec for spec in map(resolve, job.spec.grid)}.values())
    if all(spec.skip_reason for spec in grid):
        raise InputError("\n".join(dict.fromkeys(str(spec.skip_reason) for spec in grid)))
    if job.spec.grid[0].accelerator == "auto" and grid[0].resources.accelerator == "cpu":
        logger.info("No GPU was found, so this runs on CPU cores.")
    return grid


def check_workload(
    job: ResolvedJob, grid: Sequence[TrialSpec], done: Container[str], pool: ReplicaPool, checks: EquivalenceChecks
) -> None:
    """Starts the first replicas and loads the workload. If no trial could load it, that is an `InputError`.

    For a factored plan, it also makes sure that the device count does not change the training.
    """
    runnable = [spec for spec in grid if not spec.skip_reason and spec.key not in done]
    if not runnable:
        return
    first, largest = runnable[0], first_group(runnable, pool.inventory)
    has_length = job.spec.has_length
    logger.info("Starting replicas and loading data.")
    try:
        with pool.group(largest.resources, largest.settings.timeout_seconds) as group:
            group.load(largest)
            group.call(lambda replica: replica.inspect(largest, has_length))
    except (GroupError, DevicesUnavailable) as error:
        job_is_at_fault = isinstance(error, GroupError) and error.cause != "lost"
        if job_is_at_fault and all(workload_key(other) == workload_key(first) for other in runnable):
            raise InputError(without_passwords(str(error))) from None
    if job.spec.planner == "factored":
        _check_factored(job, grid, checks)


def _check_factored(job: ResolvedJob, grid: Sequence[TrialSpec], checks: EquivalenceChecks) -> None:
    """Raises `InputError` if a score at one device count would stand for that of a different training.

    A check that could not run stops nothing here, because the planner then trains on each device count.
    """
    for group in group_by_training((spec.settings, spec) for spec in grid if not spec.skip_reason):
        most = max(group, key=lambda spec: spec.resources.devices)
        if any(spec.resources.devices < most.resources.devices for spec in group):
            verdict = checks.verdict(most)
            if verdict and not DRAWS.issuperset(verdict.causes):
                rule = "factored needs a training that the device count does not change."
                raise job.spec.error("plan", f"{rule} {checks.explanation(verdict)} Or set plan: full.")


class MetricCheck(Listener):
    """Stops a sweep whose script does not print the metric, which shows only when a trial has run."""

    def on_plan(self, plan: Plan, state: SweepState) -> None:
        """Raises `InputError` if a trial has finished, and none has shown the metric."""
        if problem := metric_never_seen(plan.records(state)):
            rest = " The other trials were not run." if plan.pending_resources(state) else ""
            raise InputError(f"metric: {problem}{rest}")
