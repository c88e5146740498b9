"""Computes a trial's speed from the times of its single steps."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from raydp.core.events import Bucket, StepTimings, TrialStarted
from raydp.core.records import Speed

MIN_REPEATS = 3  # with fewer whole epochs than this, blocks of steps show how the speed varies
BLOCKS = 5
# Ray's own processes and the driver take a little of a busy machine's cores, in bursts. Other work takes more.
MAX_LOST_FRACTION = 0.25
MAX_LOST_SECONDS = 0.25


def measure_speed(
    windows: Sequence[StepTimings],
    started: TrialStarted,
    restarted_at: int | None = None,
    buckets: tuple[Bucket, ...] = (),
) -> Speed | None:
    """Returns the trial's speed, or None if it trained no full batch after its warm-up.

    A warm-up step counts with the time that its samples take in steady state. The warm-up after a restart, from step
    `restarted_at` on, is not part of `warmup_seconds`.
    """
    if not windows:
        return None
    columns = [(w.seconds, w.samples, w.steady, w.first_step + np.arange(len(w.seconds))) for w in windows]
    seconds, samples, steady, steps = map(np.concatenate, zip(*columns, strict=True))
    full = steady & (samples >= max(1, np.sort(samples)[len(samples) // 2]))  # a script's batches may vary in size
    if not full.any():
        return None

    adjusted = np.where(steady, seconds, samples * seconds[full].sum() / samples[full].sum())
    epoch_seconds = []
    if started.steps_per_epoch:
        epochs = steps // started.steps_per_epoch
        complete = (np.bincount(epochs) == started.steps_per_epoch) & (np.bincount(epochs, full) > 0)
        if (np.bincount(epochs, samples)[complete] == started.train_samples).all():  # a script's may differ
            epoch_seconds = np.bincount(epochs, adjusted)[complete].tolist()
    unit = started.train_samples or 1  # the samples in an epoch, or else one sample
    unit_seconds = statistics.fmean(epoch_seconds) if epoch_seconds else float(adjusted.sum() / samples.sum() * unit)

    def block_rates(count: int) -> list[float]:
        blocks = np.array_split(np.flatnonzero(full), min(count, full.sum()))
        return [float(samples[block].sum() / seconds[block].sum()) for block in blocks]

    by_block = [unit_seconds * block_rates(1)[0] / rate for rate in block_rates(BLOCKS)]
    step_ms = tuple(
        {part: total * 1000 / int(steady.sum()) for part, total in rank.items()} for rank in _part_totals(windows)
    )
    computing = [sum(parts.values()) - parts["allreduce"] for parts in step_ms] or [0.0]
    busiest = int(np.argmax(computing))
    others = computing[:busiest] + computing[busiest + 1 :]
    tokens = sum(window.tokens or 0 for window in windows)
    return Speed(
        samples_per_sec=unit / unit_seconds,
        sec_per_epoch=unit_seconds if started.train_samples else None,
        epoch_seconds=tuple(epoch_seconds),
        repeats=tuple(epoch_seconds if len(epoch_seconds) >= MIN_REPEATS else by_block),
        warmup_seconds=float(seconds[~steady & (steps < (restarted_at or np.inf))].sum()),
        step_ms=step_ms,
        busiest_rank=busiest,
        straggler_ms=computing[busiest] - statistics.median(others or computing),
        block_rates=tuple(block_rates(100)),
        buckets=buckets,
        tokens_per_sec=float(tokens / samples.sum() * unit / unit_seconds) or None,
    )


def _part_totals(windows: Sequence[StepTimings]) -> list[dict[str, float]]:
    """Returns each rank's seconds in each part. Windows from an earlier release's checkpoint may lack a part."""
    totals = [defaultdict[str, float](float) for _ in windows[-1].parts]
    for window in windows:
        for rank, parts in zip(totals, window.parts, strict=True):
            for part, seconds in zip(window.part_names, parts, strict=True):
                rank[part] += seconds
    return list(map(dict, totals))


def lost_its_cores(windows: Sequence[StepTimings]) -> bool:
    """Returns whether other processes kept a replica off its cores for long enough to spoil the timing."""
    lost, timed = sum(each.lost_seconds for each in windows), sum(sum(each.seconds) for each in windows)
    return lost > max(MAX_LOST_SECONDS, MAX_LOST_FRACTION * timed)


def is_straggler(speed: Speed) -> bool:
    """Returns whether the other ranks wait for the busiest one for more than a fifth of each step."""
    return len(speed.step_ms) > 1 and speed.straggler_ms > sum(speed.step_ms[speed.busiest_rank].values()) / 5
