"""Gathers the throughput at each device count from logs and imported runs, for `raydp predict`."""

import itertools
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from raydp.analysis.steady import steady_speed
from raydp.commands.loading import load_runs
from raydp.core.comparable import PER_DEVICE, ComparableRun
from raydp.core.errors import InputError
from raydp.logs.reading import with_ranks
from raydp.logs.throughputs import MAX_SPREAD

_UNITS = ("samples/s", "tokens/s")


@dataclass(frozen=True, kw_only=True)
class LoggedThroughputs:
    """The mean throughput at each device count, with what it rests on."""

    rates: dict[int, float]
    unit: str  # samples or tokens
    notes: list[str]


def logged_throughputs(references: Sequence[str], ranks: Sequence[int]) -> LoggedThroughputs:
    """Returns the throughputs of the logs or runs in `references`. `ranks` is empty, or has the devices of each."""
    if ranks and len(ranks) != len(references):
        raise InputError(f"--ranks: give one count for each of the {len(references)} logs, in their order.")
    if len(set(references)) < len(references):
        raise InputError("A log is named twice, which is no repeat.")
    runs = [_one_run(each, count) for each, count in itertools.zip_longest(references, ranks)]
    timed = [(run, _rate(run)) for run in runs]
    if unknown := [run.name for run in runs if not run.ranks]:
        remedy = (
            f"Give the count of every log, in order, as in --ranks {','.join(str(8 << n) for n in range(len(runs)))}."
        )
        raise InputError(f"How many devices ran? That is not stated in {', '.join(unknown)}. {remedy}")
    if len(units := sorted({run.rate_unit for run in runs})) > 1:
        raise InputError(f"The speeds are in different units: {' and '.join(units)}.")
    repeats: dict[int, list[float]] = {}
    for run, rate in timed:
        repeats.setdefault(run.ranks or 0, []).append(rate)
    for devices, rates in repeats.items():
        if max(rates) > MAX_SPREAD * min(rates):
            problem = (
                f"The speeds on {devices} devices are too far apart to be repeats: {min(rates):g} and {max(rates):g}"
            )
            raise InputError(f"{problem}. Keep only the runs of one model and one batch setting.")
    if len(repeats) < 2:
        raise InputError(f"A trend needs runs at two device counts or more, and all of these are on {runs[0].ranks}.")
    means = {devices: statistics.fmean(repeats[devices]) for devices in sorted(repeats)}
    return LoggedThroughputs(rates=means, unit=units[0].removesuffix("/s"), notes=_notes(runs))


def _one_run(reference: str, ranks: int | None) -> ComparableRun:
    run, *others = load_runs(reference, None)
    if others:
        remedy = f"Choose one, as in {reference}#1." if os.path.exists(reference) else "Give a sweep by itself."
        raise InputError(f"{reference} holds {len(others) + 1} runs. {remedy}")
    try:
        return with_ranks(run, ranks)
    except InputError as error:
        raise InputError(f"{reference}: {error}") from None


def _rate(run: ComparableRun) -> float:
    """Returns a run's steady rate. Raises `InputError` if it has none that can be set against other device counts."""
    if not run.rates:
        raise InputError(f"{run.name} has no throughput or step time.")
    if run.rate_unit == "steps/s":
        remedy = "Store it with `raydp import --batch-size`, and give that run's id."
        raise InputError(f"{run.name} has step times, but does not say how many samples a step has. {remedy}")
    if run.rate_unit.removesuffix(PER_DEVICE) not in _UNITS:
        raise InputError(
            f"{run.name} has its speed in {run.rate_unit}. Put the throughputs of all devices in a CSV file."
        )
    if not (steady := steady_speed(run)):
        raise InputError(f"{run.name} has too few rates, or they never settle.")
    return steady.rate


def _notes(runs: Sequence[ComparableRun]) -> list[str]:
    """Returns what the logs say that bears on their speeds."""
    notes = [note for run in runs for note in run.notes if "speed" in note and "--ranks" not in note]
    if all("batch_size" in run.facts for run in runs):
        batches = sorted({(run.ranks or 0, run.facts["batch_size"]) for run in runs})
        notes.append(f"The global batch is {', '.join(f'{batch} on {ranks}' for ranks, batch in batches)} devices.")
    notes += [f"{run.name} is {' and '.join(run.caveats)}." for run in runs if run.caveats]
    return list(dict.fromkeys(notes))
