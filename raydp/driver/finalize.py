"""Ends a sweep: writes the report and closes the runs, or says how to resume."""

import contextlib
import dataclasses
import math

from raydp.analysis.findings import Findings
from raydp.core.errors import InputError, StorageError
from raydp.core.formats import encode
from raydp.core.messages import logger
from raydp.driver.budget import Ledger
from raydp.driver.conclusions import conclusions
from raydp.driver.interruption import Interrupted
from raydp.driver.loop import SweepLoop
from raydp.driver.resolved_job import ResolvedJob
from raydp.driver.result import Outcome, sweep_outcome, sweep_report
from raydp.report.files import write_report
from raydp.tracking.store import INFO_FILE
from raydp.tracking.sweep_log import SweepLog

CLOSING_SECONDS = 2.0  # `ray job stop` allows three


def finish(job: ResolvedJob, loop: SweepLoop, log: SweepLog) -> Outcome:
    """Stores the answer and the report of a sweep whose trials have all ended, and closes its run."""
    findings = _findings(job, loop, ended=True)
    delivered = log.deliver()  # the description and the report need the runs' ids
    log.put(conclusions(findings, log.as_opened, log.run_id))
    files: dict[str, bytes] = {}
    try:
        files = sweep_report(findings, log.as_opened, log.store.uri, log.run_id, just_ended=True)
    except Exception as error:  # the results do not depend on it
        logger.warning(f"The report could not be made: {error!r}")
    page = write_report(log.sweep_id, files) if files else None
    for listener in loop.listeners:
        files |= listener.files()
    log.add_files({INFO_FILE: encode(findings.info)})  # by itself, as a server may refuse the larger ones
    log.add_files(files)
    log.end("FAILED" if any(record.status == "failed" for record in findings.trials) else "FINISHED")
    log.close(math.inf if delivered else CLOSING_SECONDS)
    return sweep_outcome(findings, log.as_opened, log.store.uri, page, log.run_id)


def abandon(job: ResolvedJob, loop: SweepLoop, log: SweepLog, error: BaseException) -> None:
    """Closes the run of a sweep that `error` has stopped, and says how to resume it."""
    with contextlib.suppress(StorageError):
        log.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
    resume = job.spec.command_line("--resume", log.sweep_id) or f"raydp.sweep(job, resume={log.sweep_id!r})"
    if not isinstance(error, InputError):  # which says what to change first
        as_a_job = f"submit the SLURM job again with --resume {log.sweep_id}, unless it has been requeued."
        logger.warning(f"Stopped. To go on: {as_a_job if log.store.me.slurm_job else resume}")
    log.close(CLOSING_SECONDS)
    if isinstance(error, Interrupted):
        error.outcome = sweep_outcome(_findings(job, loop, ended=False), log.as_opened, log.store.uri, None, log.run_id)


def _findings(job: ResolvedJob, loop: SweepLoop, ended: bool) -> Findings:
    keys = tuple(each.trial.key for each in loop.plan.trials)
    info = dataclasses.replace(job.info(), keys=keys, ended=ended)
    if info.auto:
        (spent,) = (each.spent for each in loop.listeners if isinstance(each, Ledger))
        info = dataclasses.replace(
            info, auto=dataclasses.replace(info.auto, spent=spent, shortfall=loop.plan.shortfall)
        )
    return Findings(info, loop.plan.records(loop.state))
