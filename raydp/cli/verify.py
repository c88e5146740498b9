"""Defines the arguments and the exit status of `raydp verify`."""

from typing import Annotated

import typer

from raydp.cli.common import Address, AsJson, JobArgument, Overrides, load_resolved_job, show, working


def verify(
    job: JobArgument,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to compare, besides the epoch's last.")] = 3,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Check that a job's model trains the same on several devices as on one."""
    with working():
        resolved = load_resolved_job(job, overrides, address)
        from raydp.commands.verify import run_verify, verdict_lines

        checks = run_verify(resolved, address, steps)
    equivalent = all(check.equivalent for check in checks)
    document = {"equivalent": equivalent, "checks": [check.as_json() for check in checks]}
    show(as_json, document, verdict_lines(checks))
    raise typer.Exit(0 if equivalent else 1)
