"""Reads wav2letter's report lines: `epoch: 1 | lr: ... | runtime: 03:03:23 | bch(ms): ...`."""

import contextlib
import re
import statistics
from collections.abc import Iterator

from raydp.core.comparable import ComparableRun
from raydp.logs.collector import MAX_STEPS, check_run_count
from raydp.logs.reader import Reader
from raydp.logs.text import Line, SkipLine

_BEGINS = re.compile(r"\bepoch:\s*\d+\s*(?:\|\s*(?:lr|nupdates):|\|?\s*$)")
_NEEDED = {"epoch", "runtime", "bch(ms)", "loss"}
_STEP_PARTS = {"smp": "data", "fwd": "forward", "crit-fwd": "loss", "bwd": "backward", "optim": "optimizer"}


class Wav2LetterReader(Reader):
    """Reads each report as a record of numbers. A new run starts when the epoch or the update count goes down."""

    kind = "wav2letter"

    def __init__(self, file_name: str) -> None:
        super().__init__(file_name)
        self._runs: list[list[dict[str, float]]] = []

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
        if (count := sum(map(len, self._runs))) >= MAX_STEPS // 10:
            raise SkipLine(f"only the first {count:,} records of wav2letter are kept")
        if not same_run:
            check_run_count(len(self._runs))
            self._runs.append([])
        self._runs[-1].append(record)
        return True

    def runs(self) -> Iterator[ComparableRun]:
        """Yields the runs that were found."""
        return map(_as_run, self._runs)


def _as_run(records: list[dict[str, float]]) -> ComparableRun:
    """Returns the run that these reports describe, with each of their fields as a curve."""
    epochs = [int(record["epoch"]) for record in records]
    per_epoch = len(epochs) > 1 and epochs == list(range(epochs[0], epochs[0] + len(epochs)))
    notes = ["step_ms/backward includes the allreduce."]
    if all("nupdates" in record for record in records):
        steps = [int(record["nupdates"]) for record in records]
    else:
        steps = epochs if per_epoch else list(range(1, len(records) + 1))
        notes.append(f"The log has no step count, so {'epochs' if per_epoch else 'reports'} stand for steps.")
    curves: dict[str, dict[int, float]] = {}
    for step, record in zip(steps, records, strict=True):
        for name, value in record.items():
            curves.setdefault(name, {})[step] = value
    means = {name: statistics.fmean(curve.values()) for name, curve in curves.items()}
    metrics = {f"step_ms/{part}": means[f"{name}(ms)"] for name, part in _STEP_PARTS.items() if f"{name}(ms)" in means}
    if "step_ms/forward" in metrics:
        metrics["step_ms/forward"] -= metrics.get("step_ms/loss", 0)  # fwd includes the loss
    if per_epoch:
        metrics["sec_per_epoch"] = means["runtime"]
        curves["epoch_seconds"] = curves.pop("runtime")
    else:
        notes.append("Nothing shows that a report covers one whole epoch, so there is no sec_per_epoch.")
    return ComparableRun(
        name="",
        kind=Wav2LetterReader.kind,
        losses=curves.pop("loss"),
        rates=curves.get("thrpt(sec/sec)", {}),
        rate_unit="audio seconds/s",
        curves=curves,
        metrics=metrics,
        notes=tuple(notes),
    )
