"""Reads a log with the readers that know its lines, and computes the metrics of each run in it."""

from dataclasses import replace
from pathlib import Path

from raydp.analysis.bandwidth import fit_curve
from raydp.analysis.steady import steady_state
from raydp.core.comparable import ComparableRun
from raydp.core.errors import InputError
from raydp.logs import loss_lines, nccl_tests, tables, torch_xla, wav2letter
from raydp.logs.reader import Reader
from raydp.logs.text import SkipLine, SkippedLines, read_lines

# Each line goes to the first reader that accepts it, so specific formats come before general ones.
READERS: list[type[Reader]] = [
    torch_xla.TorchXlaReader,
    wav2letter.Wav2LetterReader,
    nccl_tests.NcclTestsReader,
    tables.CsvReader,
    tables.JsonLinesReader,
    loss_lines.LossLineReader,
]


def read_log(path: Path, pattern: str | None = None, ranks: int | None = None) -> tuple[list[ComparableRun], list[str]]:
    """Returns the runs in a file, and notes on the lines that were skipped.

    `pattern` is a regular expression to use in place of the known formats. `ranks` is the number of devices that ran,
    for a log that does not say.
    """
    readers: list[Reader] = [loss_lines.PatternReader(pattern)] if pattern else [each(path.name) for each in READERS]
    try:
        skipped = _feed(readers, path)
        runs = [_with_ranks(run, ranks) for reader in readers for run in reader.runs()]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not runs:
        known = ", ".join(reader.description or reader.kind for reader in readers)
        advice = "--pattern matches no line." if pattern else f"raydp knows {known}. For others, give a --pattern."
        raise InputError(" ".join([f"{path}: has nothing to read.", *skipped, advice]))
    names = [f"{path.name} #{n} {run.name}".strip() if len(runs) > 1 else path.name for n, run in enumerate(runs, 1)]
    return [with_metrics(replace(run, name=name)) for run, name in zip(runs, names, strict=True)], skipped


def _feed(readers: list[Reader], path: Path) -> list[str]:
    """Offers each line of the file to the readers, and returns notes on the lines that none could use."""
    skipped = SkippedLines()
    for line in read_lines(path, skipped):
        try:
            if not any(reader.read(line) for reader in readers):
                skipped.add(line.number, "no measurement")
        except SkipLine as reason:
            skipped.add(line.number, str(reason))
        except InputError as error:
            raise InputError(f"line {line.number}: {error}") from None
        except (ValueError, OverflowError):
            skipped.add(line.number, "a number is out of range")
    return skipped.notes()


def _with_ranks(run: ComparableRun, ranks: int | None) -> ComparableRun:
    """Returns `run` with the user's device count. If the log shows only one host's devices, its rates are scaled up."""
    if ranks is None or ranks == run.ranks:
        return run
    if run.ranks and (run.rows or ranks < run.ranks):
        raise InputError(f"shows {run.ranks} ranks, not the {ranks} of --ranks.")
    rates = {step: rate * ranks / run.ranks for step, rate in run.rates.items()} if run.ranks else run.rates
    return replace(run, ranks=ranks, rates=rates)


def with_metrics(run: ComparableRun) -> ComparableRun:
    """Returns `run` with the latency, bandwidth and throughput that it shows, or a note on why one is missing."""
    metrics, notes = run.metrics | fit_curve(run), run.notes
    if run.rows and "peak_busbw" not in metrics:
        notes += ("Its sizes are too small to show a bandwidth.",)
    if run.rates and run.rate_unit == "samples/s":
        if steady := steady_state(run.rates):
            metrics["samples_per_sec"] = steady.rate
        else:
            notes += ("Its rate never settles, so there is no samples_per_sec.",)
    facts = {name: str(value) for name, value in (("ranks", run.ranks), ("operation", run.operation)) if value}
    return replace(run, metrics=metrics, notes=notes, facts=run.facts | facts)
