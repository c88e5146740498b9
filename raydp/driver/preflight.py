"""What can be found wrong with a job only on the cluster, before anything is trained or recorded."""

from collections.abc import Callable, Container, Sequence

from raydp.cluster.pool import DevicesUnavailable, ReplicaPool
from raydp.cluster.replica_group import GroupError
from raydp.core.errors import InputError
from raydp.core.secrets import without_passwords
from raydp.driver.resolved_job import ResolvedJob
from raydp.driver.resolver import Fitted, Fitter
from raydp.planners.factored import same_trainings

_WHAT = ("args", "data", "train_samples", "test_samples", "accelerator", "env")
_WHERE = ("cpus_per_device", "devices_per_node")


def fit_grid(plan: ResolvedJob, fitter: Fitter, tell: Callable[[str], None]) -> list[Fitted]:
    trials = list({fitted.trial.key: fitted for fitted in map(fitter.fit, plan.grid)}.values())
    if all(fitted.obstacle for fitted in trials):
        raise InputError("\n".join(dict.fromkeys(str(fitted.obstacle) for fitted in trials)))
    if plan.grid[0].accelerator == "auto" and trials[0].need.accelerator == "cpu":
        tell("No GPU was found, so this runs on CPU cores.")
    return trials


def try_loading(
    plan: ResolvedJob, grid: Sequence[Fitted], done: Container[str], pool: ReplicaPool, tell: Callable[[str], None]
) -> None:
    """A workload that cannot load is bad input, unless other trials load it with other arguments."""
    runnable = [fitted for fitted in grid if not fitted.obstacle and fitted.trial.key not in done]
    if not runnable:
        return
    first = runnable[0]
    alike = [fitted for fitted in runnable if _load(fitted, _WHERE) == _load(first, _WHERE)]
    # With nodes that are there already, it costs nothing to start all the replicas at once.
    largest = first if pool.inventory.can_grow else max(alike, key=lambda fitted: fitted.need.devices)
    tell("Starting replicas and loading data.")
    doubtful = _shared_across_devices(grid) if plan.job.factored else {}
    for load, fitted in (doubtful | {_load(first): largest}).items():
        try:
            with pool.team(fitted.need, fitted.settings.timeout_seconds) as team:
                team.load(fitted.assignment)
                reason, *_ = team.call("inspect", fitted.assignment, load in doubtful)
        except GroupError as error:
            if error.cause != "lost" and all(_load(other) == load for other in runnable):
                raise InputError(without_passwords(str(error))) from None
            reason = f"it could not be checked ({error})" if load in doubtful and error.cause == "lost" else None
        except DevicesUnavailable as error:  # the trial will say so
            reason = f"it could not be checked ({error})" if load in doubtful else None
        if reason:
            rule = "factored needs a training that the device count does not change"
            raise plan.job.error("plan", f"{rule}, and {reason}. Set micro_batch, or plan: full.")


def _shared_across_devices(trials: Sequence[Fitted]) -> dict[str, Fitted]:
    """A trial for each workload whose accuracy at one device count would stand for another."""
    return {
        _load(group[0]): group[0]
        for group in same_trainings(trials)
        if len({cell.need.devices for cell in group}) > 1 and not group[0].settings.micro_batch
    }


def _load(fitted: Fitted, also: Sequence[str] = ()) -> str:
    return repr([getattr(fitted.settings, name) for name in (*_WHAT, *also)])
