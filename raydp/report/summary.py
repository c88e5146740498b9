"""Makes the tables at the end of a sweep, and the notes that say how far they can be trusted."""

import statistics
from collections.abc import Iterator, Sequence

from raydp.analysis.findings import Findings
from raydp.analysis.speed import is_straggler
from raydp.core.identity import trial_name
from raydp.core.records import Caveat, TrialRecord
from raydp.report.answer import answer, command, with_spread
from raydp.report.table import Rows, money, significant, table

_CAVEATS: dict[Caveat, str] = {
    "extrapolated": "no epoch was completed, so sec/epoch comes from the steps that ran.",
    "derived": "it was not trained. Its score is from the same training on other devices, and its speed from a timing.",
    "simulated": "replicas shared a device, so the timing is not that of separate devices.",
    "contended": "other work ran on the same node, so the timing is never a baseline.",
    "uneven": "the batch does not divide evenly, so some replicas wait for others.",
    "restarted": "it went on from a checkpoint. The time lost is not in its timings.",
    "not_equivalent": "on this many devices the training is not that of one device.",
}


def summary(findings: Findings) -> list[str]:
    """Returns the lines that a sweep prints at its end: the tables, the notes and the answer."""
    lines = table(trial_rows(findings), left=["notes"])
    if rows := seed_rows(findings):
        lines += ["", "Over seeds, as mean ± standard deviation:", *table(rows, left=["notes"])]
    lines += ["", *notes(findings), "", *answer(findings)]
    return [*lines, f"To run it again: {line}"] if (line := command(findings)) else lines


def in_reading_order(findings: Findings) -> list[TrialRecord]:
    """Returns the trials so that those that differ only in the device count are together, with that count rising."""
    groups: dict[object, list[TrialRecord]] = {}
    for record in findings.trials:
        settings = record.trial.settings
        labels = settings.labels(findings.info.axes) | {"devices": ""}
        groups.setdefault(trial_name(labels | ({"batch": ""} if settings.batch_per_device else {})), []).append(record)
    return [each for group in groups.values() for each in sorted(group, key=lambda each: each.trial.settings.devices)]


def trial_rows(findings: Findings) -> Rows:
    """Returns a row for each trial, with a score column for each metric that some trial has to show."""
    names = dict.fromkeys(name for record in findings.trials for name in _shown_scores(record))
    short = {name: name.removeprefix("test_") for name in names}
    headings = {name: (name if short[name] in names else short[name]).replace("_", " ") for name in names}
    return [_row(findings, record, headings) for record in in_reading_order(findings)]


def _shown_scores(record: TrialRecord) -> dict[str, float]:
    """Returns the metrics of the trial's last evaluation, beginning with the one that judges it.

    Of the metrics that could judge it on one held-out set, only the first is shown. So `test_accuracy` hides
    `test_loss`.
    """
    ranked = [name for name in record.started.metrics if name in record.scores] if record.started else []
    by_set = ([name for name in ranked if name.startswith(prefix)] for prefix in ("validation_", "test_"))
    hidden = {name for names in by_set for name in names[1:]}
    return {name: record.scores[name] for name in (*ranked, *record.scores) if name not in hidden}


def _row(findings: Findings, record: TrialRecord, headings: dict[str, str]) -> dict[str, str]:
    """Returns the trial's row. It has every column, with or without text, so that the columns keep their order."""
    settings, speed, scores = record.trial.settings, record.speed, _shown_scores(record)
    row, metrics = settings.labels(findings.info.axes), findings.joint_metrics(record)
    remarks: list[str] = [*record.caveats] if record.status == "finished" else [record.status, *record.caveats]
    row["effective lr"] = f"{settings.effective_lr:.4g}" if settings.lr_scaling != "none" else ""
    row |= {heading: f"{scores[name]:.4f}" if name in scores else "" for name, heading in headings.items()}
    row["sec/epoch"] = _seconds(speed.sec_per_epoch, speed.repeats) if speed and speed.sec_per_epoch else ""
    row |= {"samples/s": significant(speed.samples_per_sec) if speed else "", "speedup": "", "efficiency": ""}
    if scaling := findings.scaling(record):
        interval = " ({:.2f}–{:.2f})".format(*scaling.interval) if scaling.interval else ""
        row |= {"speedup": f"{scaling.speedup:.2f}", "efficiency": f"{scaling.efficiency:.2f}{interval}"}
        if scaling.baseline_devices > 1:
            remarks.append(f"against {scaling.baseline_devices} devices")
    row["sec to target"] = significant(metrics["time_to_target"]) if "time_to_target" in metrics else ""
    row["cost to target"] = money(metrics["cost_to_target"]) if "cost_to_target" in metrics else ""
    return row | {"notes": ", ".join(remarks)}


