"""Begins a sweep. It starts Ray and the replicas first, and imports MLflow and the rest while those get ready."""

from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING

from raydp.cluster.pool import ReplicaPool, open_pool
from raydp.core.messages import show_messages
from raydp.driver.head_start import start_first_replicas
from raydp.driver.interruption import interruptible
from raydp.driver.resolved_job import ResolvedJob, resolve_job
from raydp.executors import TrialExecutor
from raydp.job.job import Job, as_spec
from raydp.report.progress import ProgressDisplay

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
    with interruptible(), ProgressDisplay() as display, open_pool(address, keep_ray) as pool:
        if not resume:  # a resumed sweep may have nothing left to run
            start_first_replicas(job, pool)
        from raydp.driver.session import run_on_pool

        return run_on_pool(job, pool, resume, executor, display)
