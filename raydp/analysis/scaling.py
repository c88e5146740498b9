"""Speedup and efficiency, from timings pooled over the trials that repeat them."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from raydp.records import Speed, TrialRecord
from raydp.settings import OPERATIONAL, Settings

Interval = tuple[float, float]

CANNOT_AFFECT_SPEED = OPERATIONAL | {
    *("lr", "lr_scaling", "base_batch_size", "warmup_epochs", "schedule"),
    *("seed", "epochs", "max_steps", "test_samples"),
}
_ONLY_ON_OR_OFF_MATTERS = ("momentum", "weight_decay", "grad_clip")


@dataclass(frozen=True)
class Scaling:
    speedup: float
    efficiency: float
    baseline_devices: int
    baseline_keys: tuple[str, ...]
    interval: Interval | None  # 95%, of the efficiency

    def metrics(self) -> dict[str, float]:
        return {"speedup": self.speedup, "scaling_efficiency": self.efficiency}


@dataclass(frozen=True)
class _Pooled:
    sec_per_epoch: float
    variance: float | None  # of that mean, over its square
    degrees: int


def family(settings: Settings) -> str:
    """Equal for trials whose speed can differ through the device count alone."""
    values = {name: value for name, value in vars(settings).items() if name not in CANNOT_AFFECT_SPEED}
    return repr(values | {name: bool(values[name]) for name in _ONLY_ON_OR_OFF_MATTERS} | {"devices": None})


def scaling(records: Sequence[TrialRecord]) -> dict[str, Scaling]:
    """By trial key. A trial with nothing fair to be compared with is left out."""
    families: dict[object, dict[tuple[int, bool], list[TrialRecord]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        # A diverged trial computes on infinities and denormals, at another speed.
        if record.speed and record.status in ("finished", "pruned") and len(record.hardware) == 1:
            settings = record.trial.settings
            threads = None if settings.share_devices else record.seats[0].threads  # those who share divide them
            conditions = family(settings), record.hardware, threads, record.versions.get("torch")
            families[conditions][settings.devices, "contended" in record.caveats].append(record)
    results: dict[str, Scaling] = {}
    for groups in families.values():
        fewest = min((devices for devices, contended in groups if not contended), default=None)
        if fewest is None or (fewest > 1 and all(devices <= fewest for devices, _ in groups)):
            continue  # eight devices compared with themselves would read as perfect scaling
        baseline = groups[fewest, False]
        for group in (group for (devices, _), group in groups.items() if devices >= fewest):
            result = _compare(group, baseline)
            results |= {record.trial.key: result for record in group}
    return results


def _compare(group: list[TrialRecord], baseline: list[TrialRecord]) -> Scaling:
    from scipy.special import stdtrit

    own, base = (_pool([record.speed for record in records if record.speed]) for records in (group, baseline))
    devices, fewest = group[0].trial.settings.devices, baseline[0].trial.settings.devices
    speedup = base.sec_per_epoch / own.sec_per_epoch
    efficiency = speedup * fewest / devices
    result = Scaling(speedup, efficiency, fewest, tuple(record.trial.key for record in baseline), None)
    if group is baseline or own.variance is None or base.variance is None:
        return result
    variance = own.variance + base.variance
    degrees = own.degrees + base.degrees if len(group) == len(baseline) else min(own.degrees, base.degrees)
    margin = math.exp(float(stdtrit(degrees, 0.975)) * math.sqrt(variance))
    return dataclasses.replace(result, interval=(efficiency / margin, efficiency * margin))


def _pool(speeds: list[Speed]) -> _Pooled:
    """The stretches of one trial share its luck, so more of them do not make up for few trials."""
    speeds = [speed for speed in speeds if speed.epoch_seconds] or speeds  # measured epochs before extrapolated ones
    means = [speed.sec_per_epoch for speed in speeds]
    mean = statistics.fmean(means)
    repeats = [repeat for speed in speeds for repeat in speed.repeats]
    if len(repeats) < 2:
        return _Pooled(mean, None, 0)
    if len(means) == 1:  # all there is to go by: runs are taken to differ as much as its stretches do
        return _Pooled(mean, statistics.variance(repeats) / mean**2, len(repeats) - 1)
    variance = max(statistics.variance(means) / len(means), statistics.variance(repeats) / len(repeats))
    return _Pooled(mean, variance / mean**2, len(means) - 1)
