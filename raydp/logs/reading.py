"""Reads a log with the readers that know its lines, and computes the metrics of each run in it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from raydp.analysis.bandwidth import fit_curve
from raydp.analysis.steady import steady_speed
from raydp.core.comparable import PER_DEVICE, RATE_METRICS, ComparableRun
from raydp.core.errors import InputError
from raydp.logs import field_lines, mlperf, nccl_tests, tables, tensor_lines, torch_xla, wav2letter
from raydp.logs.pattern import PatternReader
from raydp.logs.reader import Reader
from raydp.logs.speeds import scaled
from raydp.logs.text import SkipLine, SkippedLines, read_blocks

# Each line goes to the first reader that accepts it, so specific formats come before general ones.
READERS: list[type[Reader]] = [
    torch_xla.TorchXlaReader,
    wav2letter.Wav2LetterReader,
    mlperf.MlperfReader,
    nccl_tests.NcclTestsReader,
    tables.CsvReader,
    tables.JsonReader,
    tensor_lines.TensorLineReader,
    field_lines.FieldLineReader,
]


def read_log(
    path: Path,
    pattern: str | None = None,
    ranks: int | None = None,
    batch_size: int | None = None,
    on_progress: Callable[[int], object] = lambda _: None,
) -> tuple[list[ComparableRun], list[str]]:
    """Returns the runs in a file, and notes on the lines that were skipped.

    `pattern` is a regular expression to use in place of the known formats. `ranks` and `batch_size` are the number of
    devices and the global batch, for a log that does not say. `on_progress` is told how many bytes have been read.
    """
    readers: list[Reader] = [PatternReader(path.name, pattern)] if pattern else [each(path.name) for each in READERS]
    try:
        skipped = _feed(readers, path, on_progress)
        runs = [run for reader in readers for run in reader.runs()]
        # Beside a format of its own, a line with no step or epoch is a remark, such as a summary.
        if any(run.kind != "loss" for run in runs):
            runs = [run for run in runs if run.kind != "loss" or _has_training_steps(run)]
        runs = [_with_batch(with_ranks(run, ranks), batch_size) for run in runs]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not runs:
        raise InputError(" ".join([f"{path}: has nothing to read.", *skipped, *_what_is_missing(readers)]))
    names = [f"{path.name} #{n} {run.name}".strip() if len(runs) > 1 else path.name for n, run in enumerate(runs, 1)]
    return [with_metrics(replace(run, name=name)) for run, name in zip(runs, names, strict=True)], skipped


def _has_training_steps(run: ComparableRun) -> bool:
    return (bool(run.losses) and run.axis == "step") or (bool(run.rates) and not run.warm)


def _feed(readers: list[Reader], path: Path, on_progress: Callable[[int], object]) -> list[str]:
    """Offers each line of the file to the readers, and returns notes on the lines that none could use."""
    skipped, cued = SkippedLines(), set[Reader]()
    for text, lines in read_blocks(path, skipped, on_progress):
        cued |= {reader for reader in readers if reader not in cued and any(cue in text for cue in reader.cues)}
        reads = [reader.read for reader in readers if reader in cued]
        for line in lines:
            try:
                for read in reads:
                    if read(line):
                        break
                else:
                    skipped.add(line.number, "no measurement")
            except SkipLine as reason:
                skipped.add(line.number, str(reason))
            except InputError as error:
                raise InputError(f"line {line.number}: {error}") from None
            except (ValueError, OverflowError):
                skipped.add(line.number, "a number is out of range")
    return skipped.notes()


def _what_is_missing(readers: list[Reader]) -> list[str]:
    """Returns sentences on what was looked for in a file, and on what it has instead."""
    near_miss = next(filter(None, (reader.near_miss() for reader in readers)), None)
    if isinstance(readers[0], PatternReader):
        return [str(near_miss)]
    known = ", ".join(reader.description or reader.kind for reader in readers)
    names = "names such as loss, val_acc, samples/s and step_time_ms"
    return [
        f"raydp knows {known}. In the last four it looks for {names}.",
        near_miss or "No line has a name with a number.",
        r"To read other names, give a --pattern, such as 'it (?P<step>\d+) L=(?P<loss>\S+)'.",
    ]


def with_ranks(run: ComparableRun, ranks: int | None) -> ComparableRun:
    """Returns `run` with the user's device count, and with its rates for all devices if their number is known."""
    if ranks and run.ranks and ranks != run.ranks:
        shows_one_host = any(reader.shows_one_host for reader in READERS if reader.kind == run.kind)
        if not shows_one_host or ranks < run.ranks:
            raise InputError(f"shows {run.ranks} ranks, not the {ranks} of --ranks.")
        run = scaled(run, ranks / run.ranks, run.rate_unit)
    run = replace(run, ranks=ranks or run.ranks)
    if not run.rate_unit.endswith(PER_DEVICE):
        return run
    if run.ranks is None:
        return replace(run, notes=(*run.notes, "Its speed is that of one device. For that of all, give --ranks."))
    return scaled(with_metrics(run, quietly=True), run.ranks, run.rate_unit.removesuffix(PER_DEVICE))


def _with_batch(run: ComparableRun, batch_size: int | None) -> ComparableRun:
    """Returns `run` with the user's global batch, which turns steps per second into samples per second."""
    if batch_size is None or run.rows:
        return run
    if (stated := run.facts.get("batch_size", str(batch_size))) != str(batch_size):
        raise InputError(f"shows a batch of {stated}, not the {batch_size} of --batch-size.")
    run = replace(run, facts=run.facts | {"batch_size": str(batch_size)})
    return scaled(run, batch_size, "samples/s") if run.rate_unit == "steps/s" else run


def with_metrics(run: ComparableRun, quietly: bool = False) -> ComparableRun:
    """Returns `run` with the latency, bandwidth and throughput that it shows, or a note on why one is missing."""
    metrics, notes = run.metrics | fit_curve(run), run.notes
    if run.rows and "peak_busbw" not in metrics:
        notes += ("Its sizes are too small to show a bandwidth.",)
    if run.rates and (name := RATE_METRICS.get(run.rate_unit)):
        if steady := steady_speed(run):
            metrics[name] = steady.rate
        elif not quietly:
            notes += (f"Its rates are too few or never settle, so there is no {name}.",)
    facts = {name: str(value) for name, value in (("ranks", run.ranks), ("operation", run.operation)) if value}
    return replace(run, metrics=metrics, notes=notes, facts=run.facts | facts)
