"""Runs a sweep: it opens the store, checks the workload, runs the trials and concludes."""

import contextlib
import functools
import importlib
import time
from collections.abc import Callable

from raydp.cluster.pool import ReplicaPool
from raydp.cluster.replica_group import Cancelled
from raydp.core.budget import Amount
from raydp.core.errors import StorageError
from raydp.core.metric import HELD_OUT
from raydp.core.plan import Listener, SweepState
from raydp.core.records import TrialRecord
from raydp.core.settings import Settings
from raydp.core.spec import TrialSpec
from raydp.driver.budget import BudgetGuard, Ledger, spent_earlier
from raydp.driver.checkpoints import CheckpointCleaner, Checkpoints
from raydp.driver.equivalence import EquivalenceChecks
from raydp.driver.finalize import CLOSING_SECONDS, abandon, finish
from raydp.driver.logged_models import LoggedModels
from raydp.driver.loop import SweepLoop
from raydp.driver.micro_batches import MicroBatchSizes
from raydp.driver.preflight import MetricCheck, check_workload, resolve_grid
from raydp.driver.provenance import provenance_tags, sweep_files, sweep_tags
from raydp.driver.resolved_job import ResolvedJob
from raydp.driver.resolver import resolve_trial, with_cluster_devices
from raydp.driver.result import Outcome
from raydp.driver.resuming import requeued_sweep, sweep_to_resume, take_over, update_shown_values
from raydp.executors import TrialExecutor
from raydp.executors.loop import HEADLINE_METRICS, LoopExecutor
from raydp.executors.script import ScriptExecutor
from raydp.planners import PLANNERS
from raydp.planners.planner import Planner
from raydp.report.progress import ProgressDisplay
from raydp.tracking.experiments import chosen_experiment
from raydp.tracking.recovery import outwait_driver, recover
from raydp.tracking.store import Store
from raydp.tracking.sweep_log import SweepLog


def check_store(job: ResolvedJob, resume: bool | str, may_be_requeued: bool) -> bool | str:
    """Raises if the store will refuse a new sweep, and returns what to resume. That takes no Ray."""
    store = Store()
    if may_be_requeued and not isinstance(resume, str):
        resume = requeued_sweep(store, job) or resume
    if not resume:
        chosen_experiment(store, job.spec.name)
    return resume


def run_session(
    job: ResolvedJob,
    connect: Callable[[], ReplicaPool],
    checkpoints: Checkpoints,
    resume: bool | str,
    executor: Callable[[ReplicaPool], TrialExecutor] | None,
    display: ProgressDisplay,
    began: float,
) -> Outcome:
    """Runs a sweep, and returns its result and the lines that sum it up. A budget of time counts from `began`."""
    recover(store := Store())
    log, state, guard = None, SweepState(), None
    try:
        if resume:  # it is claimed first, so that what it has done cannot change after it is read
            sweep_id = sweep_to_resume(store, job, resume if isinstance(resume, str) else None)
            outwait_driver(store, sweep_id)
            log = SweepLog.reopen(store, sweep_id)
            job, state = take_over(job, log)
        pool = connect()
        _prepare_report()
        job, spent = with_cluster_devices(job, pool.inventory), spent_earlier(log, state)
        state.spent = spent + Amount(seconds=time.monotonic() - began)
        guard = BudgetGuard(pool, job.spec.budget, state.spent)
        planner, checks = _planner(job, pool, state), EquivalenceChecks(job, pool)
        if log:
            update_shown_values([*planner.grid, *planner.ask(state).trials], state, log)
        earlier = planner.ask(state).records(state)
        state.seconds = sum(record.wall_seconds or 0 for record in earlier) / job.spec.max_concurrent
        plan = planner.ask(state)
        waits = plan.pending_resources(state) or any(isinstance(each, TrialRecord) for each in plan.waiting(state))
        if waits and not job.spec.command:
            check_workload(job, planner.grid, state.records, pool, checks)
        log = log or SweepLog.begin(store, job.spec.name)
        log.describe(sweep_tags(job), sweep_files(job, pool.inventory), list(job.spec.axes), _headlines(job))
    except BaseException as error:
        if guard:
            guard.lift()
        if log:
            with contextlib.suppress(StorageError):
                log.end(None)
            log.close(CLOSING_SECONDS)
        if isinstance(error, Cancelled) and guard and guard.ran_out:
            raise job.spec.error("budget", "ran out while the workload was loading. Raise it.") from None
        raise

    checkpoints.sweep_id = log.sweep_id
    models, cleaner = LoggedModels(job.info()), CheckpointCleaner(checkpoints, log)
    loop = SweepLoop(
        planner=planner,
        plan=plan,
        state=state,
        executor=(executor or (ScriptExecutor if job.spec.command else LoopExecutor))(pool),
        pool=pool,
        checks=checks,
        checkpoints=checkpoints,
        listeners=[log, display, models, cleaner, *_optional_listeners(job, log, pool, spent)],
        tags=provenance_tags(job),
    )
    try:
        display.announce(log.sweep_id, plan, state, resumed=bool(resume))
        guard.run(loop)
        if not job.spec.command:  # a script saves its own
            models.save(loop, log)
        pool.close()  # devices cost money, and MLflow may be slow
        outcome = finish(job, loop, log)
    except BaseException as error:
        guard.lift()
        abandon(job, loop, log, error)
        raise
    cleaner.on_plan(loop.plan, state)  # now that MLflow has the last results
    return outcome


def _prepare_report() -> None:
    """Imports what it takes to draw the report. During the trials, that would disturb their timings."""
    with contextlib.suppress(Exception):  # which is reported at the end, and costs no result
        importlib.import_module("raydp.report.charts")


def _planner(job: ResolvedJob, pool: ReplicaPool, state: SweepState) -> Planner:
    sizes = MicroBatchSizes(job, pool, state.records.values())

    def resolve(settings: Settings, timing: bool = False) -> TrialSpec:
        return resolve_trial(job, pool.inventory, sizes.applied(settings), timing)

    grid, resolve_timing = resolve_grid(job, resolve), functools.partial(resolve, timing=True)
    return PLANNERS[job.spec.planner](job=job.spec, grid=grid, resolve=resolve, resolve_timing=resolve_timing)


def _headlines(job: ResolvedJob) -> tuple[str, ...]:
    """Returns the metrics that MLflow's table of trials shows."""
    name = job.spec.metric_name
    if job.spec.command:
        return (*([name] if name else []), "samples_per_sec", "measured_batch_size")
    if name:
        return (*(f"{split}_{name}" for split in HELD_OUT), "sec_per_epoch", "samples_per_sec")
    return HEADLINE_METRICS


def _optional_listeners(job: ResolvedJob, log: SweepLog, pool: ReplicaPool, spent: Amount) -> list[Listener]:
    """Returns the listeners that only some jobs have."""
    listeners: list[Listener] = [MetricCheck()] if job.spec.metric else []
    if job.spec.auto:
        listeners.append(Ledger(pool, log, spent))
    if job.spec.search:
        from raydp.planners.study import StudyWriter  # only a search imports Optuna

        listeners.append(StudyWriter(job.spec, log.sweep_id))
    return listeners
