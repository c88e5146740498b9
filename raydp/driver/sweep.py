"""Begins a sweep. With the home's own store, it starts Ray and the replicas first, and imports MLflow meanwhile."""

import contextlib
import functools
import time
from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING

from raydp.cluster.pool import ReplicaPool, open_pool
from raydp.core import slurm
from raydp.core.messages import show_messages
from raydp.driver.checkpoints import Checkpoints
from raydp.driver.head_start import start_first_replicas
from raydp.driver.interruption import interruptible
from raydp.driver.resolved_job import ResolvedJob, resolve_job
from raydp.executors import TrialExecutor
from raydp.job.job import Job, as_spec
from raydp.report.progress import ProgressDisplay
from raydp.tracking.location import is_in_home, tracking_uri

if TYPE_CHECKING:
    from raydp.driver.result import Outcome, SweepResult


def sweep(job: Job | str | PathLike[str], *, address: str | None = None, resume: bool | str = False) -> "SweepResult":
    """Runs a `Job`, a job file or a built-in job, and returns what `raydp sweep --json` prints.

    `address` is that of a Ray cluster. `resume` continues the job's latest sweep, or the one with that id.
    Bad input raises `InputError`. A trial that fails raises nothing, and is returned with the status `failed`.
    A private Ray that it has started stays up for the next sweep, until this process ends.
    """
    return run_sweep(resolve_job(as_spec(job), address), address, resume, keep_ray=True)[0]


def run_sweep(
    job: ResolvedJob,
    address: str | None = None,
    resume: bool | str = False,
    executor: Callable[[ReplicaPool], TrialExecutor] | None = None,
    keep_ray: bool = False,
) -> "Outcome":
    """Runs a sweep, and returns its result and the lines that sum it up."""
    show_messages()
    began = time.monotonic()
    with interruptible(), ProgressDisplay() as display, contextlib.ExitStack() as stack:
        if address == slurm.ADDRESS or not is_in_home(tracking_uri()):
            from raydp.driver.session import check_store

            resume = check_store(job, resume, may_be_requeued=address == slurm.ADDRESS)
        checkpoints = Checkpoints(job.spec, resuming=bool(resume))
        connect = functools.cache(lambda: stack.enter_context(open_pool(address, keep_ray)))
        if not resume:  # there may be no sweep to resume, or nothing left to run in it
            start_first_replicas(job, connect())
        from raydp.driver.session import run_session

        return run_session(job, connect, checkpoints, resume, executor, display, began)
