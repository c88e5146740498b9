"""The tables that end a sweep, and what their reader has to know to trust them."""

import statistics
from collections.abc import Iterator

from raydp.analysis.findings import Findings
from raydp.analysis.speed import is_straggler
from raydp.core.identity import trial_name
from raydp.core.records import Caveat, TrialRecord
from raydp.report.answer import answer, command, scores, with_spread
from raydp.report.table import money, significant, table

Rows = list[dict[str, str]]

_CAVEATS: dict[Caveat, str] = {
    "extrapolated": "no epoch was completed, so sec/epoch comes from the steps that ran.",
    "derived": "it was not trained. Its accuracy is of the same training on other devices, and its speed of a timing.",
    "simulated": "replicas shared a device, so the timing is not that of so many real ones.",
    "contended": "other work ran on the same node, so the timing is never a baseline.",
    "uneven": "the batch does not share out evenly, so some replicas wait for others.",
    "restarted": "it went on from a checkpoint. The time lost is not in its timings.",
}


def summary(findings: Findings) -> list[str]:
    lines = table(trial_rows(findings), left=["notes"])
    if rows := seed_rows(findings):
        lines += ["", "Over seeds, as mean ± standard deviation:", *table(rows, left=["notes"])]
    lines += ["", *notes(findings), "", *answer(findings)]
    return [*lines, f"To run it again: {words}"] if (words := command(findings)) else lines


def in_reading_order(findings: Findings) -> list[TrialRecord]:
    """Each configuration's device counts together, rising."""
    groups: dict[object, list[TrialRecord]] = {}
    for record in findings.trials:
        settings = record.trial.settings
        labels = settings.labels(findings.info.axes) | {"devices": ""}
        groups.setdefault(trial_name(labels | ({"batch": ""} if settings.batch_per_device else {})), []).append(record)
    return [each for group in groups.values() for each in sorted(group, key=lambda each: each.trial.settings.devices)]


def trial_rows(findings: Findings) -> Rows:
    names = dict.fromkeys(name for record in findings.trials if record.started for name in record.started.metrics)
    return [_row(findings, record, list(names)) for record in in_reading_order(findings)]


def _row(findings: Findings, record: TrialRecord, score_names: list[str]) -> dict[str, str]:
    settings, metrics = record.trial.settings, findings.joint_metrics(record)
    row = settings.labels(findings.info.axes)
    row["effective lr"] = f"{settings.effective_lr:.4g}" if settings.lr_scaling != "none" else ""
    marks: list[str] = [*([record.status] if record.status != "finished" else []), *record.caveats]
    # Of each held-out set, such as `test`, the table shows the one score that would judge the trial.
    shown = {
        name.partition("_")[0]: name
        for name in reversed(record.started.metrics if record.started else ())
        if name in record.scores
    }
    for name in score_names:
        row[name.removeprefix("test_").replace("_", " ")] = (
            f"{record.scores[name]:.4f}" if name in shown.values() else ""
        )
    row |= dict.fromkeys(("sec/epoch", "samples/s", "speedup", "efficiency"), "")
    if speed := record.speed:
        row["samples/s"] = significant(speed.samples_per_sec)
    if speed and speed.sec_per_epoch:
        spread = f" ± {significant(statistics.stdev(speed.repeats), 2)}" if len(speed.repeats) > 1 else ""
        row["sec/epoch"] = significant(speed.sec_per_epoch) + spread
    if scaling := findings.scaling(record):
        interval = " ({:.2f}–{:.2f})".format(*scaling.interval) if scaling.interval else ""
        row |= {"speedup": f"{scaling.speedup:.2f}", "efficiency": f"{scaling.efficiency:.2f}{interval}"}
        marks += [f"against {scaling.baseline_devices} devices"] if scaling.baseline_devices > 1 else []
    row["sec to target"] = significant(metrics["time_to_target"]) if "time_to_target" in metrics else ""
    row["cost to target"] = money(metrics["cost_to_target"]) if "cost_to_target" in metrics else ""
    return row | {"notes": ", ".join(marks)}


def seed_rows(findings: Findings) -> Rows:
    groups = findings.choice.groups if findings.choice else []
    rows = []
    for group in groups if any(group.seeds > 1 for group in groups) else ():
        row = group.settings.labels(axis for axis in findings.info.axes if axis != "seed")
        row |= {"seeds": str(group.seeds), str(group.typical.deciding_metric): with_spread(scores(group))}
        if findings.info.target is not None:
            spread = f" ± {significant(statistics.stdev(group.seconds), 2)}" if len(group.seconds) > 1 else ""
            row["reached"] = str(len(group.samples))
            row["sec to target"] = significant(statistics.fmean(group.seconds)) + spread if group.seconds else ""
        marks = [f"{group.diverged} diverged"] * bool(group.diverged) + ["derived"] * bool(group.typical.sources)
        rows.append(row | {"notes": ", ".join(marks)})
    return rows


def notes(findings: Findings) -> list[str]:
    return list(dict.fromkeys(_notes(findings)))


def _notes(findings: Findings) -> Iterator[str]:
    ran = [record for record in findings.trials if record.started]
    hardware = sorted({name for record in ran for name in record.hardware})
    if ran:
        data = ", ".join(dict.fromkeys(filter(None, (record.trial.settings.data for record in ran))))
        yield f"Devices: {', '.join(hardware)}." + (f" Data: {data}." if data else "")
    if any(record.speed and record.speed.sec_per_epoch for record in ran):
        yield "± is the standard deviation between epochs, or between stretches of steps with under three."
    compared = [point.scaling for point in findings.points.values() if point.scaling and point.scaling.speedup != 1]
    if compared:
        yield "Speedup, efficiency (with a 95% interval) and the answer pool trials that differ only in lr or seed."
    if any(len(scaling.baseline_keys) == 1 for scaling in compared):
        yield "With one timing on a side, that interval cannot see the noise between runs."
    if len(hardware) > 1:
        yield "These devices differ. Trials are compared within one type only, and a trial on several with none."
    for record in findings.trials:
        yield from (f"{caveat}: {_CAVEATS[caveat]}" for caveat in record.caveats)
        if record.status in ("skipped", "failed") and record.reason:
            yield f"{record.status}: {record.reason.splitlines()[0]}"
    for record in findings.timings:
        if record.speed is None:
            yield f"{record.trial.name} gave no speed: {(record.reason or 'too few steps').splitlines()[0]}"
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
            f"{record.trial.name}: rank {rank} on {record.ranks[rank].host} is a straggler: "
            f"it computes {speed.straggler_ms:.3g} ms a step longer than the others."
        )
