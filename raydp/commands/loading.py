"""Loads the runs that a command line names: logs, and the ids of stored runs."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from raydp.analysis.bandwidth import fit_curve
from raydp.core.comparable import ComparableRun, SpeedOf
from raydp.core.errors import InputError
from raydp.core.messages import logger
from raydp.logs.reading import read_log
from raydp.report.file_progress import file_progress


def read_runs(
    file: Path,
    pattern: str | None,
    ranks: int | None = None,
    batch_size: int | None = None,
    speed_of: SpeedOf | None = None,
) -> list[ComparableRun]:
    """Returns the runs in a log, and reports which lines were skipped."""
    with file_progress(file) as on_progress:
        runs, skipped = read_log(file, pattern, ranks, batch_size, speed_of, on_progress)
    for note in skipped:
        logger.info(f"{file}: {note}")
    return runs


def load_runs(reference: str, pattern: str | None) -> list[ComparableRun]:
    """Returns the runs in a log file, the one that `FILE#NUMBER` picks, or those of a stored run's or sweep's id."""
    if os.path.exists(reference):
        return read_runs(Path(reference), pattern)
    name, _, number = reference.rpartition("#")
    if number.isdecimal() and os.path.exists(name):
        runs = read_runs(Path(name), pattern)
        if not 1 <= int(number) <= len(runs):
            raise InputError(f"{reference}: {name} holds {len(runs)} runs, counted from 1.")
        return [runs[int(number) - 1]]
    if not re.fullmatch(r"[0-9a-f]{32}", reference):
        raise InputError(f"{reference} is neither a file nor the id of a run or a sweep.")
    from raydp.tracking.comparable_runs import load_runs_by_id
    from raydp.tracking.store import Store

    runs = load_runs_by_id(Store(read_only=True), reference)
    # A curve that an earlier release stored was fitted to other timings than those that are shown.
    return [dataclasses.replace(run, metrics=run.metrics | fit_curve(run)) for run in runs]


def load_sides(references: Sequence[str], pattern: str | None) -> list[list[ComparableRun]]:
    """Returns the runs of a comparison's sides. A reference names a file, run or sweep, or repeats joined by commas.

    Each allreduce curve is a side of its own, and so is each run of a single reference that holds two.
    """
    sides = []
    for reference in references:
        parts = [reference] if os.path.exists(reference) else reference.split(",")
        if len(set(parts)) < len(parts):
            raise InputError(f"{reference} names a run twice, which is no repeat.")
        loaded = {part: load_runs(part, pattern) for part in parts}
        for part, runs in loaded.items():
            if len(references) > 1 and len(runs) > 1 and os.path.exists(part) and not all(run.rows for run in runs):
                remedy = f"Choose with {part}#1, or list repeats: {part}#1,{part}#2."
                raise InputError(f"{part} holds {len(runs)} runs. {remedy}")
        sides.append([run for runs in loaded.values() for run in runs])
    runs = [run for side in sides for run in side]
    if all(run.rows for run in runs) or (len(sides) == 1 and len(runs) == 2):
        sides = [[run] for run in runs]
    if len(sides) == 1 or (len(sides) > 2 and not all(run.rows for run in runs)):
        found = f"{references[0]} holds {len(runs)}" if len(references) == 1 else f"{len(sides)} were given"
        raise InputError(f"compare needs two runs, or any number of allreduce curves, and {found}.")
    return sides
