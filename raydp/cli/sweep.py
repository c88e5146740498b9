"""Defines the arguments and the exit status of `raydp sweep`."""

import dataclasses
from typing import Annotated

import typer

from raydp.cli.common import Address, AsJson, JobArgument, Overrides, load_resolved_job, show, working


def sweep(
    job: JobArgument,
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue this job's latest sweep, or the one whose id follows.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the trials, and estimate their cost.")] = False,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Train every trial of a job, and record accuracy, speed and scaling in MLflow."""
    words = overrides or []
    sweep_id = next((word for word in words if resume and "=" not in word), None)
    with working():
        resolved = load_resolved_job(job, [word for word in words if word != sweep_id], address)
    if dry_run:
        with working():
            from raydp.commands import dry_run as command

            listing = command.dry_run(resolved)
        show(as_json, *listing)
        return
    with working():
        from raydp.driver.interruption import Interrupted, drop_closed_output
        from raydp.driver.sweep import run_sweep

        status = 0
        try:
            result, lines = run_sweep(resolved, address, sweep_id or resume)
        except Interrupted as interruption:
            if interruption.outcome is None:
                raise
            (result, lines), status = interruption.outcome, interruption.exit_status
    if status:
        drop_closed_output()
    show(as_json, dataclasses.asdict(result), ["", *lines])
    raise typer.Exit(status or int(any(trial.status == "failed" for trial in result.trials)))
