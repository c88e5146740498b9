"""Defines the arguments and the exit status of `raydp import`."""

from pathlib import Path
from typing import Annotated

import typer

from raydp.cli.common import AsJson, PatternOption, SpeedOfOption, show, working
from raydp.core.comparable import IMPORT_EXPERIMENT


def import_logs(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Logs of trainers, or of nccl-tests.")],
    pattern: PatternOption = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=10**7, help="How many devices ran, where the log does not say.")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, max=2**40, help="The samples of a step on all devices, for a log of step times."),
    ] = None,
    speed_of: SpeedOfOption = None,
    name: Annotated[str, typer.Option(help="The MLflow experiment.")] = IMPORT_EXPERIMENT,
    as_json: AsJson = False,
) -> None:
    """Read other tools' logs into MLflow. Exits 1 if one shows a failed validation."""
    with working():
        from raydp.commands.import_logs import run_as_json, run_import, run_in_words
        from raydp.tracking.links import how_to_open

        uri, link, saved = run_import(files, pattern, ranks, batch_size, speed_of, name)
    lines = [*(line for each in saved for line in run_in_words(*each)), *how_to_open(uri, link)]
    show(as_json, {"tracking_uri": uri, "runs": [run_as_json(*each) for each in saved]}, lines)
    raise typer.Exit(int(any(run.failure for _, run in saved)))
