"""The main job: check, connect, run the trials, and put the results together."""

import contextlib
from collections.abc import Sequence
from os import PathLike

from raydp.cluster.pool import open_pool
from raydp.core.errors import StorageError
from raydp.core.records import RESULTS
from raydp.driver.checkpoints import Checkpoints
from raydp.driver.finalize import CLOSING_SECONDS, Ending
from raydp.driver.interruption import interruptible
from raydp.driver.loop import Runner
from raydp.driver.preflight import fit_grid, try_loading
from raydp.driver.provenance import provenance_tags, sweep_files, sweep_tags
from raydp.driver.resolved_job import ResolvedJob, resolve_job
from raydp.driver.resolver import Fitted, Fitter
from raydp.driver.result import SweepResult
from raydp.job.job import Job, as_spec
from raydp.planners.factored import Factored
from raydp.planners.grid import Agenda
from raydp.report.progress import Display
from raydp.tracking.recovery import recover
from raydp.tracking.store import Store, StoredTrial
from raydp.tracking.sweep_log import SweepLog


def sweep(job: Job | str | PathLike[str], *, address: str | None = None, resume: bool | str = False) -> SweepResult:
    """Runs a `Job`, a job file or a built-in job, and returns what `raydp sweep --json` prints.

    `address` is a Ray cluster's. `resume` continues the job's latest sweep, or the one with that id.
    Bad input raises `InputError`; a trial that fails is a result with that status.
    """
    plan = resolve_job(as_spec(job), address)
    return run_sweep(plan, address, resume)[0]


def run_sweep(plan: ResolvedJob, address: str | None, resume: bool | str) -> tuple[SweepResult, list[str]]:
    """The result, and the same in words."""
    with interruptible(), Display() as display, contextlib.ExitStack() as stack:
        checkpoints = Checkpoints(plan.job, display.tell, resuming=bool(resume))
        store = Store()
        recover(store, display.tell)
        log, stored = None, {}
        try:
            if resume:  # claimed first, so that what it has done cannot change after it is read
                earlier = store.find_sweep(plan.job.name, resume if isinstance(resume, str) else None)
                log = SweepLog.reopen(store, earlier.info.run_id, display.tell)
                stored = store.trials(earlier)
            pool = stack.enter_context(open_pool(address, display.tell))
            fitter = Fitter(plan, pool.inventory)
            grid = fit_grid(plan, fitter, display.tell)
            agenda = _agenda(plan, grid, stored, fitter, display)
            if agenda.coming() or agenda.derivable():
                try_loading(plan, grid, agenda.known, pool, display.tell)
            log = log or SweepLog.begin(store, plan.job.name, display.tell)
            log.describe(sweep_tags(plan), sweep_files(plan, pool.inventory), list(plan.job.axes))
        except BaseException:
            if log:
                with contextlib.suppress(StorageError):
                    log.end(None)
                log.close(CLOSING_SECONDS)
            raise

        runner = Runner(agenda, pool, log, checkpoints, display, provenance_tags(plan))
        ending = Ending(plan, agenda, store, log, display)
        try:
            agenda.begin(log.sweep_id)
            done = sum(not record.trial.timing for record in agenda.records())
            display.sweep_started(log.sweep_id, done, agenda.total, bool(resume), finished=not agenda.coming())
            runner.run(plan.job.max_concurrent)
            ending.log_best_model(pool, runner.best_weights)
            pool.close()  # devices cost money, and MLflow may be slow
            result = ending.finish()
        except BaseException as error:
            ending.abandon(error)
            raise
        runner.discard_checkpoints()
        return result


def _agenda(
    plan: ResolvedJob, grid: Sequence[Fitted], stored: dict[str, StoredTrial], fitter: Fitter, display: Display
) -> Agenda:
    kept = {key: each.record for key, each in stored.items() if each.record and each.record.status in RESULTS}
    if plan.job.search:
        from raydp.planners.search import Searching

        return Searching(plan, grid, kept, {key: each.tags for key, each in stored.items()}, fitter, display.tell)
    return Factored(grid, kept, fitter) if plan.job.factored else Agenda(grid, kept)
