"""wav2letter's report lines: `epoch: 1 | lr: ... | runtime: 03:03:23 | bch(ms): ...`."""

import contextlib
import re
import statistics
from collections.abc import Iterator

from raydp.core.comparable import ComparableRun
from raydp.logs.collector import MAX_STEPS, Damaged, check_run_count
from raydp.logs.text import Line

_BEGINS = re.compile(r"\bepoch:\s*\d+\s*(?:\|\s*(?:lr|nupdates):|\|?\s*$)")
_NEEDED = {"epoch", "runtime", "bch(ms)", "loss"}
_PARTS = {
    "data": "smp(ms)",
    "forward": "fwd(ms)",
    "loss": "crit-fwd(ms)",
    "backward": "bwd(ms)",
    "optimizer": "optim(ms)",
}
_RATE = "thrpt(sec/sec)"


class Wav2Letter:
    def __init__(self) -> None:
        self._runs: list[list[dict[str, float]]] = []
        self._count = 0

    def take(self, line: Line) -> bool:
        begins = "epoch:" in line.text and _BEGINS.search(line.text)
        if not begins or not (self._runs or "bch(ms)" in line.text):
            return False
        record = {}
        for cell in line.text[begins.start() :].split("|"):
            name, _, value = (part.strip() for part in cell.partition(":"))
            with contextlib.suppress(ValueError):
                record[name] = sum(float(part) * 60**place for place, part in enumerate(reversed(value.split(":"))))
        last = self._runs[-1][-1] if self._runs else None
        same_run = (
            last is not None
            and record.get("epoch", 0) >= last["epoch"]
            and record.get("nupdates", 0) >= last.get("nupdates", 0)
        )
        if not record.keys() >= _NEEDED or (last and same_run and record.keys() < last.keys()):
            raise Damaged("a record of wav2letter that is cut off")
        if self._count >= MAX_STEPS // 10:
            raise Damaged(f"only the first {self._count:,} records of wav2letter are kept")
        if not same_run:
            check_run_count(len(self._runs))
            self._runs.append([])
        self._runs[-1].append(record)
        self._count += 1
        return True

    def runs(self) -> Iterator[ComparableRun]:
        return map(_observed, self._runs)


def _observed(records: list[dict[str, float]]) -> ComparableRun:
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
    metrics = {f"step_ms/{part}": means[name] for part, name in _PARTS.items() if name in means}
    if "step_ms/forward" in metrics:
        metrics["step_ms/forward"] -= metrics.get("step_ms/loss", 0)  # fwd has the criterion inside it
    if per_epoch:
        metrics["sec_per_epoch"] = means["runtime"]
        curves["epoch_seconds"] = curves.pop("runtime")
    else:
        notes.append("Nothing shows that a report covers one whole epoch, so there is no sec_per_epoch.")
    losses, rates = curves.pop("loss"), curves.get(_RATE, {})
    return ComparableRun(
        name="",
        kind="wav2letter",
        ranks=None,
        losses=losses,
        epoch_starts={},
        rates=rates,
        rate_unit="audio seconds/s",
        curves=curves,
        metrics=metrics,
        notes=tuple(notes),
    )
