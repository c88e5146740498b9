"""Defines the arguments and the exit status of `raydp report`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from raydp.cli.common import AsJson, show, working


def report(
    sweep: Annotated[str | None, typer.Argument(help="A sweep's id, or a job's name. Default: the latest.")] = None,
    output: Annotated[Path | None, typer.Option(help="A folder for the files. Default: under RAYDP_HOME.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a sweep's answer, and write its report as HTML, Markdown and CSV."""
    with working():
        from raydp.commands.report import run_report

        result, lines = run_report(sweep, output)
    show(as_json, dataclasses.asdict(result), lines)
