"""Reads a log with the readers that know its lines, and computes the metrics of each run in it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from raydp.core.comparable import ComparableRun, SpeedOf
from raydp.core.errors import InputError
from raydp.logs import field_lines, mlperf, nccl_tests, tables, tensor_lines, torch_xla, wav2letter
from raydp.logs.pattern import PatternReader
from raydp.logs.reader import Reader
from raydp.logs.runs import with_metrics
from raydp.logs.skimming import Skimmer
from raydp.logs.stated import with_batch, with_ranks, with_speed_of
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
    speed_of: SpeedOf | None = None,
    on_progress: Callable[[int], object] = lambda _: None,
) -> tuple[list[ComparableRun], list[str]]:
    """Returns the runs in a file, and notes on the lines that were skipped.

    `pattern` is a regular expression to use in place of the known formats. `ranks`, `batch_size` and `speed_of` are
    for a log that does not say them, as in `stated.py`. `on_progress` is told how many bytes have been read.
    """
    readers: list[Reader] = [PatternReader(path.name, pattern)] if pattern else [each(path.name) for each in READERS]
    try:
        skipped, start = _feed(readers, path, on_progress)
        runs = [run for reader in readers for run in reader.runs()]
        # Beside a format of its own, a line with no step or epoch is a remark, such as a summary.
        if any(run.kind != "loss" for run in runs):
            runs = [run for run in runs if run.kind != "loss" or _has_training_steps(run)]
        runs = [with_batch(with_ranks(with_speed_of(run, speed_of), ranks), batch_size) for run in runs]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not runs:
        raise InputError(" ".join([f"{path}: has nothing to read.", *_what_is_missing(readers, skipped, start)]))
    names = [f"{path.name} #{n} {run.name}".strip() if len(runs) > 1 else path.name for n, run in enumerate(runs, 1)]
    return [with_metrics(replace(run, name=name)) for run, name in zip(runs, names, strict=True)], skipped


def _has_training_steps(run: ComparableRun) -> bool:
    return (bool(run.losses) and run.axis == "step") or (bool(run.rates) and not run.warm)


def _feed(readers: list[Reader], path: Path, on_progress: Callable[[int], object]) -> tuple[list[str], str]:
    """Offers each line to the readers. Returns notes on the lines that none could use, and how the file begins."""
    skipped, cued, start = SkippedLines(), set[Reader](), ""
    skimmer = Skimmer([reader.collector for reader in readers])
    for block in read_blocks(path, skipped, on_progress):
        start = start or block.text.strip()
        cued |= {each for each in readers if each not in cued and any(cue in block.text for cue in each.cues)}
        reads = [reader.read for reader in readers if reader in cued]
        for line in skimmer.lines_to_read(block):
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
    return skipped.notes(), start


def _what_is_missing(readers: list[Reader], skipped: list[str], start: str) -> list[str]:
    """Returns sentences on what was looked for in a file that begins with `start`, and on what it has instead."""
    if not start:
        return skipped or ["It is empty."]
    if "\0" in start:
        return ["It is not text in UTF-8. If it holds TensorBoard's events, download a chart's CSV from TensorBoard."]
    near_miss = next(filter(None, (reader.near_miss() for reader in readers)), None)
    if isinstance(readers[0], PatternReader):
        return [*skipped, str(near_miss)]
    known = ", ".join(reader.description or reader.kind for reader in readers)
    names = "names such as loss, val_acc, samples/s and step_time_ms"
    return [
        *skipped,
        f"raydp knows {known}. In the last four it looks for {names}.",
        near_miss or "No usable line has a name with a number.",
        r"To read other names, give a --pattern, such as 'it (?P<step>\d+) L=(?P<loss>\S+)'.",
    ]