def _seconds(mean: float, repeats: Sequence[float]) -> str:
    """Returns a mean time, with the standard deviation of its repeats if there are several."""
    return significant(mean) + (f" ± {significant(statistics.stdev(repeats), 2)}" if len(repeats) > 1 else "")


def seed_rows(findings: Findings) -> Rows:
    """Returns a row for each configuration with its results over seeds, or nothing if none has several seeds."""
    rows = []
    for each in findings.configurations:
        row = each.settings.labels(axis for axis in findings.info.axes if axis != "seed")
        row |= {"seeds": str(each.seeds), each.metric: with_spread(each.scores)}
        if findings.info.target is not None:
            row["reached"] = str(len(each.reached))
            row["sec to target"] = _seconds(statistics.fmean(each.seconds), each.seconds) if each.seconds else ""
        remarks = f"{each.diverged} diverged" if each.diverged else "", "derived" if each.typical.sources else ""
        rows.append(row | {"notes": ", ".join(filter(None, remarks))})
    return rows if any(each.seeds > 1 for each in findings.configurations) else []


def notes(findings: Findings) -> list[str]:
    """Returns the notes under the tables, each of them once: first those on the sweep, then those on single trials."""
    on_trials = (note for record in findings.trials for note in _trial_notes(record))
    return list(dict.fromkeys([*_sweep_notes(findings), *on_trials]))


def _sweep_notes(findings: Findings) -> Iterator[str]:
    """Yields what the trials ran on, how to read the columns, and what each caveat and failure means."""
    ran = [record for record in findings.trials if record.started]
    hardware = sorted({name for record in ran for name in record.hardware})
    if ran:
        data = ", ".join(dict.fromkeys(filter(None, (record.trial.settings.data for record in ran))))
        yield f"Devices: {', '.join(hardware)}." + (f" Data: {data}." if data else "")
    if any(record.speed and record.speed.sec_per_epoch for record in ran):
        yield "± is the standard deviation between epochs, or between blocks of steps with under three epochs."
    compared = [point.scaling for point in findings.points.values() if point.scaling and point.scaling.speedup != 1]
    if compared:
        yield (
            "Speedup, efficiency (with a 95% interval) and the answer use the mean timing of the trials that differ "
            "only in lr or seed."
        )
    if any(len(scaling.baseline_keys) == 1 for scaling in compared):
        yield "Where a device count was timed only once, that interval leaves out the noise between runs."
    if len(hardware) > 1:
        yield "These devices differ. Trials are compared within one type only, and a trial on several with none."
    for record in findings.trials:
        yield from (f"{caveat}: {_CAVEATS[caveat]}" for caveat in record.caveats)
        if record.status in ("skipped", "failed") and record.reason:
            yield f"{record.status}: {record.reason.splitlines()[0]}"
    for record in findings.timings:
        if record.speed is None:
            yield f"{record.trial.name} gave no speed: {(record.reason or 'too few steps').splitlines()[0]}"


def _trial_notes(record: TrialRecord) -> Iterator[str]:
    """Yields the trial's own notes, and warnings about BatchNorm, a missing timing or a straggler."""
    settings, speed = record.trial.settings, record.speed
    if not record.started:
        return
    yield from record.started.notes
    if record.started.batch_norm and settings.micro_batch is None and settings.devices > 1:
        yield "BatchNorm sees the per-device batch, so the score depends on the device count. Set micro_batch."
    if speed is None and record.status == "finished":
        yield "A trial ended within its warm-up, so it has no timing. Give it more steps."
    if speed and is_straggler(speed) and not {"uneven", "simulated"} & set(record.caveats):
        yield (
            f"{record.trial.name}: rank {speed.busiest_rank} on {record.ranks[speed.busiest_rank].host} is a "
            f"straggler: it computes {speed.straggler_ms:.3g} ms a step longer than the others."
        )
