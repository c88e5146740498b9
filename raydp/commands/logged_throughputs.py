"""Gathers the throughput at each device count from logs and imported runs, for `raydp predict`."""

import itertools
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from raydp.analysis.steady import steady_speed
from raydp.commands.loading import load_runs
from raydp.core.comparable import AS_PRINTED, PER_DEVICE, ComparableRun, SpeedOf
from raydp.core.errors import InputError
from raydp.logs.stated import is_of_unknown_devices, with_ranks, with_speed_of
from raydp.logs.throughputs import MAX_SPREAD

_UNITS = ("samples/s", "tokens/s")


@dataclass(frozen=True, kw_only=True)
class LoggedThroughputs:
    """The mean throughput at each device count, with what it rests on."""

    rates: dict[int, float]
    unit: str  # samples or tokens
    batches: dict[int, int]  # the global batch at each device count, or nothing unless all of them are known
    notes: list[str]


def logged_throughputs(references: Sequence[str], ranks: Sequence[int], speed_of: SpeedOf | None) -> LoggedThroughputs:
    """Returns the throughputs of the logs or runs in `references`. `ranks` is empty, or has the devices of each."""
    if ranks and len(ranks) != len(references):
        raise InputError(f"--ranks: give one count for each of the {len(references)} logs, in their order.")
    if len(set(references)) < len(references):
        raise InputError("A log is named twice, which is no repeat.")
    runs = [_one_run(each, count, speed_of) for each, count in itertools.zip_longest(references, ranks)]
    timed = [(run, _rate(run)) for run in runs]
    if unknown := [run.name for run in runs if not run.ranks]:
        remedy = (
            f"Give the count of every log, in order, as in --ranks {','.join(str(8 << n) for n in range(len(runs)))}."
        )
        raise InputError(f"How many devices ran? That is not stated in {', '.join(unknown)}. {remedy}")
    if unknown := [run.name for run in runs if is_of_unknown_devices(run)]:
        remedy = "That is not stated, so give --speed-of one or --speed-of all."
        raise InputError(f"Is the speed in {', '.join(unknown)} that of one device, or of all? {remedy}")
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
    return LoggedThroughputs(rates=means, unit=units[0].removesuffix("/s"), batches=_batches(runs), notes=_notes(runs))


def _one_run(reference: str, ranks: int | None, speed_of: SpeedOf | None) -> ComparableRun:
    run, *others = load_runs(reference, None)
    if others:
        remedy = f"Choose one, as in {reference}#1." if os.path.exists(reference) else "Give a sweep by itself."
        raise InputError(f"{reference} holds {len(others) + 1} runs. {remedy}")
    try:
        return with_ranks(with_speed_of(run, speed_of), ranks)
    except InputError as error:
        raise InputError(f"{reference}: {error}") from None


def _rate(run: ComparableRun) -> float:
    """Returns a run's steady rate. Raises `InputError` if it has none that can be set against other device counts."""
    if not run.rates:
        remedy = "If it prints one, store it with `raydp import --pattern`, with the group rate, seconds or ms."
        raise InputError(f"{run.name} has no throughput or step time under a name such as img/s or ms/step. {remedy}")
    if run.rate_unit == "steps/s":
        remedy = "Store it with `raydp import --batch-size`, and give that run's id."
        raise InputError(f"{run.name} has step times, but does not say how many samples a step has. {remedy}")
    if run.rate_unit.removesuffix(PER_DEVICE).removesuffix(AS_PRINTED) not in _UNITS:
        raise InputError(
            f"{run.name} has its speed in {run.rate_unit}. Put the throughputs of all devices in a CSV file."
        )
    if not (steady := steady_speed(run)):
        raise InputError(f"{run.name} has too few rates, or they never settle.")
    return steady.rate


def _batches(runs: Sequence[ComparableRun]) -> dict[int, int]:
    """Returns the global batch at each device count, if every run has one and the repeats agree on it."""
    stated = {(run.ranks or 0, run.facts.get("batch_size", "")) for run in runs}
    is_known = len(dict(stated)) == len(stated) and all(batch.isdecimal() for _, batch in stated)
    return {ranks: int(batch) for ranks, batch in sorted(stated)} if is_known else {}


def _notes(runs: Sequence[ComparableRun]) -> list[str]:
    """Returns what the logs say that bears on their speeds, without advice on flags that have now been given."""
    notes = [note for run in runs for note in run.notes if "speed" in note and " --" not in note]
    if len(trainers := sorted({run.facts.get("trainer", "") for run in runs} - {""})) > 1:
        notes.append(f"The logs are from {' and '.join(trainers)}. Check that they are of one job.")
    notes += [f"{run.name} is {' and '.join(run.caveats)}." for run in runs if run.caveats]
    return list(dict.fromkeys(notes))
