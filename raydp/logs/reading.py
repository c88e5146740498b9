"""Reads a file with whichever readers know its lines, and works out each run's figures."""

import dataclasses
from pathlib import Path

from raydp.analysis.bandwidth import fit_curve
from raydp.analysis.steady import steady_state
from raydp.core.comparable import ComparableRun
from raydp.core.errors import InputError
from raydp.logs.collector import Damaged, Reader
from raydp.logs.loss_lines import LossLines, Pattern
from raydp.logs.nccl_tests import NcclTests
from raydp.logs.tables import Tables
from raydp.logs.text import Skipped, read_lines
from raydp.logs.torch_xla import TorchXla
from raydp.logs.wav2letter import Wav2Letter


def read_log(path: Path, pattern: str | None = None, ranks: int | None = None) -> tuple[list[ComparableRun], list[str]]:
    """The runs in a file, and what was skipped. `ranks` is what the user knows and the log may not say."""
    readers: list[Reader] = (
        [Pattern(pattern)] if pattern else [TorchXla(), Wav2Letter(), NcclTests(), Tables(), LossLines()]
    )
    skipped = Skipped()
    try:
        for line in read_lines(path, skipped):
            try:
                if not any(reader.take(line) for reader in readers):
                    skipped.add(line.number, "no measurement")
            except Damaged as damage:
                skipped.add(line.number, str(damage))
            except InputError:
                raise
            except (ValueError, OverflowError):
                skipped.add(line.number, "a number is out of range")
        runs = [run for reader in readers for run in reader.runs()]
        if not runs:
            known = "nccl-tests, torch_xla, wav2letter, lines with a step and a loss, and CSV or JSON Lines with those"
            advice = "--pattern matches no line." if pattern else f"raydp knows {known}. For others, give a --pattern."
            raise InputError(" ".join(["has nothing to read.", *skipped.notes(), advice]))
        runs = [_with_ranks(run, ranks) for run in runs]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    names = [
        path.name if len(runs) == 1 else f"{path.name} #{index} {run.name}".strip() for index, run in enumerate(runs, 1)
    ]
    return [
        with_metrics(dataclasses.replace(run, name=name)) for run, name in zip(runs, names, strict=True)
    ], skipped.notes()


def _with_ranks(run: ComparableRun, ranks: int | None) -> ComparableRun:
    if ranks is None or ranks == run.ranks:
        return run
    if run.ranks and (run.rows or ranks < run.ranks):
        raise InputError(f"shows {run.ranks} ranks, not the {ranks} of --ranks.")
    rates = {step: rate * ranks / run.ranks for step, rate in run.rates.items()} if run.ranks else run.rates
    return dataclasses.replace(run, ranks=ranks, rates=rates)


def with_metrics(run: ComparableRun) -> ComparableRun:
    metrics, notes = run.metrics | fit_curve(run.rows), run.notes
    if run.rows and "peak_busbw" not in metrics:
        notes += ("Its sizes are too small to show a bandwidth.",)
    if run.rates and run.rate_unit == "samples/s":
        if steady := steady_state(run.rates):
            metrics["samples_per_sec"] = steady.rate
        else:
            notes += ("Its rate never settles, so there is no samples_per_sec.",)
    facts = {"ranks": run.ranks, "operation": run.operation}
    return dataclasses.replace(
        run,
        metrics=metrics,
        notes=notes,
        facts=run.facts | {name: str(value) for name, value in facts.items() if value},
    )
