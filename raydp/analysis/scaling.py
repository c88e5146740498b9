"""Speedup and efficiency, from timings pooled over the trials that repeat them."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from raydp.core.events import STEP_PARTS
from raydp.core.identity import speed_key
from raydp.core.records import Speed, TrialRecord
from raydp.core.settings import Settings

Interval = tuple[float, float]

MAX_BASELINES = 50  # that a trial names; all are pooled


@dataclass(frozen=True, kw_only=True)
class Pooled:
    seconds_per_sample: float
    variance: float | None  # of that mean, over its square
    degrees: int


@dataclass(frozen=True, kw_only=True)
class Scaling:
    speedup: float
    efficiency: float
    baseline_devices: int
    baseline_keys: tuple[str, ...]
    interval: Interval | None  # 95%, of the efficiency

    def metrics(self) -> dict[str, float]:
        return {"speedup": self.speedup, "scaling_efficiency": self.efficiency}


@dataclass(frozen=True, eq=False, kw_only=True)
class ScalingPoint:
    """One timing, and the trials that repeat it or are derived from it."""

    measured: Sequence[TrialRecord]
    keys: frozenset[str]
    pooled: Pooled
    scaling: Scaling | None  # None where there is nothing fair to compare it with

    @property
    def settings(self) -> Settings:
        return self.measured[0].trial.settings

    @property
    def devices(self) -> int:
        return self.settings.devices

    @property
    def contended(self) -> bool:
        return "contended" in self.measured[0].caveats

    @property
    def marks(self) -> set[str]:
        """The caveats that bear on the pooled timing."""
        marks = {str(mark) for each in self.measured for mark in each.caveats} & {"simulated", "contended"}
        return marks | ({"extrapolated"} if all("extrapolated" in each.caveats for each in self.measured) else set())

    @property
    def samples_per_sec(self) -> float:
        return 1 / self.pooled.seconds_per_sample

    @property
    def step_ms(self) -> dict[str, float]:
        """The parts of a mean step on the busiest rank. XLA has none."""
        speeds = [each.speed for each in self.measured if each.speed and each.speed.step_ms]
        steps = [speed.step_ms[speed.busiest_rank] for speed in speeds]
        return {part: statistics.fmean(step[part] for step in steps) for part in STEP_PARTS if steps}


Curve = Sequence[ScalingPoint]  # timings that differ in the device count alone, which rises


def scaling_curves(records: Sequence[TrialRecord]) -> list[Curve]:
    families: dict[object, dict[tuple[int, bool], list[TrialRecord]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        # A diverged trial computes on infinities and denormals, at another speed.
        if record.speed and record.status in ("finished", "pruned"):
            settings = record.trial.settings
            threads = None if settings.share_devices else record.ranks[0].threads  # those who share divide them
            mixed = record.ranks if len(record.hardware) > 1 else None  # compared with nothing else
            conditions = speed_key(settings), record.hardware, mixed, threads, record.versions.get("torch")
            families[conditions][settings.devices, "contended" in record.caveats].append(record)
    return [curve for groups in families.values() if (curve := _curve(groups))]


def _curve(groups: dict[tuple[int, bool], list[TrialRecord]]) -> Curve:
    # A derived trial is a copy of a timing, not a repeat.
    measured = {place: own for place in sorted(groups) if (own := [each for each in groups[place] if not each.sources])}
    fewest = min((devices for devices, contended in measured if not contended), default=math.inf)
    if fewest > 1 and all(devices <= fewest for devices, _ in measured):
        fewest = math.inf  # eight devices compared with themselves would read as perfect scaling
    return [
        ScalingPoint(
            measured=group,
            keys=frozenset(record.trial.key for record in groups[place]),
            pooled=_pool(group),
            scaling=_compare(group, measured[int(fewest), False]) if place[0] >= fewest else None,
        )
        for place, group in measured.items()
    ]


def _compare(group: list[TrialRecord], baseline: list[TrialRecord]) -> Scaling:
    own, base = _pool(group), _pool(baseline)
    devices, fewest = group[0].trial.settings.devices, baseline[0].trial.settings.devices
    speedup = base.seconds_per_sample / own.seconds_per_sample
    efficiency, interval = speedup * fewest / devices, None
    if group is not baseline and own.variance is not None and base.variance is not None:
        degrees = own.degrees + base.degrees if len(group) == len(baseline) else min(own.degrees, base.degrees)
        factor = math.exp(margin(own.variance + base.variance, degrees))
        interval = efficiency / factor, efficiency * factor
    keys = tuple(each.trial.key for each in baseline[:MAX_BASELINES])
    return Scaling(
        speedup=speedup, efficiency=efficiency, baseline_devices=fewest, baseline_keys=keys, interval=interval
    )


def margin(variance: float, degrees: float) -> float:
    """Half the width of a 95% t interval."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 0.975)) * math.sqrt(variance)


def _pool(records: list[TrialRecord]) -> Pooled:
    """The stretches of one trial share its luck, so more of them do not make up for few trials."""
    speeds: list[Speed] = [record.speed for record in records if record.speed]
    speeds = [speed for speed in speeds if speed.epoch_seconds] or speeds  # measured epochs before extrapolated ones
    means = [1 / speed.samples_per_sec for speed in speeds]
    mean = statistics.fmean(means)
    repeats = [repeat for speed in speeds for repeat in speed.seconds_per_sample]
    if len(repeats) < 2:
        return Pooled(seconds_per_sample=mean, variance=None, degrees=0)
    variance, degrees = statistics.variance(repeats), len(repeats) - 1  # of one trial, this is all there is to go by
    if len(means) > 1:
        variance, degrees = max(statistics.variance(means) / len(means), variance / len(repeats)), len(means) - 1
    return Pooled(seconds_per_sample=mean, variance=variance / mean**2, degrees=degrees)
