"""The table that ends a sweep, and what its reader has to know to trust it."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from raydp.analysis.best import deciding_metric
from raydp.analysis.scaling import Scaling
from raydp.analysis.speed import is_straggler
from raydp.records import Caveat, TrialRecord
from raydp.report.table import significant, table

_CAVEATS: dict[Caveat, str] = {
    "extrapolated": "no epoch was completed, so sec/epoch comes from the steps that ran.",
    "simulated": "replicas shared a device, so the timing is not that of so many real ones.",
    "contended": "other work ran on the same node, so the timing is never a baseline.",
    "uneven": "the batch does not share out evenly, so some replicas wait for others.",
    "restarted": "it went on from a checkpoint. The time lost is not in its timings.",
}


@dataclass(frozen=True)
class Summary:
    records: Sequence[TrialRecord]
    scalings: Mapping[str, Scaling]
    best: TrialRecord | None
    axes: Sequence[str]
    tracking_uri: str
    link: str

    def lines(self) -> list[str]:
        lines = table([self._row(record) for record in self._in_reading_order()], left=["notes"])
        lines += ["", *dict.fromkeys(self._notes())]
        if self.best and (name := deciding_metric(self.best)):
            lines.append(f"Best: {self.best.trial.name}, with {name} {self.best.scores[name]:.4f}.")
        viewer = "Open" if self.tracking_uri.startswith("http") else "Run `raydp ui`, and open"
        return [*lines, f"Results are in {self.tracking_uri}", f"{viewer} {self.link}"]

    def _in_reading_order(self) -> list[TrialRecord]:
        """Each configuration's device counts together, rising."""
        groups: dict[object, list[TrialRecord]] = {}
        for record in self.records:
            settings = record.trial.settings
            labels = settings.labels(self.axes) | {"devices": ""} | ({"batch": ""} if settings.batch_per_device else {})
            groups.setdefault(tuple(labels.values()), []).append(record)
        return [
            each for group in groups.values() for each in sorted(group, key=lambda each: each.trial.settings.devices)
        ]

    def _row(self, record: TrialRecord) -> dict[str, str]:
        settings = record.trial.settings
        row = settings.labels(self.axes)
        row["effective lr"] = f"{settings.effective_lr:.4g}" if settings.lr_scaling != "none" else ""
        notes: list[str] = [*([record.status] if record.status != "finished" else []), *record.caveats]
        for split, prefix in (("validation", "validation "), ("test", "")):
            kinds = [kind for kind in ("score", "accuracy", "loss") if f"{split}_{kind}" in record.scores]
            for kind in ("score", "accuracy", "loss"):
                row[prefix + kind] = f"{record.scores[f'{split}_{kind}']:.4f}" if [kind] == kinds[:1] else ""
        row |= dict.fromkeys(("sec/epoch", "samples/s", "speedup", "efficiency"), "")
        if speed := record.speed:
            spread = f" ± {significant(statistics.stdev(speed.repeats), 2)}" if len(speed.repeats) > 1 else ""
            row["sec/epoch"] = significant(speed.sec_per_epoch) + spread
            row["samples/s"] = significant(speed.samples_per_sec)
        if scaling := self.scalings.get(record.trial.key):
            interval = " ({:.2f}–{:.2f})".format(*scaling.interval) if scaling.interval else ""
            row |= {"speedup": f"{scaling.speedup:.2f}", "efficiency": f"{scaling.efficiency:.2f}{interval}"}
            notes += [f"against {scaling.baseline_devices} devices"] if scaling.baseline_devices > 1 else []
        return row | {"notes": ", ".join(notes)}

    def _notes(self) -> Iterator[str]:
        ran = [record for record in self.records if record.started]
        hardware = sorted({name for record in ran for name in record.hardware})
        if ran:
            data = ", ".join(dict.fromkeys(filter(None, (record.trial.settings.data for record in ran))))
            yield f"Devices: {', '.join(hardware)}." + (f" Data: {data}." if data else "")
        if any(record.speed for record in ran):
            yield "± is the standard deviation between epochs, or between stretches of steps with under three."
        compared = [scaling for scaling in self.scalings.values() if scaling.speedup != 1]
        if compared:
            yield "Speedup and efficiency pool the trials that repeat a timing (other lr or seed), with a 95% interval."
        if any(len(scaling.baseline_keys) == 1 for scaling in compared):
            yield "With one trial on a side, that interval cannot see the noise between runs. Add seed=0,1,2."
        if len(hardware) > 1:
            yield "These devices differ. Trials are compared within one type only, and a trial on several with none."
        if any(record.trial.settings.data == "synthetic" for record in ran):
            yield "The data is synthetic, so only the timings mean anything."
        for record in self.records:
            yield from (f"{caveat}: {_CAVEATS[caveat]}" for caveat in record.caveats)
            if record.status in ("skipped", "failed") and record.reason:
                yield f"{record.status}: {record.reason.splitlines()[0]}"
        for record in ran:
            yield from _trial_notes(record)


def _trial_notes(record: TrialRecord) -> Iterator[str]:
    assert record.started
    settings, speed = record.trial.settings, record.speed
    yield from record.started.notes
    if record.started.batch_norm and settings.micro_batch is None and settings.devices > 1:
        yield "BatchNorm sees each replica's share, so accuracy depends on the device count. micro_batch ends that."
    if speed is None and record.status == "finished":
        yield "A trial ended within its warm-up, so it has no timing. Give it more steps."
    if speed and is_straggler(speed) and not {"uneven", "simulated"} & set(record.caveats):
        rank = speed.busiest_rank
        yield (
            f"{record.trial.name}: rank {rank} on {record.seats[rank].host} is a straggler: "
            f"it computes {speed.straggler_ms:.3g} ms a step longer than the others."
        )
