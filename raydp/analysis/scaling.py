"""Computes speedup and scaling efficiency, from timings that are pooled over the trials that repeat them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from scipy.special import stdtrit

from raydp.core.identity import speed_key
from raydp.core.records import Speed, TrialRecord

MAX_BASELINE_KEYS = 50  # a trial names at most this many of its baseline's trials, though all are pooled


@dataclass(frozen=True, kw_only=True)
class PooledTiming:
    """Holds the mean time per sample over repeated trials, and its uncertainty."""

    seconds_per_sample: float
    variance: float | None  # of that mean, divided by its square; None with a single measurement
    degrees: int  # of freedom
    spread: float | None  # the standard deviation between trials, or within the only one, divided by the mean


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """Compares a timing with its baseline: `efficiency = speedup / (devices / baseline_devices)`."""

    speedup: float
    efficiency: float
    baseline_devices: int
    baseline_keys: tuple[str, ...]
    interval: tuple[float, float] | None  # the 95% interval of the efficiency

    def metrics(self) -> dict[str, float]:
        """Returns the speedup and the efficiency, under their names in MLflow."""
        return {"speedup": self.speedup, "scaling_efficiency": self.efficiency}


class ScalingPoint:
    """Pools the trials that should all have the same speed into one point of a scaling curve.

    A derived trial belongs to the point, but its speed is a copy and so is not pooled. Nor is a contended timing,
    unless there is no other. If any trial timed whole epochs, `pooled` has only those. `caveats` has the ones that bear
    on the pooled timing.

    `step_ms` has the parts of a mean step on the busiest rank, and is empty on XLA.
    """

    def __init__(self, records: Sequence[TrialRecord]) -> None:
        self.keys = {record.trial.key for record in records}
        own = [record for record in records if not record.sources]
        self.measured = [record for record in own if "contended" not in record.caveats] or own
        first = min(self.measured, key=lambda record: record.trial.key)
        self.settings, self.devices = first.trial.settings, first.trial.settings.devices
        self.ran_with = first.ran_with
        self.has_own_batch = "batch_mismatch" in first.caveats or not self.settings.decides("batch_size")
        self.epoch_samples = first.epoch_samples
        self.nodes = len({rank.node_id for rank in first.ranks})
        self.gradient_bytes = (first.started and first.started.gradient_bytes) or 0
        self.contended = "contended" in first.caveats
        self.caveats = {str(caveat) for each in self.measured for caveat in each.caveats}
        self.caveats &= {"simulated", "contended", "socket_fallback"}
        if all("extrapolated" in each.caveats for each in self.measured):
            self.caveats.add("extrapolated")

        self.pooled = [each for each in self.measured if each.speed and each.speed.epoch_seconds] or self.measured
        speeds = [each.speed for each in self.pooled if each.speed]
        self.timing = _pool(speeds)
        self.samples_per_sec = 1 / self.timing.seconds_per_sample
        lengths = [speed.tokens_per_sec / speed.samples_per_sec for speed in speeds if speed.tokens_per_sec]
        self.tokens_per_sec = self.samples_per_sec * statistics.fmean(lengths) if lengths else None
        steps = [speed.step_ms[speed.busiest_rank] for speed in speeds if speed.step_ms]
        self.step_ms = {part: statistics.fmean(step.get(part, 0) for step in steps) for part in next(iter(steps), ())}
        self.gpu_watts = _mean_of_known(each.gpu_watts for each in self.pooled)
        self.gpu_utilization = _mean_of_known(each.gpu_utilization for each in self.pooled)
        self.scaling: Scaling | None = None  # is set if the curve has a baseline to compare the point with


def _mean_of_known(values: Iterable[float | None]) -> float | None:
    return statistics.fmean(known) if (known := [value for value in values if value is not None]) else None


Curve = Sequence[ScalingPoint]  # by rising device count


def scaling_curves(records: Sequence[TrialRecord]) -> list[Curve]:
    """Returns a curve for each set of trials whose speeds can differ only through the device count.

    Diverged trials are left out, as infinities and denormals are computed at another speed. A trial on mixed hardware
    is compared with no other. Replicas that share a device divide its threads, so theirs need not be equal.
    """
    curves: dict[object, dict[int, list[TrialRecord]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        if record.speed and record.status in ("finished", "pruned") and not record.ranks_work_apart:
            settings = record.trial.settings
            threads = None if settings.share_devices else record.ranks[0].threads
            mixed = record.ranks if len(record.hardware) > 1 else None
            conditions = speed_key(settings), record.hardware, mixed, threads, record.versions.get("torch")
            curves[conditions][settings.devices].append(record)
    by_count = (
        [groups[key] for key in sorted(groups)] for _, groups in sorted(curves.items(), key=lambda c: repr(c[0]))
    )
    return [curve for groups in by_count if (curve := _curve(groups))]


def _curve(groups: Sequence[Sequence[TrialRecord]]) -> Curve:
    """Returns a point for each group that has a measured trial, compared with the first point that is not contended.

    A baseline of several devices needs a larger count beside it. Compared only with itself, it would look perfect.
    """
    points = [ScalingPoint(group) for group in groups if not all(record.sources for record in group)]
    if len(points) == 1 or len({point.ran_with.global_batch for point in points}) > 1:
        for point in points if any(each.has_own_batch for each in points) else ():
            # The script has a batch of its own, which grows with the devices, or is taken to as in most scripts.
            point.ran_with = replace(point.ran_with, batch_size=None, batch_per_device=point.ran_with.local_batch)
    baseline = next((point for point in points if not point.contended), None)
    if baseline and (baseline.devices == 1 or baseline.devices < points[-1].devices):
        for point in points[points.index(baseline) :]:
            point.scaling = _compare(point, baseline)
    return points


def _compare(point: ScalingPoint, baseline: ScalingPoint) -> Scaling:
    own, base, fewest = point.timing, baseline.timing, baseline.devices
    speedup = base.seconds_per_sample / own.seconds_per_sample
    efficiency, interval = speedup * fewest / point.devices, None
    if point is not baseline and own.variance is not None and base.variance is not None:
        balanced = len(point.measured) == len(baseline.measured)
        degrees = own.degrees + base.degrees if balanced else min(own.degrees, base.degrees)
        factor = math.exp(margin(own.variance + base.variance, degrees))
        interval = efficiency / factor, efficiency * factor
    keys = tuple(each.trial.key for each in baseline.measured[:MAX_BASELINE_KEYS])
    return Scaling(
        speedup=speedup, efficiency=efficiency, baseline_devices=fewest, baseline_keys=keys, interval=interval
    )


def margin(variance: float, degrees: float) -> float:
    """Returns half the width of a 95% t interval, for an estimate with that variance and degrees of freedom."""
    return float(stdtrit(degrees, 0.975)) * math.sqrt(variance)


def _pool(speeds: list[Speed]) -> PooledTiming:
    """Averages the seconds per sample over repeated trials.

    Timings within one trial are correlated, so each trial counts as one sample. A single trial has only the variance
    of its own timings to go by.
    """
    means = [1 / speed.samples_per_sec for speed in speeds]
    mean = statistics.fmean(means)
    repeats = [repeat for speed in speeds for repeat in speed.seconds_per_sample]
    if len(repeats) < 2:
        return PooledTiming(seconds_per_sample=mean, variance=None, degrees=0, spread=None)
    variance, degrees = statistics.variance(repeats), len(repeats) - 1
    if len(means) > 1:
        variance, degrees = max(statistics.variance(means) / len(means), variance / len(repeats)), len(means) - 1
    spread = statistics.stdev(means if len(means) > 1 else repeats) / mean
    return PooledTiming(seconds_per_sample=mean, variance=variance / mean**2, degrees=degrees, spread=spread)
