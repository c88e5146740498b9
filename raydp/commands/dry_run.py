"""Runs `raydp sweep --dry-run`, which lists the trials and their needs, and estimates the cost from earlier sweeps.

It has to start at once, so nothing that it imports at the top may import NumPy.
"""

import shlex
from collections.abc import Sequence
from typing import Any

from raydp.analysis.estimate import Estimator
from raydp.analysis.target import dollars
from raydp.core.budget import AutoInfo
from raydp.core.errors import InputError
from raydp.core.identity import group_by_training, shown_settings, speed_key
from raydp.core.messages import counted, logger
from raydp.core.records import TrialRecord
from raydp.core.settings import Settings
from raydp.core.spec import Source
from raydp.driver.resolved_job import ResolvedJob, too_few_micro_batches
from raydp.job.job import JobSpec
from raydp.report.table import device_time, duration, limits_text, table
from raydp.tracking.location import require_results

EARLIER_SWEEPS = 5

Work = Sequence[tuple[int, float | None]]  # the devices of each trial, and its seconds if they can be estimated
Total = tuple[float, float]  # the seconds and the device-seconds of all trials


def dry_run(resolved: ResolvedJob) -> tuple[dict[str, Any], list[str]]:
    """Returns what the job would run and what that would cost, both as JSON and as lines of text."""
    job, price = resolved.spec, resolved.spec.price
    grid = [shown_settings(settings, job.axes) for settings in job.grid]
    estimator = Estimator(_earlier_records(job, resolved.source))
    runnable = [settings for settings in grid if not too_few_micro_batches(settings)]
    work = [(each.devices, estimator.seconds(each)) for each in runnable]
    if job.auto:
        lines, listed, total = _auto_lines(job, job.auto), list[Settings](), None
    elif job.search:
        lines, listed, total = _search_lines(job), [], _search_total(job, work)
    else:
        order = ". Each training runs once, on its fastest layout." if job.planner == "factored" else ", in this order"
        heading = f"{job.name}: {counted(len(grid), 'trial')} of {job.workload}{order}"
        lines = [heading, *table([_row(each, job, estimator) for each in grid], left=["length", "needs", "notes"])]
        listed, total = grid, _total(_factored_work(runnable, estimator) if job.planner == "factored" else work)
    if script := resolved.source.script:
        size = f"{sum(len(content) for content, _ in script.folder.files.values()) / 2**20:.2f} MiB"
        first = shlex.join(grid[0].command_words(nodes=1, output_dir="OUTPUT_DIR"))
        lines += [
            f"The first trial runs: {first}",
            f"The nodes get {counted(len(script.folder.files), 'file')}, {size}.",
        ]
    estimate = None
    if total:
        seconds, device_seconds = total
        cost = price and dollars(device_seconds, price)
        estimate = {"seconds": seconds, "device_seconds": device_seconds, "cost": cost}
        cut = "; less where trials stop early" if job.search or grid[0].stop_at_target else ""
        basis = f"Estimated from earlier sweeps on {', '.join(sorted(estimator.hardware))}"
        lines.append(f"{basis}: {duration(seconds)} of trials, and {device_time(device_seconds, price)}{cut}.")
    elif job.auto:
        lines.append("Each trial is chosen from those before it, so there is no list of them and no estimate.")
    elif job.auto_micro_batch:
        lines.append("micro_batch: auto is decided on the devices. For an estimate, give the size that a sweep found.")
    else:
        lines.append("There is no estimate until these trials have been timed. To time them, sweep with max_steps=40.")
    trials = [{"params": settings.params(), "needs": _needs(settings)} for settings in listed]
    return {"trials": trials, "estimate": estimate}, lines


def _earlier_records(job: JobSpec, source: Source) -> list[TrialRecord]:
    """Returns the records of this job's earlier trials that ran the same code, with the latest sweep's first."""
    try:
        require_results()
    except InputError:
        return []
    from raydp.tracking.store import Store

    try:
        store = Store(read_only=True)
        sweeps = store.with_retry(lambda: store.sweeps_of(job.name))[:EARLIER_SWEEPS]
        trials = [trial for sweep in sweeps for trial in store.trials(sweep).values()]
    except InputError as error:
        logger.warning(str(error))
        return []
    same_code = {"workload": job.workload, "code_digest": source.digest}
    return [trial.record for trial in trials if trial.record and same_code.items() <= trial.tags.items()]


