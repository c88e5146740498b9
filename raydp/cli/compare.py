"""Defines the arguments and the exit status of `raydp compare`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from raydp.cli.common import AsJson, PatternOption, show, working
from raydp.core.errors import InputError


def compare(
    sides: Annotated[
        list[str], typer.Argument(metavar="A [B]...", help="Log files, run ids or sweep ids. A1,A2 are repeats.")
    ],
    tolerance: Annotated[str, typer.Option(help="The relative difference in loss that still matches.")] = "1%",
    threshold: Annotated[str, typer.Option(help="The change in throughput that counts.")] = "2%",
    steps: Annotated[
        str | None, typer.Option(metavar="FIRST:END", help="Compare losses at these steps, END excluded.")
    ] = None,
    pattern: PatternOption = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the losses or the curves in this .png, .svg or .pdf.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check whether two runs' losses differ, and whether B is slower. Exits 1 if so."""
    with working():
        limits = _fraction("--tolerance", tolerance), _fraction("--threshold", threshold), _steps(steps)
        if plot and (plot.suffix not in (".png", ".svg", ".pdf") or not plot.absolute().parent.is_dir()):
            raise InputError(f"--plot: {plot} is not a .png, .svg or .pdf in a folder that exists.")
        from raydp.commands import compare as command
        from raydp.commands.loading import load_sides

        result = command.compare(load_sides(sides, pattern), *limits)
        if plot:
            result.plot(plot)
    show(as_json, result.as_json(), result.lines(markdown))
    raise typer.Exit(0 if result.passed else 1)


def _fraction(flag: str, text: str) -> float:
    """Returns the fraction in `2%` or `0.02`."""
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = 0
    if not 0 < value < 1:
        raise InputError(f"{flag}: {text!r} is not between 0 and 1. Write 2% or 0.02.")
    return value


def _steps(text: str | None) -> range:
    """Returns the steps that `FIRST:END` selects. Either end may be left out."""
    if not (found := re.fullmatch(r"(?:(\d*):)?(\d*)", text or "")):
        raise InputError(f"--steps: {text!r} is not FIRST:END, as in 100:500, 100: or :50.")
    return range(int(found[1] or 0), int(found[2] or 2**62))
