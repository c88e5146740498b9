"""Reads wav2letter's report lines: `epoch: 1 | lr: ... | runtime: 03:03:23 | bch(ms): ...`."""

import contextlib
import math
import re
import statistics
from collections.abc import Iterator

from raydp.core.comparable import Axis, ComparableRun, Points
from raydp.logs.collector import MAX_STEPS, check_run_count
from raydp.logs.reader import Reader
from raydp.logs.text import Line, SkipLine

_BEGINS = re.compile(r"\bepoch:\s*\d+\s*(?:\|\s*(?:lr|nupdates):|\|?\s*$)")
_NEEDED = {"epoch", "runtime", "bch(ms)", "loss"}
_STEP_PARTS = {"smp": "data", "fwd": "forward", "crit-fwd": "loss", "bwd": "backward", "optim": "optimizer"}


class Wav2LetterReader(Reader):
    """Reads each report as a record of numbers. A new run starts when the epoch or the update count goes down."""

    kind = "wav2letter"
    cues = ("bch(ms)",)

    def __init__(self, file_name: str) -> None:
        super().__init__(file_name)
        self._runs: list[list[dict[str, float]]] = []
        self._count = 0

    def read(self, line: Line) -> bool:
        """Reads one report. A duration such as `03:03:23` becomes seconds."""
        begins = "epoch:" in line.text and _BEGINS.search(line.text)
        if not begins or not (self._runs or "bch(ms)" in line.text):
            return False
        record = {}
        for entry in line.text[begins.start() :].split("|"):
            name, _, value = (part.strip() for part in entry.partition(":"))
            with contextlib.suppress(ValueError):
                record[name] = sum(float(part) * 60**place for place, part in enumerate(reversed(value.split(":"))))
        last = self._runs[-1][-1] if self._runs else {}
        same_run = bool(last) and all(record.get(name, 0) >= last.get(name, 0) for name in ("epoch", "nupdates"))
        if not record.keys() >= _NEEDED or (same_run and record.keys() < last.keys()):
            raise SkipLine("a record of wav2letter that is cut off")
        if not all(0 <= record.get(name, 0) < 2**62 for name in ("epoch", "nupdates", "runtime", "bch(ms)")):
            raise SkipLine("a number is out of range")
        if self._count >= MAX_STEPS // 10:
            raise SkipLine(f"only the first {self._count:,} records of wav2letter are kept")
        if not same_run:
            check_run_count(len(self._runs))
            self._runs.append([])
        self._runs[-1].append(record)
        self._count += 1
        return True

    def runs(self) -> Iterator[ComparableRun]:
        """Yields the runs that were found."""
        return map(_as_run, self._runs)


def _as_run(records: list[dict[str, float]]) -> ComparableRun:
    """Returns the run that these reports describe, with each of their fields as a curve.

    The first report has the warm-up, so its times count only if there is no other. The rest count by their updates.
    """
    epochs = [int(record["epoch"]) for record in records]
    per_epoch = _are_consecutive(epochs)
    notes = ["step_ms/backward includes the allreduce."]
    axis: Axis = "step"
    if all("nupdates" in record for record in records):
        steps = [int(record["nupdates"]) for record in records]
    else:
        steps, axis = (epochs, "epoch") if per_epoch else (list(range(1, len(records) + 1)), "report")
        notes.append(f"The log has no step count, so {axis}s stand for steps.")
    curves: dict[str, Points] = {}
    for step, record in zip(steps, records, strict=True):
        for name, value in record.items():
            curves.setdefault(name, {})[step] = value

    updates = dict(zip(steps, map(_updates, [{}, *records], records), strict=False))
    steady = list(updates)[1:] or list(updates)
    metrics = {
        f"step_ms/{part}": statistics.fmean([times[step] for step in steady], [updates[step] for step in steady])
        for name, part in _STEP_PARTS.items()
        if (times := curves.get(f"{name}(ms)", {})).keys() == updates.keys() and all(map(math.isfinite, times.values()))
    }
    if "step_ms/forward" in metrics:
        metrics["step_ms/forward"] -= metrics.get("step_ms/loss", 0)  # fwd includes the loss
    if per_epoch or _are_consecutive(epochs[1:]):
        usual = statistics.median_high(updates.values())
        whole = {step: seconds for step, seconds in curves.pop("runtime").items() if updates[step] >= 0.9 * usual}
        curves["epoch_seconds"] = whole
        metrics["sec_per_epoch"] = statistics.fmean([whole[step] for step in steady if step in whole] or whole.values())
    else:
        notes.append("Nothing shows that a report covers one whole epoch, so there is no sec_per_epoch.")
    return ComparableRun(
        name="",
        kind=Wav2LetterReader.kind,
        losses=curves.pop("loss"),
        axis=axis,
        rates=curves.get("thrpt(sec/sec)", {}),
        rate_weights=updates,
        rate_unit="audio seconds/s",
        curves=curves,
        metrics=metrics,
        notes=tuple(notes),
    )


def _are_consecutive(epochs: list[int]) -> bool:
    return len(epochs) > 1 and epochs == list(range(epochs[0], epochs[0] + len(epochs)))


def _updates(before: dict[str, float], record: dict[str, float]) -> float:
    """Returns the number of updates that a report covers. Without a count to go by, its times give that."""
    if "nupdates" in before and "nupdates" in record:
        return max(1, record["nupdates"] - before["nupdates"])
    return max(1, 1000 * record["runtime"] / max(record["bch(ms)"], 0.01))
