"""From the times of single steps to a trial's speed."""

import statistics
from collections.abc import Sequence

import numpy as np

from raydp.core.events import STEP_PARTS, Bucket, StepTimings, TrialStarted
from raydp.core.records import Speed

MIN_REPEATS = 3
BLOCKS = 5


def measure_speed(
    stretches: Sequence[StepTimings],
    started: TrialStarted,
    restarted_at: int | None = None,
    buckets: tuple[Bucket, ...] = (),
) -> Speed | None:
    """None if no full batch was trained in steady state."""
    if not stretches:
        return None
    seconds, samples, steady, steps = (
        np.concatenate(column)
        for column in zip(
            *(
                (each.seconds, each.samples, each.steady, each.first_step + np.arange(len(each.seconds)))
                for each in stretches
            ),
            strict=True,
        )
    )
    full = steady & (samples == samples.max())
    if not full.any():
        return None
    # A warm-up step is charged what its samples cost in steady state.
    charged = np.where(steady, seconds, samples * seconds[full].sum() / samples[full].sum())
    epochs = steps // started.steps_per_epoch
    complete = (np.bincount(epochs) == started.steps_per_epoch) & (np.bincount(epochs, full) > 0)
    epoch_seconds = np.bincount(epochs, charged)[complete].tolist()
    per_sample = charged.sum() / samples.sum()
    sec_per_epoch = statistics.fmean(epoch_seconds) if epoch_seconds else per_sample * started.train_samples
    repeats = epoch_seconds
    if len(repeats) < MIN_REPEATS:
        blocks = np.array_split(seconds[full], min(BLOCKS, int(full.sum())))
        repeats = [float(sec_per_epoch * block.mean() / seconds[full].mean()) for block in blocks]
    step_ms = _step_parts(stretches, int(steady.sum()))
    computing = [sum(parts.values()) - parts["allreduce"] for parts in step_ms] or [0.0]
    busiest = int(np.argmax(computing))
    others = computing[:busiest] + computing[busiest + 1 :] or computing
    return Speed(
        samples_per_sec=float(started.train_samples / sec_per_epoch),
        sec_per_epoch=float(sec_per_epoch),
        epoch_seconds=tuple(epoch_seconds),
        repeats=tuple(repeats),
        warmup_seconds=float(seconds[~steady & (steps < (restarted_at or np.inf))].sum()),
        step_ms=step_ms,
        busiest_rank=busiest,
        straggler_ms=computing[busiest] - statistics.median(others),
        pace=tuple(
            float(samples.max() / block.mean()) for block in np.array_split(seconds[full], min(100, full.sum()))
        ),
        buckets=buckets,
    )


def _step_parts(stretches: Sequence[StepTimings], steps: int) -> tuple[dict[str, float], ...]:
    totals = np.sum([stretch.parts for stretch in stretches], axis=0)
    return tuple(dict(zip(STEP_PARTS, rank, strict=True)) for rank in (totals * 1000 / steps).tolist())


def is_straggler(speed: Speed) -> bool:
    """Whether the others wait for one rank for more than a fifth of each step."""
    return len(speed.step_ms) > 1 and speed.straggler_ms > sum(speed.step_ms[speed.busiest_rank].values()) / 5
