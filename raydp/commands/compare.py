"""`raydp compare`: finds the two sides, and compares what both have. Files need no Ray, torch or store."""

import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from raydp.analysis.comparison import compare_losses, compare_speeds
from raydp.analysis.pairing import differences, grouped, lined_up, speed_settings, varied_settings
from raydp.core.comparable import ComparableRun
from raydp.core.errors import InputError
from raydp.logs.reading import read_log
from raydp.report.comparison import Comparison, LossPair


def load_sides(
    references: Sequence[str], pattern: str | None, tell: Callable[[str], None]
) -> list[list[ComparableRun]]:
    """A reference is a file, a run, a sweep, or several of those joined by commas, which are repeats."""
    sides = []
    for reference in references:
        parts = [reference] if os.path.exists(reference) else reference.split(",")
        if len(set(parts)) < len(parts):
            raise InputError(f"{reference} names a run twice, which is no repeat.")
        loaded = {part: load_runs(part, pattern, tell) for part in parts}
        for part, runs in loaded.items():
            if len(references) > 1 and len(runs) > 1 and os.path.exists(part) and not all(run.rows for run in runs):
                raise InputError(
                    f"{part} holds {len(runs)} runs. Choose with {part}#1, or list repeats: {part}#1,{part}#2."
                )
        sides.append([run for runs in loaded.values() for run in runs])
    runs = [run for side in sides for run in side]
    if all(run.rows for run in runs) or (len(sides) == 1 and len(runs) == 2):
        sides = [[run] for run in runs]
    if len(sides) == 1 or (len(sides) > 2 and not all(run.rows for run in runs)):
        found = f"{references[0]} holds {len(runs)}" if len(references) == 1 else f"{len(sides)} were given"
        raise InputError(f"compare needs two runs, or any number of allreduce curves, and {found}.")
    return sides


def load_runs(reference: str, pattern: str | None, tell: Callable[[str], None]) -> list[ComparableRun]:
    name, _, number = reference.rpartition("#")
    if not os.path.exists(reference) and number.isdecimal() and os.path.exists(name):
        runs = load_runs(name, pattern, tell)
        if not 1 <= int(number) <= len(runs):
            raise InputError(f"{reference}: {name} holds {len(runs)} runs, counted from 1.")
        return [runs[int(number) - 1]]
    if os.path.exists(reference):
        runs, skipped = read_log(Path(reference), pattern)
        for note in skipped:
            tell(f"{reference}: {note}")
        return runs
    if not re.fullmatch(r"[0-9a-f]{32}", reference):
        raise InputError(f"{reference} is neither a file nor the id of a run or a sweep.")
    from raydp.tracking.comparable_runs import load_runs_by_id
    from raydp.tracking.store import Store

    return load_runs_by_id(Store(must_exist=True), reference)


def compare(sides: list[list[ComparableRun]], tolerance: float, threshold: float, steps: range) -> Comparison:
    ones, others, *_ = sides
    runs = [run for side in sides for run in side]
    if all(run.rows for run in runs):
        if len(operations := {run.operation for run in runs} - {None}) > 1:
            raise InputError(
                f"These are curves of different collectives: {' and '.join(sorted(map(str, operations)))}."
            )
        return Comparison(sides, [], {}, differences(ones, others), 0)
    varied = varied_settings(ones, others)
    pairs, unpaired = grouped(ones, others, varied)
    losses = []
    for pair in pairs:
        for one, other in itertools.zip_longest(pair.ones, pair.others):
            one, other = lined_up(one or pair.ones[0], other or pair.others[0])
            if one.losses and other.losses:
                losses.append(
                    LossPair(pair.label, one, other, compare_losses(one.losses, other.losses, tolerance, steps))
                )
    first, second = ([run for run in side if run.rates] for side in (ones, others))
    speeds = {}
    if first and second:
        for group in grouped(first, second, speed_settings(varied))[0]:
            speeds[group.label] = compare_speeds(group.ones, group.others, threshold)
    if not losses and not speeds and not any(run.failure for run in runs):
        if not pairs:
            raise InputError(f"No trial of A has the same {', '.join(varied)} as a trial of B.")
        raise InputError(
            "A and B have nothing in common to compare: neither losses, nor rates, nor an allreduce curve."
        )
    return Comparison(sides, losses, speeds, differences(ones, others), unpaired)
