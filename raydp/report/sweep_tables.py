"""Makes a sweep's two tables: one of its configurations with their pooled figures, and one of its single runs."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from raydp.analysis.findings import Findings
from raydp.analysis.rows import Row
from raydp.analysis.target import dollars, lost_target, steps_at_target
from raydp.core.identity import CANNOT_AFFECT_SPEED
from raydp.core.metric import HELD_OUT
from raydp.core.records import TrialRecord
from raydp.report.figures import energy_text, figure, score_text, share, time_text, with_spread
from raydp.report.table import Rows, money, significant

TOTAL = "total"


@dataclass(frozen=True, kw_only=True)
class SweepTable:
    """Holds a table as text. Every row has every column, with or without text, so the columns keep their order."""

    title: str
    settings: Sequence[str]  # the first columns, which say what a row is about
    rows: Rows
    recommended: int | None  # the index of that row


def configuration_table(findings: Findings) -> SweepTable:
    """Returns the table that the answer's figures come from. It leaves out the columns that would say nothing."""
    rows, target = findings.rows, findings.info.target
    settings = list(dict.fromkeys(name for row in rows for name in row.labels))
    headings = _score_headings(record for each in findings.configurations for record in each.records)
    lines = [dict.fromkeys(settings, "") | row.labels | _figures(findings, row, headings) for row in rows]
    reached = [row.configuration for row in rows if row.configuration and row.configuration.training.samples]
    telling = {
        "chance": target is not None and any(each.training.is_chance(target) for each in findings.ranked),
        "measured batch": any(row.point and row.point.has_own_batch for row in rows),
        "reached": any(each.success_rate < 1 for each in reached),
        "samples/s": not (findings.choice and all(line["sec/epoch"] for line in lines if line["samples/s"])),
        "trials": any(line["trials"] not in ("", "1") for line in lines),
        "timings": any(line["timings"] not in ("", "1") for line in lines),
    }
    telling["chance"] |= any(each.training.is_chance(each.training.score) for each in findings.ranked)
    chosen = findings.row(findings.choice.recommended.configuration) if findings.choice else None
    return SweepTable(
        title="Each configuration, with pooled figures",
        settings=settings,
        rows=[{name: text for name, text in line.items() if telling.get(name, True)} for line in lines],
        recommended=rows.index(chosen) if chosen else None,
    )


def _figures(findings: Findings, row: Row, headings: dict[str, str]) -> dict[str, str]:
    """Returns the cells of a row's figures. One that the answer does not rank is in parentheses."""
    configuration, choice, goal = row.configuration, findings.choice, f"to {findings.info.target or 0:g}"
    cells = {"measured batch": figure(row, "measured_batch_size")}
    cells |= {heading: with_spread(row, name) for name, heading in headings.items()} | {"chance": figure(row, "chance")}
    cost = "cost" if findings.info.price else "device time"
    cells[f"time {goal}"] = with_spread(row, "pooled_time_to_target")
    cells[f"{cost} {goal}"] = figure(row, f"pooled_{'cost' if findings.info.price else 'device_seconds'}_to_target")
    if findings.measured_energy_wh:
        cells[f"energy {goal}"] = figure(row, "pooled_energy_wh_to_target")
    if configuration and configuration.records and choice:
        passed_over = []
        stable = configuration.training.diverging <= choice.most_accurate.configuration.training.diverging
        if not (configuration.ranked and stable):
            passed_over.append(headings[configuration.training.metric])
        if choice.fastest and configuration.success_rate < choice.fastest.configuration.success_rate:
            passed_over += [f"time {goal}", f"{cost} {goal}", f"energy {goal}"]
        cells |= {name: f"({cells[name]})" for name in passed_over if cells.get(name)}
    low, high = figure(row, "scaling_efficiency_low"), figure(row, "scaling_efficiency_high")
    return cells | {
        "reached": share(row, "reached_trials") if "reached_trials" in row.figures else "",
        "sec/epoch": with_spread(row, "pooled_sec_per_epoch"),
        "samples/s": figure(row, "pooled_samples_per_sec"),
        "tokens/s": figure(row, "pooled_tokens_per_sec"),
        "GPU busy": figure(row, "pooled_gpu_utilization"),
        "watts": figure(row, "pooled_gpu_watts"),
        "speedup": figure(row, "speedup"),
        "efficiency": figure(row, "scaling_efficiency") + (f" ({low}–{high})" if low else ""),
        "main limit": f"{row.limit} {figure(row, 'main_limit_fraction')}" if row.limit else "",
        "trials": figure(row, "pooled_trials"),
        "timings": figure(row, "pooled_timings"),
        "notes": ", ".join(row_notes(findings, row)),
    }


def row_notes(findings: Findings, row: Row) -> list[str]:
    """Returns the few words that qualify a row: its role, how its trials ended, and their caveats."""
    return list(dict.fromkeys(_row_notes(findings, row)))