def _total(work: Work) -> Total | None:
    """Returns the sums over all trials, or None unless every one has an estimate."""
    known = [(devices, seconds) for devices, seconds in work if seconds is not None]
    if not known or len(known) < len(work):
        return None
    return sum(seconds for _, seconds in known), sum(devices * seconds for devices, seconds in known)


def _factored_work(grid: Sequence[Settings], estimator: Estimator) -> Work:
    """Returns what a factored plan runs: the timing runs, and each training once on its fastest layout."""
    groups = group_by_training((settings, settings) for settings in grid)
    timings = {(speed_key(each), each.devices): each for group in groups if len(group) > 1 for each in group}
    trainings = [min(group, key=lambda each: estimator.seconds(each) or 0) for group in groups]
    return [
        *((each.devices, estimator.seconds(each, timing=True)) for each in timings.values()),
        *((each.devices, estimator.seconds(each)) for each in trainings),
    ]


def _search_total(job: JobSpec, corners: Work) -> Total | None:
    """Returns the total of a search, whose trials are taken to last as long as the corners of its space on average."""
    search, total = job.search, _total(corners)
    if not (search and total):
        return None
    by_time = (search.minutes or float("inf")) * 60 * job.max_concurrent / total[0]
    times = min((search.trials or float("inf")) / len(corners), by_time)
    return total[0] * times, total[1] * times


def _search_lines(job: JobSpec) -> list[str]:
    """Returns the lines that describe a search: its budget, its space, and the most that a trial needs."""
    search = job.search
    assert search
    budget = [counted(search.trials, "trial")] if search.trials else []
    budget += [f"{search.minutes:g} min"] if search.minutes else []
    kind = f"a {search.sampler} search of {job.workload} for {search.objective}"
    lines = [f"{job.name}: {kind}, of {' or '.join(budget)}"]
    for axis, values in job.shown_axes().items():
        scale = " on a log scale" if job.ranges.get(axis) else ""
        lines.append(f"  {axis}: {(' to ' if axis in job.ranges else ', ').join(map(str, values))}{scale}")
    return [*lines, f"A trial needs up to {_needs(max(job.grid, key=lambda settings: settings.devices))}."]


def _auto_lines(job: JobSpec, auto: AutoInfo) -> list[str]:
    """Returns the lines that describe `plan: auto`: its aim, its space and its limits."""
    aim = "the best score, on the most devices that keep it" if job.target is None else f"the least {job.objective}"
    aim += "" if job.target is None else f", with a target of {job.target:g}"
    lines = [f"{job.name}: plan: auto looks for {aim}, for {job.workload}"]
    for axis, values in job.shown_axes().items():
        shown = (" to " if axis in job.ranges else ", ").join(map(str, values))
        unlimited = "up to all that the cluster has" if axis == "devices" else f"any, starting from {shown}"
        lines.append(f"  {axis}: {unlimited if axis in auto.open_axes else shown}")
    lines.append(f"It spends at most {limits_text(auto.budget)}." if auto.budget else "It has no budget.")
    return [*lines, *([f"The training has to fit within {limits_text(auto.within)}."] if auto.within else [])]


def _row(settings: Settings, job: JobSpec, estimator: Estimator) -> dict[str, str]:
    seconds, reason = estimator.seconds(settings), too_few_micro_batches(settings)
    limit = f", at most {settings.max_steps} steps" if settings.max_steps else ""
    length = counted(settings.epochs, "epoch") if settings.decides("epochs") else "the script's own"
    length = counted(settings.samples, "sample") if settings.samples else length
    return settings.labels(job.axes) | {
        "per device": str(settings.local_batch) if settings.decides("batch_size") else "",
        "effective lr": f"{settings.effective_lr:g}" if settings.lr_scaling != "none" else "",
        "length": (counted(settings.steps, "step") if settings.steps else length) + limit,
        "estimate": duration(seconds) if seconds else "",
        "needs": _needs(settings),
        "notes": f"skipped: micro_batch {reason}" if reason else "",
    }


def _needs(settings: Settings) -> str:
    """Returns the devices that a trial needs, in words. There is no cluster yet, so `auto` names both kinds."""
    devices = settings.devices
    gpus, cpus = counted(devices, "GPU"), counted(devices * (settings.cpus_per_device or 1), "CPU core")
    tpus = f"{counted(devices, 'TPU chip')} or {cpus}"
    text = {"auto": f"{gpus} or {cpus}", "cuda": gpus, "cpu": cpus, "xla": tpus}[settings.accelerator]
    nodes = -(-devices // (settings.devices_per_node or devices))
    return text + (f" on {nodes} nodes" if nodes > 1 else "") + (", or fewer shared" if settings.share_devices else "")
