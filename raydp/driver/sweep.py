"""The main job: check, connect, run the trials, and put the results together."""

import contextlib
from collections.abc import Sequence
from os import PathLike

from raydp.cluster.pool import Pool, Unavailable, open_pool
from raydp.cluster.team import TeamError
from raydp.driver.checkpoints import Checkpoints
from raydp.driver.ending import CLOSING_SECONDS, Ending
from raydp.driver.fitting import Fitted, Fitter
from raydp.driver.interruption import interruptible
from raydp.driver.plan import Plan, make_plan
from raydp.driver.provenance import provenance_tags, sweep_files, sweep_tags
from raydp.driver.result import SweepResult
from raydp.driver.runner import Runner
from raydp.errors import InputError, StorageError
from raydp.job.job import Job, as_spec
from raydp.records import RESULTS
from raydp.report.progress import Display
from raydp.report.summary import Summary
from raydp.secrets import without_passwords
from raydp.tracking.recovery import recover
from raydp.tracking.store import Store
from raydp.tracking.sweep_log import SweepLog


def sweep(job: Job | str | PathLike[str], *, address: str | None = None, resume: bool | str = False) -> SweepResult:
    """Runs a `Job`, a job file or a built-in job, and returns what `raydp sweep --json` prints.

    `address` is a Ray cluster's. `resume` continues the job's latest sweep, or the one with that id.
    Bad input raises `InputError`; a trial that fails is a result with that status.
    """
    plan = make_plan(as_spec(job), address)
    return run_sweep(plan, address, resume)[0]


def run_sweep(plan: Plan, address: str | None, resume: bool | str) -> tuple[SweepResult, Summary]:
    with interruptible(), Display() as display, contextlib.ExitStack() as stack:
        checkpoints = Checkpoints(plan.job, display.tell, resuming=bool(resume))
        store = Store()
        recover(store, display.tell)
        log, kept = None, {}
        try:
            if resume:  # claimed first, so that what it has done cannot change after it is read
                earlier = store.find_sweep(plan.job.name, resume if isinstance(resume, str) else None)
                log = SweepLog.reopen(store, earlier.info.run_id, display.tell)
                kept = {each.trial.key: each for each in store.records(earlier).values() if each.status in RESULTS}
            pool = stack.enter_context(open_pool(address, display.tell))
            trials = _fit(plan, pool, display)
            to_run = [fitted for fitted in trials if fitted.trial.key not in kept]
            _try_loading(to_run, pool, display)
            log = log or SweepLog.begin(store, plan.job.name, display.tell)
            log.describe(sweep_tags(plan), sweep_files(plan, pool.inventory))
        except BaseException:
            if log:
                with contextlib.suppress(StorageError):
                    log.end(None)
                log.close(CLOSING_SECONDS)
            raise

        runner = Runner(pool, log, checkpoints, display, provenance_tags(plan), kept)
        ending = Ending(plan, trials, store, log, runner, display)
        try:
            display.sweep_started(log.sweep_id, [fitted.trial for fitted in to_run], len(trials), bool(resume))
            runner.run(to_run, plan.job.max_concurrent)
            ending.log_best_model(pool)
            pool.close()  # devices cost money, and MLflow may be slow
            result = ending.finish()
        except BaseException as error:
            ending.abandon(error)
            raise
        runner.discard_checkpoints()
        return result


def _fit(plan: Plan, pool: Pool, display: Display) -> list[Fitted]:
    fitter = Fitter(plan, pool.inventory)
    trials = list({fitted.trial.key: fitted for fitted in map(fitter.fit, plan.grid)}.values())
    if all(fitted.obstacle for fitted in trials):
        raise InputError("\n".join(dict.fromkeys(str(fitted.obstacle) for fitted in trials)))
    if plan.grid[0].accelerator == "auto" and trials[0].need.accelerator == "cpu":
        display.tell("No GPU was found, so this runs on CPU cores.")
    return trials


def _try_loading(trials: Sequence[Fitted], pool: Pool, display: Display) -> None:
    """A workload that cannot load is bad input, unless other trials load it with other arguments."""
    runnable = [fitted for fitted in trials if not fitted.obstacle]
    if not runnable:
        return
    first = runnable[0]
    alike = [fitted for fitted in runnable if _loads_like(fitted, first)]
    # With nodes that are there already, it costs nothing to start all the replicas at once.
    largest = first if pool.inventory.can_grow else max(alike, key=lambda fitted: fitted.need.devices)
    display.tell("Starting replicas and loading data.")
    try:
        with pool.team(largest.need, first.trial.settings.timeout_seconds) as team:
            team.load(largest.assignment)
    except TeamError as error:
        if error.blame != "lost" and all(_loads_like(fitted, first, anywhere=True) for fitted in runnable):
            raise InputError(without_passwords(str(error))) from None
    except Unavailable:
        pass  # the trial will say so


def _loads_like(one: Fitted, other: Fitted, anywhere: bool = False) -> bool:
    names: tuple[str, ...] = ("args", "data", "train_samples", "test_samples", "accelerator", "env")
    names += () if anywhere else ("cpus_per_device", "devices_per_node")
    return all(getattr(one.assignment.settings, name) == getattr(other.assignment.settings, name) for name in names)
