"""`raydp sweep --dry-run`: the trials, what each needs, and what they would cost where earlier sweeps tell."""

import itertools
from collections.abc import Sequence
from typing import Any

from raydp.analysis.estimate import Estimator
from raydp.analysis.target import dollars
from raydp.core.errors import InputError
from raydp.core.identity import group_by_training, speed_key
from raydp.core.messages import counted, logger
from raydp.core.records import TrialRecord
from raydp.core.secrets import redacted
from raydp.core.settings import Settings
from raydp.core.spec import Source
from raydp.driver.resolved_job import ResolvedJob, too_few_micro_batches
from raydp.job.job import JobSpec
from raydp.report.answer import held
from raydp.report.table import duration, table
from raydp.tracking.location import require_results

EARLIER_SWEEPS = 5


def dry_run(resolved: ResolvedJob) -> tuple[dict[str, Any], list[str]]:
    """As JSON, and in words."""
    job, price = resolved.spec, resolved.spec.price
    grid = [Settings(**redacted(vars(settings))) for settings in job.grid]
    estimator = Estimator(_earlier(job, resolved.source))
    runnable = [settings for settings in grid if not too_few_micro_batches(settings)]
    work = [(each.devices, estimator.seconds(each)) for each in runnable]
    if job.search:
        lines, listed, total = _search(job), [], _search_total(job, work)
    else:
        heading = f"{job.name}: {counted(len(grid), 'trial')} of {job.workload}"
        heading += (
            ". Each training runs once, on its fastest layout." if job.planner == "factored" else ", in this order"
        )
        lines = [heading, *table([_row(each, job, estimator) for each in grid], left=["length", "needs", "notes"])]
        listed, total = grid, _total(_factored(runnable, estimator) if job.planner == "factored" else work)
    estimate = None
    if total:
        estimate = {"seconds": total[0], "device_seconds": total[1], "cost": price and dollars(total[1], price)}
        cut = "; less where trials stop early" if job.search or grid[0].stop_at_target else ""
        basis = f"Estimated from earlier sweeps on {', '.join(sorted(estimator.hardware))}"
        lines.append(f"{basis}: {duration(total[0])} of trials, and {held(total[1], price)}{cut}.")
    else:
        lines.append(f"No estimate: earlier sweeps of {job.name} have not timed all of this. max_steps=40 would.")
    trials = [{"params": settings.params(), "needs": _needs(settings)} for settings in listed]
    return {"trials": trials, "estimate": estimate}, lines


def _earlier(job: JobSpec, source: Source) -> list[TrialRecord]:
    """Of the same code, the latest sweep's first."""
    try:
        require_results()
    except InputError:
        return []
    from raydp.tracking.store import Store

    try:
        store = Store()
        sweeps = store.with_retry(lambda: list(itertools.islice(store.sweeps(job_name=job.name), EARLIER_SWEEPS)))
        trials = [trial for sweep in sweeps for trial in store.trials(sweep).values()]
    except InputError as error:
        logger.warning(str(error))
        return []
    ours = {"workload": job.workload, "code_digest": source.digest}
    return [trial.record for trial in trials if trial.record and ours.items() <= trial.tags.items()]


Work = Sequence[tuple[int, float | None]]  # devices, and seconds where they are known


def _total(work: Work) -> tuple[float, float] | None:
    known = [(devices, seconds) for devices, seconds in work if seconds is not None]
    if not known or len(known) < len(work):
        return None
    return sum(seconds for _, seconds in known), sum(devices * seconds for devices, seconds in known)


def _factored(grid: Sequence[Settings], estimator: Estimator) -> Work:
    groups = group_by_training((settings, settings) for settings in grid)
    timings = {(speed_key(each), each.devices): each for group in groups if len(group) > 1 for each in group}
    trainings = [min(group, key=lambda each: estimator.seconds(each) or 0) for group in groups]
    return [
        *((each.devices, estimator.seconds(each, timing=True)) for each in timings.values()),
        *((each.devices, estimator.seconds(each)) for each in trainings),
    ]


def _search_total(job: JobSpec, corners: Work) -> tuple[float, float] | None:
    search, total = job.search, _total(corners)
    if not (search and total):
        return None
    by_time = (search.minutes or float("inf")) * 60 * job.max_concurrent / total[0]
    times = min((search.trials or float("inf")) / len(corners), by_time)
    return total[0] * times, total[1] * times


def _search(job: JobSpec) -> list[str]:
    search = job.search
    assert search
    budget = [counted(search.trials, "trial")] if search.trials else []
    budget += [f"{search.minutes:g} min"] if search.minutes else []
    lines = [
        f"{job.name}: a {search.sampler} search of {job.workload} for {search.objective}, of {' or '.join(budget)}"
    ]
    for axis, values in redacted(job.axes).items():
        scale = " on a log scale" if job.ranges.get(axis) else ""
        lines.append(f"  {axis}: {(' to ' if axis in job.ranges else ', ').join(map(str, values))}{scale}")
    return [*lines, f"A trial needs up to {_needs(max(job.grid, key=lambda settings: settings.devices))}."]


def _row(settings: Settings, job: JobSpec, estimator: Estimator) -> dict[str, str]:
    seconds, reason = estimator.seconds(settings), too_few_micro_batches(settings)
    return settings.labels(job.axes) | {
        "per device": str(settings.local_batch),
        "effective lr": f"{settings.effective_lr:g}" if settings.lr_scaling != "none" else "",
        "length": counted(settings.epochs, "epoch")
        + f", at most {settings.max_steps} steps" * bool(settings.max_steps),
        "estimate": duration(seconds) if seconds else "",
        "needs": _needs(settings),
        "notes": f"skipped: micro_batch {reason}" if reason else "",
    }


def _needs(settings: Settings) -> str:
    """What a trial will ask of a cluster, before there is one to settle `auto`."""
    devices = settings.devices
    gpus, cpus = counted(devices, "GPU"), counted(devices * (settings.cpus_per_device or 1), "CPU core")
    tpus = f"{counted(devices, 'TPU chip')} or {cpus}"
    words = {"auto": f"{gpus} or {cpus}", "cuda": gpus, "cpu": cpus, "xla": tpus}[settings.accelerator]
    nodes = -(-devices // (settings.devices_per_node or devices))
    return words + (f" on {nodes} nodes" if nodes > 1 else "") + (", or fewer shared" if settings.share_devices else "")
