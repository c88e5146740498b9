"""Writes what the answer says about a user's script: its faults, what is off the clock, and what is assumed."""

import difflib
from collections.abc import Callable, Iterator, Sequence

from raydp.analysis.findings import Findings
from raydp.analysis.speed import is_straggler
from raydp.analysis.target import steps_at_target
from raydp.core.command import placeholders_in
from raydp.core.identity import data_key
from raydp.core.messages import counted
from raydp.core.metric import stored_name
from raydp.core.records import TrialRecord
from raydp.core.script_facts import Fault
from raydp.report.figures import time_text

NOTICEABLE_MS = 5.0  # a part of a step that takes less is never called a fault
SLOW_LOADER = 1 / 3  # of a step
SLOW_BETWEEN_STEPS = 1 / 2
NOTICEABLE_SECONDS = 2.0

_FAULTS: dict[Fault, str] = {
    "not_distributed": "The script never joins a process group, so each rank trains by itself, and the speedup is not "
    "real. A loop of your own needs init_process_group and DistributedDataParallel. Lightning needs {devices} as its "
    "Trainer's devices. On CPUs, Accelerate and Hugging Face's Trainer need env.ACCELERATE_USE_CPU=true.",
    "same_samples": "Every rank trains on the same samples, so more devices only repeat the work, and the speedup is "
    "not real. Give the DataLoader a DistributedSampler, or seed each rank's batches differently.",
    "weights_differ": "The ranks' weights differ because nothing syncs them, so each trains a model of its own, and "
    "the speedup is not real. Wrap the model in DistributedDataParallel, and call that wrapper, not its .module.",
    "syncs_every_pass": "The script does an allreduce for every micro-batch, where one in each step is enough. Run all "
    "but a step's last micro-batch under model.no_sync().",
    "same_order": "Every epoch has its samples in the same order. Call sampler.set_epoch(epoch) before each one.",
    "left_in_eval_mode": "The model stays in eval mode after an evaluation, so it trains on without dropout or batch "
    "statistics. Call model.train() again.",
    "keeps_gradients": "The gradients are not cleared between steps, so they pile up. Call optimizer.zero_grad().",
    "detects_anomalies": "Autograd's anomaly detection is on, which slows every step. Turn off set_detect_anomaly.",
    "metric_differs": "The ranks print different values of the metric, so each has probably scored only its own part "
    "of the data. The first rank's value is used. Sum over the ranks with all_reduce before printing it.",
}


def fault_paragraphs(findings: Findings) -> Iterator[str]:
    """Yields a paragraph for each thing that the script does wrong. Where one has figures, they are of one trial."""
    ran = [each for each in findings.in_reading_order(findings.records) if each.script and not each.sources]
    ran.sort(key=lambda each: -each.trial.settings.devices)
    if text := metric_never_seen(findings.trials):
        yield text
    found = {fault for each in ran if each.script for fault in each.script.faults}
    yield from (text for fault, text in _FAULTS.items() if fault in found)
    if found.isdisjoint({"same_samples", "not_distributed"}):
        yield from _whole_data_on_each_rank(ran)
    checks: Sequence[Callable[[TrialRecord], str | None]] = (
        _batch,
        _rate,
        _loader,
        _straggler,
        _between_steps,
        _pauses,
    )
    for check in checks:
        if text := next(filter(None, map(check, ran)), None):
            yield text


def metric_never_seen(trials: Sequence[TrialRecord]) -> str | None:
    """Returns the paragraph that says so if the script has run to an end, and no trial has shown the metric."""
    ended = [each for each in trials if each.status == "finished" and each.script and not each.sources]
    wanted = next((each for each in ended if each.started and each.started.metrics), None)
    if not (wanted and wanted.started and wanted.script) or any(each.evaluations for each in trials):
        return None
    names = wanted.script.names_seen
    seen = f"It printed figures under these names: {', '.join(names)}." if names else "It printed no named figure."
    if near := difflib.get_close_matches(wanted.started.metrics[0], list(map(stored_name, names)), n=1):
        seen += f" Did you mean {near[0]}?"
    early = " It was stopped at max_steps, which may be before it first evaluates." if wanted.script.stopped else ""
    before = " after its first step" if wanted.chance is not None else ""
    return (
        f"The script never printed {wanted.started.metrics[0]}{before}. {seen}{early} Set metric to one of its names, "
        "or to a pattern, or leave it out to study the speed alone."
    )


def how_to_read(findings: Findings) -> Iterator[str]:
    """Yields paragraphs on the trial to take: where its score is from, its time outside steps, and what is assumed."""
    record, target = findings.to_take and findings.trained(findings.to_take), findings.info.target
    if record and record.script and (line := record.script.metric_line):
        if not (record.trial.settings.stop_at_target and steps_at_target(record, target)):  # it may have printed on
            yield f"The score was read from this line: {line}"
        if target and 1 < target <= 100 and "%" in line and max(record.scores.values(), default=2) <= 1:
            yield f"A percentage is stored as a fraction, so write the target as {target / 100:g}."
    if record and (facts := record.script) and record.speed and facts.startup_seconds is not None:
        parts = {"starting and exiting": facts.startup_seconds, "warming up": record.speed.warmup_seconds}
        parts |= {"evaluating": facts.evaluation_seconds or 0, "saving": facts.saving_seconds or 0}
        *others, last = (f"{time_text(seconds)} {name}" for name, seconds in parts.items() if seconds)
        spent = f"{', '.join(others)} and {last}" if others else last
        yield f"The speeds are of training alone. Besides that, {record.trial.name} spent {spent}."
    if record and record.script and record.script.stopped:
        steps = counted(record.steps, "step")
        yield f"raydp stopped that trial after {steps}, but its torchrun line runs to the script's own end."
    if any(each.sources and each.script for each in findings.trials):
        yield (
            "The derived scores rest on an assumption: that the script trains the same on every device count. raydp "
            "has checked only that its global batch is the same. To train on each count, set plan=full."
        )


