"""The `raydp` command. Each command imports what it needs when it runs, so `--help` answers at once."""

import atexit
import gc
import io
import os
import sys
import threading
from typing import Annotated

import typer

import raydp
from raydp.cli import allreduce, compare, doctor, import_, predict, report, sweep, ui, verify

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(cls=sweep.WithScript)(sweep.sweep)
app.command()(report.report)
app.command()(predict.predict)
app.command()(verify.verify)
app.command()(allreduce.allreduce)
app.command("import")(import_.import_logs)
app.command()(compare.compare)
app.command()(doctor.doctor)
app.command()(ui.ui)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"raydp {raydp.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """On how many devices, at what batch size and learning rate, should this PyTorch model train?"""


def _start_and_end_quickly() -> None:
    """Spares a command seconds of needless work. It changes the whole process, so the Python API does without it."""
    gc.set_threshold(100_000)  # or the collector walks the large libraries again and again while they are imported
    atexit.register(gc.freeze)  # or it walks them all once more as Python exits


def main() -> None:
    """Runs the `raydp` command. Characters that the terminal cannot show, such as ±, are escaped and cause no error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    _start_and_end_quickly()
    try:
        app(prog_name="raydp")
    except SystemExit as ending:
        was_signalled = isinstance(ending.code, int) and ending.code > 128
        if was_signalled and any(thread.name.startswith("raydp-") for thread in threading.enumerate()):
            os._exit(int(ending.code or 0))  # Python's own exit crashes while a thread waits for a Ray that has died
        raise
