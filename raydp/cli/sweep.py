"""Defines the arguments and the exit status of `raydp sweep`."""

import dataclasses
import re
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from raydp.cli.common import Address, AsJson, Overrides, show, working
from raydp.core.errors import InputError
from raydp.core.messages import logger
from raydp.core.slurm import slurm_job
from raydp.driver.resolved_job import resolve_job
from raydp.job.job import JobSpec, load_job, script_job


class WithScript(TyperCommand):
    """Keeps the words after `--` apart, as the script's command. The parser would mix them with the overrides."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parses the arguments before `--`."""
        if "--" in args:
            args, ctx.meta["script"] = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)


def sweep(
    context: typer.Context,
    job: Annotated[
        str | None, typer.Argument(metavar="[JOB]", help="A job file, or a built-in job such as lenet.")
    ] = None,
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue this job's latest sweep, or the one whose id follows.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the trials, and estimate their cost.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Try a step and an evaluation in this process, and list the problems.")
    ] = False,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Train every trial of a job, and record accuracy, speed and scaling in MLflow.

    To sweep your own script, end with its command: raydp sweep devices=1,2 lr=0.1,0.3 -- train.py --lr {lr}
    """
    words, script = overrides or [], context.meta.get("script")
    if script is not None and job and ("=" in job or re.fullmatch("[0-9a-f]{32}", job)):  # a script needs no job file
        words, job = [job, *words], None
    sweep_id = next((word for word in words if resume and "=" not in word), None)
    with working():
        if check and (dry_run or resume):
            raise InputError("--check runs no sweep, so it cannot go with --dry-run or --resume.")
        resolved = resolve_job(_job(job, [word for word in words if word != sweep_id], script), address)
    if check:
        with working():
            from raydp.commands.check import check as check_workload

            document, lines = check_workload(resolved)
        show(as_json, document, lines)
        raise typer.Exit(2 if document["problems"] else 0)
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
                if slurm_job():
                    logger.warning("Stopped before the first trial. If the job's time limit did that, raise --time.")
                raise
            (result, lines), status = interruption.outcome, interruption.exit_status
    if status:
        drop_closed_output()
    show(as_json, dataclasses.asdict(result), ["", *lines])
    raise typer.Exit(status or int(any(trial.status == "failed" for trial in result.trials)))


def _job(reference: str | None, overrides: list[str], script: list[str] | None) -> JobSpec:
    if script:
        return script_job(reference, overrides, script)
    if reference is None or script is not None:
        raise InputError("Give a job file, a built-in job such as lenet, or a script's command after `--`.")
    return load_job(reference, overrides)