def _batch(record: TrialRecord) -> str | None:
    settings, facts = record.trial.settings, record.script
    if "batch_mismatch" not in record.caveats or not (facts and facts.batch_size):
        return None
    wanted, devices, passes = settings.global_batch, settings.devices, facts.micro_batches or 1
    used, advice = placeholders_in(settings.command or ""), []
    accumulates = passes > 1 and facts.batch_size in (
        wanted * passes,
        wanted * passes * devices,
        wanted * passes / devices,
    )
    ratio = facts.batch_size / wanted / (passes if accumulates else 1)
    if devices > 1 and ratio == devices and "batch_size" in used:
        advice.append("Its flag is for one device, so give it {batch_per_device} in place of {batch_size}.")
    if devices > 1 and ratio * devices == 1 and "batch_per_device" in used:
        advice.append("Its flag is for all devices together, so give it {batch_size} in place of {batch_per_device}.")
    if accumulates:
        advice.append(f"It accumulates {passes} micro-batches in a step, so set its gradient accumulation to 1.")
    return (
        f"The script's batch is not the trial's: with batch_size={wanted} on {counted(devices, 'device')}, a step had "
        f"{facts.batch_size} samples. {' '.join(advice) or 'Check which flag sets its batch size.'} "
        "The speeds and the scaling come from the measured batches."
    )


def _rate(record: TrialRecord) -> str | None:
    if not (record.script and "lr_unused" in record.script.faults):
        return None
    return (
        f"The optimizer never had the trial's lr: with lr={record.trial.settings.effective_lr:g}, its highest was "
        f"{record.script.lr:g}. Check that {{lr}} follows the right flag, and whether the script scales or replaces it."
    )


def _whole_data_on_each_rank(ran: Sequence[TrialRecord]) -> Iterator[str]:
    """Yields a paragraph if an epoch grows with the device count, which ranks that shuffle differently would hide."""
    sized = [each for each in ran if each.epoch_samples]
    fewest = {data_key(each.trial.settings): each for each in sized}  # as they come with the most devices first
    for many in sized:
        few = fewest[data_key(many.trial.settings)]
        devices, growth = many.trial.settings.devices, (many.epoch_samples or 0) / (few.epoch_samples or 1)
        if (ratio := devices / few.trial.settings.devices) > 1 and growth > 1 + 0.8 * (ratio - 1):
            yield (
                f"Every rank goes through all of the data: an epoch has {few.epoch_samples:,} samples on "
                f"{counted(few.trial.settings.devices, 'device')}, and {many.epoch_samples:,} on {devices}. So more "
                "devices train for longer, and do not finish sooner. Give the DataLoader a DistributedSampler."
            )
            return


def _share(record: TrialRecord, part: str, least: float) -> str | None:
    """Returns a part's time and its share of the step, in words, if it is large on every rank."""
    ranks = record.speed.step_ms if record.speed else ()
    parts = min(ranks, key=lambda parts: parts.get(part, 0), default={})
    if (ms := parts.get(part, 0)) < max(NOTICEABLE_MS, least * sum(parts.values())):
        return None
    return f"{ms:.3g} ms, which is {ms / sum(parts.values()):.0%} of a step at {record.trial.name}"


def _loader(record: TrialRecord) -> str | None:
    share = _share(record, "data", SLOW_LOADER)
    return share and (
        f"The loader is slow: the script waits for data for {share}. Give the DataLoader more num_workers and the "
        "cores to run them, or prepare the data beforehand."
    )


def _between_steps(record: TrialRecord) -> str | None:
    share = _share(record, "other", SLOW_BETWEEN_STEPS)
    return share and (
        f"The script's own code between two steps takes {share}. Look for work there that need not be done at every "
        "step, such as logging, saving or making batches."
    )


def _straggler(record: TrialRecord) -> str | None:
    speed = record.speed
    if not (speed and is_straggler(speed) and speed.straggler_ms > NOTICEABLE_MS):
        return None
    if {"simulated", "contended"} & set(record.caveats):
        return None
    host = record.ranks[speed.busiest_rank].host
    return (
        f"One rank is slow: at {record.trial.name}, rank {speed.busiest_rank} on {host} "
        f"works {speed.straggler_ms:.3g} ms a step longer than the others, which wait for it. Look for work that only "
        "that rank does, or for a slower device."
    )


def _pauses(record: TrialRecord) -> str | None:
    facts = record.script
    if not (facts and record.speed) or facts.stopped:
        return None
    training = record.samples_by(record.steps) / record.speed.samples_per_sec
    seconds, what = max((facts.evaluation_seconds or 0, "evaluating"), (facts.saving_seconds or 0, "saving"))
    if seconds < max(training, NOTICEABLE_SECONDS):
        return None
    return (
        f"The script spends longer {what} than training: {time_text(seconds)} against {time_text(training)}, at "
        f"{record.trial.name}. More devices may not shorten that. Do it less often."
    )
