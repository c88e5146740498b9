"""Defines the arguments and the exit status of `raydp doctor`."""

from typing import Annotated

import typer

from raydp.cli.common import Address, AsJson, Overrides, load_resolved_job, show, working


def doctor(
    job: Annotated[
        str | None, typer.Argument(metavar="[JOB]", help="Also load this job's workload on every node.")
    ] = None,
    overrides: Overrides = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Check MLflow and every node, run an allreduce across the nodes, and say what to fix."""
    with working():
        resolved = load_resolved_job(job, overrides, address) if job else None
        from raydp.commands.doctor import diagnosis_lines, run_doctor

        findings = run_doctor(resolved, address)
    fit = all(finding.fix is None for finding in findings)
    show(as_json, {"fit": fit, "findings": [each.as_json() for each in findings]}, diagnosis_lines(findings))
    raise typer.Exit(0 if fit else 1)