def _row_notes(findings: Findings, row: Row) -> Iterator[str]:
    if not (configuration := row.configuration):
        yield "timing only"
    else:
        if findings.choice and configuration is findings.choice.recommended.configuration:
            yield "recommended"
        if row.figures.get("diverged_trials"):
            yield f"{share(row, 'diverged_trials')} diverged"
        for status, count in Counter(record.status for record in row.records).items():
            if status != "finished" and not (status == "diverged" and configuration.records):
                yield status if count == len(row.records) else f"{count} {status}"
        if configuration.training.samples and configuration.records and not configuration.reached:
            yield "missed the target"
    caveats = {str(caveat) for record in row.records for caveat in record.caveats}
    if point := row.point:  # these two are about the timing, which may come from other runs
        caveats = caveats - {"extrapolated", "contended"} | point.caveats
    yield from sorted(caveats)
    if row.figures.get("baseline_devices", 1) > 1:
        yield f"against {figure(row, 'baseline_devices')} devices"


def trial_table(findings: Findings) -> SweepTable:
    """Returns a row for each trial and each timing run with its own figures, and a last row with what they all used."""
    records = [*findings.in_reading_order(findings.trials), *findings.in_reading_order(findings.timings)]
    headings = _score_headings(findings.in_reading_order(findings.trials))
    settings = list(records[0].trial.settings.labels(findings.info.axes)) if records else []
    rows = [_trial_row(findings, record, headings) for record in records]
    if findings.device_seconds:
        rows.append({settings[0]: TOTAL} | _used(findings, findings.info.price))
    return SweepTable(
        title=f"Each trial{' and timing run' if findings.timings else ''}, with its own figures",
        settings=settings,
        rows=rows,
        recommended=next((index for index, record in enumerate(records) if record is findings.recommended), None),
    )


def _trial_row(findings: Findings, record: TrialRecord, headings: dict[str, str]) -> dict[str, str]:
    settings, speed, target = record.trial.settings, record.speed, findings.info.target
    row, scores = settings.labels(findings.info.axes), _shown_scores(record)
    notes = [*record.caveats] if record.status == "finished" else [record.status, *record.caveats]
    row["effective lr"] = f"{settings.effective_lr:.4g}" if settings.lr_scaling != "none" else ""
    if settings.command:
        row["measured batch"] = str((record.script and record.script.batch_size) or "")
        row["steps"] = f"{record.steps:,}" if record.steps else ""
    if record.trial.timing:
        row |= dict.fromkeys(row.keys() & {*CANNOT_AFFECT_SPEED, "effective lr"}, "")
    row |= {heading: score_text(scores[name]) if name in scores else "" for name, heading in headings.items()}
    row["steps to target"] = "".join(f"{step:,}" for step in steps_at_target(record, target)[:1])
    row["sec/epoch"] = significant(speed.sec_per_epoch) if speed and speed.sec_per_epoch else ""
    if speed and row["sec/epoch"] and len(speed.repeats) > 1 and (spread := statistics.stdev(speed.repeats)):
        row["sec/epoch"] += f" ± {significant(spread, 2)}"
    row["samples/s"] = significant(speed.samples_per_sec) if speed else ""
    row["tokens/s"] = significant(speed.tokens_per_sec) if speed and speed.tokens_per_sec else ""
    remarks = [
        "timing run" if record.trial.timing else "",
        *notes,
        "did not hold" if lost_target(record, target) else "",
    ]
    return row | _used(record, findings.info.price) | {"notes": ", ".join(filter(None, remarks))}


def _used(by: TrialRecord | Findings, price: float | None) -> dict[str, str]:
    return {
        "device time used": time_text(by.device_seconds) if by.device_seconds else "",
        "spent": money(dollars(by.device_seconds, price)) if price and by.device_seconds else "",
        "energy": energy_text(by.energy_wh) if by.energy_wh else "",
    }


def _score_headings(records: Iterable[TrialRecord]) -> dict[str, str]:
    """Returns the heading of each metric that one of `records` has to show, by the metric's name."""
    names = dict.fromkeys(name for record in records for name in _shown_scores(record))
    short = {name: name.removeprefix("test_") for name in names}
    return {name: (name if short[name] in names else short[name]).replace("_", " ") for name in names}


def _shown_scores(record: TrialRecord) -> dict[str, float]:
    """Returns the metrics of the trial's last evaluation, beginning with the one that judges it.

    Every workload has a loss and a perplexity, so those are shown only if they judge.
    """
    ranked = [name for name in record.started.metrics if name in record.scores] if record.started else []
    judge = ranked[0].partition("_")[2] if ranked else None
    hidden = {f"{split}_{name}" for split in HELD_OUT for name in ("loss", "perplexity") if ranked and name != judge}
    return {name: record.scores[name] for name in (*ranked, *record.scores) if name not in hidden}
