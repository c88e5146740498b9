"""Makes the text at the end of a sweep, with the notes that say how far its tables can be trusted."""

from collections.abc import Iterator

from raydp.analysis.findings import Findings
from raydp.analysis.speed import is_straggler
from raydp.analysis.target import lost_target
from raydp.core.network import FALLBACK_ADVICE
from raydp.core.records import RESULTS, Caveat, TrialRecord
from raydp.core.settings import Settings
from raydp.report.answer import answer, command
from raydp.report.on_devices import curve_name
from raydp.report.on_plans import frontier_notes, frontier_table
from raydp.report.sweep_tables import SweepTable, configuration_table, trial_table
from raydp.report.table import table

_CAVEATS: dict[Caveat, str] = {
    "extrapolated": "no epoch was completed, so sec/epoch comes from the steps that ran.",
    "derived": "it was not trained. Its score is from the same training on other devices, and its speed from a timing.",
    "simulated": "replicas shared a device, so the timing is not that of separate devices.",
    "contended": "other work ran on the same node, so the timing is never a baseline.",
    "uneven": "the batch or its micro-batches do not divide evenly, so some replicas wait for others.",
    "restarted": "it went on from a checkpoint, or else from its start. The time lost is not in its timings.",
    "not_equivalent": "on this many devices the steps differ from those of one device. The answer says why.",
    "batch_mismatch": "the script's steps had another number of samples than batch_size. The answer says what to do.",
    "socket_fallback": FALLBACK_ADVICE,
}


def summary(findings: Findings) -> list[str]:
    """Returns the lines that a sweep prints at its end: the tables, the notes and the answer."""
    lines, configurations = list[str](), configuration_table(findings)
    for each in (trial_table(findings), configurations, frontier_table(findings)):
        lines += [f"{each.title}:", *table(each.rows, left=["main limit", "notes"]), ""] if each.rows else []
    lines += [*notes(findings, configurations), "", *answer(findings)]
    return [*lines, f"To run it again: {line}"] if (line := command(findings)) else lines


def notes(findings: Findings, configurations: SweepTable) -> list[str]:
    """Returns the notes under the tables, each of them once: how to read them, and then those on the trials."""
    records = [*findings.in_reading_order(findings.trials), *findings.in_reading_order(findings.timings)]
    on_trials = (note for record in records for note in (*_outcome_notes(record), *_trial_notes(record)))
    return list(dict.fromkeys([*frontier_notes(findings), *_sweep_notes(findings, configurations), *on_trials]))


def _sweep_notes(findings: Findings, configurations: SweepTable) -> Iterator[str]:
    """Yields what the trials ran on, and how to read the columns."""
    ran = [record for record in findings.trials if record.started]
    hardware = sorted({name for record in ran for name in record.hardware})
    if ran:
        data = ", ".join(sorted(set(filter(None, (record.trial.settings.data for record in ran)))))
        yield f"Devices: {', '.join(hardware)}." + (f" Data: {data}." if data else "")
    across = (each for each in findings.records if len({rank.node_id for rank in each.ranks}) > 1)
    if networks := sorted({each.network.name for each in across if each.network}):
        yield f"NCCL's network between nodes: {', '.join(networks)}."
    if findings.info.auto_micro_batch:
        yield from _micro_batch_notes(findings)
    if any("trials" in row for row in configurations.rows):
        yield (
            "trials: how many a score and the steps to the target are pooled over. They differ only in their seed, or "
            "in a layout that leaves the training the same."
        )
    if any("timings" in row for row in configurations.rows):
        yield "timings: how many runs a time is pooled over. They differ only in settings such as lr and seed."
    if any(row.get("GPU busy") or row.get("watts") for row in configurations.rows):
        yield (
            "GPU busy: the share of the training time in which a GPU ran a kernel, which may be a wait for its peers. "
            "watts: what all the GPUs drew together, without their hosts."
        )
    cells = [text for row in configurations.rows for name, text in row.items() if name not in configurations.settings]
    if any("±" in text for text in cells):
        yield "± is the standard deviation between the pooled runs, or within the run if there is only one."
    if any(text.startswith("(") for text in cells):
        yield (
            "A figure in parentheses is not ranked. Its configuration diverged or missed the target more often than "
            "another, or its score cannot be compared with the others'."
        )
    if any(lost_target(record, findings.info.target) for record in findings.trials):
        yield "did not hold: the trial reached the target, but ended short of it."
    compared = [point.scaling for point in findings.points.values() if point.scaling and point.scaling.interval]
    if compared:
        yield "The range after an efficiency is its 95% interval."
    if any(len(scaling.baseline_keys) == 1 for scaling in compared):
        yield "Where a device count was timed only once, that interval leaves out the noise between runs."
    if any(each.speed and _is_stricter_than_stock(each.trial.settings) for each in findings.records):
        yield (
            "Timings in fp32 were taken at full precision. Stock PyTorch rounds to fewer bits in a recent GPU's "
            "convolutions and recurrent layers, and in a TPU's matrix products. So your own script may compute faster, "
            "and scale less well. To time it as PyTorch runs, set precision: stock."
        )
    if len(hardware) > 1:
        yield "These devices differ. Trials are compared within one type only, and a trial on several with none."


def _micro_batch_notes(findings: Findings) -> Iterator[str]:
    """Yields what `micro_batch: auto` has found for each scaling curve."""
    trained = (record for record in findings.in_reading_order(findings.trials) if record.status in RESULTS)
    for settings in (record.trial.settings for record in trained):
        found = f"is {settings.micro_batch}" if settings.micro_batch else "is not needed, as the whole batch fits"
        yield f"At {curve_name(settings, findings.info)}, micro_batch {found}."


def _is_stricter_than_stock(settings: Settings) -> bool:
    """Returns whether raydp's loop turned off a GPU's TF32 convolutions, or a TPU's bf16 matrix products."""
    has_shortcuts = settings.accelerator == "cuda" or settings.collective == "xla"
    return has_shortcuts and settings.precision == "fp32" and not settings.command


def _outcome_notes(record: TrialRecord) -> Iterator[str]:
    """Yields what each of the run's caveats means, and why it gave no result."""
    yield from (f"{caveat}: {_CAVEATS[caveat]}" for caveat in record.caveats)
    if record.trial.timing and record.speed is None:
        cause = "it was interrupted" if record.status == "interrupted" else "too few steps"
        yield f"{record.trial.name} gave no speed: {(record.reason or cause).splitlines()[0]}"
    elif record.status in ("skipped", "failed") and record.reason:
        yield f"{record.status}: {record.reason.splitlines()[0]}"


def _trial_notes(record: TrialRecord) -> Iterator[str]:
    """Yields the trial's own notes, and warnings about a missing timing or a straggler."""
    speed = record.speed
    if not record.started or record.trial.timing:
        return
    yield from record.started.notes
    if speed is None and record.status == "finished" and (not record.script or record.script.batch_size):
        yield "A trial ended within its warm-up, so it has no timing. Give it more steps."
    if speed and is_straggler(speed) and not record.script and not {"uneven", "simulated"} & set(record.caveats):
        yield (
            f"{record.trial.name}: rank {speed.busiest_rank} on {record.ranks[speed.busiest_rank].host} is a "
            f"straggler: it computes {speed.straggler_ms:.3g} ms a step longer than the others."
        )
