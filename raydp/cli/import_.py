"""`raydp import`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from raydp.cli.common import AsJson, PatternOption, show, working


def import_logs(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Logs of nccl-tests, torch_xla and others.")],
    pattern: PatternOption = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="How many devices ran, where the log does not say.")] = None,
    name: Annotated[str, typer.Option(help="The MLflow experiment.")] = "imported",
    as_json: AsJson = False,
) -> None:
    """Read other tools' logs into MLflow. Exits 1 if one shows a failed validation."""
    with working():
        from raydp.commands.import_logs import run_as_json, run_in_words
        from raydp.logs.reading import read_log

        runs = []
        for file in files:  # all are read first, so that a bad one stores nothing
            found, skipped = read_log(file, pattern, ranks)
            runs += found
            print("".join(f"{file}: {note}\n" for note in skipped), end="", file=sys.stderr)
        from raydp.tracking.comparable_runs import save_run
        from raydp.tracking.store import Store

        store = Store()
        saved = [(save_run(store, name, run), run) for run in runs]
    lines = [*(line for each in saved for line in run_in_words(*each)), f"Results are in {store.uri}"]
    show(as_json, {"tracking_uri": store.uri, "runs": [run_as_json(*each) for each in saved]}, lines)
    raise typer.Exit(int(any(run.failure for run in runs)))
