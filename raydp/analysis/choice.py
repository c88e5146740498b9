"""Chooses the configuration to recommend, and finds the others that are within the noise of it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raydp.analysis.best import scored
from raydp.analysis.limits import MIN_EFFICIENCY
from raydp.analysis.scaling import ScalingPoint, margin
from raydp.analysis.target import samples_to_target
from raydp.core.identity import CANNOT_AFFECT_RESULT, LAYOUT, configuration_key, training_key
from raydp.core.records import SweepInfo, TrialRecord
from raydp.core.settings import Settings

EDGE = 0.1  # the fraction of a search's range, at either end, that counts as its edge

PointsByKey = Mapping[str, ScalingPoint]  # by the key of each trial that has a timing


class Configuration:
    """Sums up the trials that differ in their seed alone.

    The median seed stands for them all, as the best one would flatter. The times to the target come from the pooled
    timing, so that no trial wins because it happened to run fast.
    """

    def __init__(
        self, finished: list[TrialRecord], statuses: list[str], *, target: float | None, points: PointsByKey
    ) -> None:
        self.records = sorted(finished, key=lambda record: record.quality or 0)  # from the worst to the best
        self.typical = self.records[(len(finished) - 1) // 2]
        self.settings, self.metric = self.typical.trial.settings, str(self.typical.deciding_metric)
        self.scores = [record.scores[self.metric] for record in self.records]
        self.qualities = [record.quality or 0 for record in self.records]  # the scores, negated if lower is better
        self.quality = statistics.fmean(self.qualities)
        self.diverged = statuses.count("diverged")
        self.seeds = len(finished) + self.diverged + statuses.count("failed")

        timed = [points[record.trial.key] for record in self.records if record.trial.key in points]
        self.point = min(timed, key=lambda point: point.contended, default=None)
        reached = [(samples, record) for record in self.records if (samples := samples_to_target(record, target))]
        self.reached = sorted(reached, key=lambda pair: pair[0])  # the seeds that reached the target, soonest first
        self.samples = [samples for samples, _ in self.reached]
        self.seconds = [each * self.point.timing.seconds_per_sample for each in self.samples] if self.point else []
        self.success_rate = len(reached) / self.seeds


@dataclass(frozen=True, eq=False, kw_only=True)
class Winner:
    """Holds the configuration that is best by some measure, and those that tie with it."""

    configuration: Configuration
    record: TrialRecord  # of the seed that stands for it
    ties: Sequence[Configuration]


class Choice:
    """Picks the winners among a sweep's configurations, and recommends the one that the objective asks for.

    There is no cheapest where the devices differ, as one price cannot fit them all.
    """

    def __init__(self, configurations: Sequence[Configuration], objective: str | None) -> None:
        reached = [each for each in configurations if each.seconds]
        device_kinds = {(each.typical.hardware, each.settings.cpus_per_device) for each in reached}
        self.most_accurate = _most_accurate(configurations)
        self.fastest = _soonest(reached, weight=lambda each: 1) if reached else None
        self.cheapest = _soonest(reached, weight=lambda each: each.settings.devices) if len(device_kinds) == 1 else None
        wanted = {"accuracy": self.most_accurate, "cost_to_target": self.cheapest}.get(objective or "")
        self.recommended = wanted or self.fastest or self.most_accurate


def group_seeds(info: SweepInfo, trials: Sequence[TrialRecord], points: PointsByKey) -> list[Configuration]:
    """Returns the configurations of which at least one seed finished with a score, in the order of `trials`."""
    statuses: dict[str, list[str]] = defaultdict(list)
    finished: dict[str, list[TrialRecord]] = defaultdict(list)
    for record in trials:
        statuses[configuration_key(record.trial.settings, info.axes)].append(record.status)
    for record in scored(trials):
        finished[configuration_key(record.trial.settings, info.axes)].append(record)
    keys = [key for key in statuses if key in finished]
    return [Configuration(finished[key], statuses[key], target=info.target, points=points) for key in keys]


def same_training(configuration: Configuration, candidates: Sequence[Configuration]) -> list[Configuration]:
    """Returns the candidates that take the same steps as `configuration` on any layout, including itself."""
    keys = set(map(_training_key, configuration.records))
    return [other for other in candidates if _training_key(other.typical) in keys]


def _training_key(record: TrialRecord) -> str:
    """Returns a key that is equal for trials that take the same steps, up to rounding and random draws.

    BatchNorm makes the steps depend on the layout, unless `micro_batch` is set.
    """
    settings = record.trial.settings
    exact = settings.micro_batch or not (record.started and record.started.batch_norm)
    return training_key(settings, also=() if exact else LAYOUT)


def _most_accurate(configurations: Sequence[Configuration]) -> Winner:
    """Returns the configuration with the fewest diverged seeds, and then the best mean score.

    Rounding must not pick the device count. So among the layouts of that training which score the same, the winner
    is the fastest one that scales efficiently, or else the one with the fewest devices.
    """

    def seconds(each: Configuration) -> float:
        return each.point.timing.seconds_per_sample if each.point else math.inf

    def layout_order(each: Configuration) -> tuple[float, ...]:
        scaling = each.point.scaling if each.point else None
        return (0, seconds(each)) if scaling and scaling.efficiency >= MIN_EFFICIENCY else (1, each.settings.devices)

    fewest = min(each.diverged for each in configurations)
    stable = [each for each in configurations if each.diverged == fewest]
    ranked = sorted(stable, key=lambda each: (-each.quality, seconds(each)))
    layouts = [each for each in same_training(ranked[0], ranked) if _scores_tie(ranked[0], each, rounding=1e-6)]
    best = min(layouts, key=layout_order)
    seen, ties, rounding = set(map(_training_key, best.records)), [], _rounding_noise(configurations)
    for other in ranked:
        if _training_key(other.typical) not in seen:
            seen.update(map(_training_key, other.records))
            if _scores_tie(best, other, rounding):
                ties.append(other)
    return Winner(configuration=best, record=best.typical, ties=ties)


def _scores_tie(best: Configuration, other: Configuration, rounding: float) -> bool:
    """Returns whether chance explains the lead of `best` over `other`.

    Seeds show all of the noise. Without them, only rounding and the sampling error of an accuracy are known.
    """
    started, noise = best.typical.started, rounding
    samples = started and (started.validation_samples or started.test_samples)
    if len(best.records) > 1 and len(other.records) > 1:
        noise = _seed_noise(best.qualities, other.qualities)
    elif samples and best.metric.endswith("_accuracy"):
        variance = sum(each.quality * (1 - each.quality) for each in (best, other)) / samples
        noise = max(rounding, 1.96 * math.sqrt(variance))
    return best.quality - other.quality <= noise


def _seed_noise(ones: Sequence[float], others: Sequence[float]) -> float:
    """Returns the 95% margin of the difference between two means, as in a t-test with a pooled variance."""
    degrees = len(ones) + len(others) - 2
    squares = sum(statistics.pvariance(values) * len(values) for values in (ones, others))
    return margin(squares / degrees * (1 / len(ones) + 1 / len(others)), degrees) if degrees else 0.0


def _rounding_noise(configurations: Sequence[Configuration]) -> float:
    """Returns the median gap in score between trials that differ in their layout alone."""
    qualities: dict[str, list[float]] = defaultdict(list)
    for record in (record for each in configurations for record in each.records if not record.sources):
        qualities[_training_key(record)].append(record.quality or 0)
    return statistics.median([max(each) - min(each) for each in qualities.values() if len(each) > 1] or [0.0])


def _soonest(reached: Sequence[Configuration], weight: Callable[[Configuration], int]) -> Winner:
    """Returns the configuration whose time to the target, multiplied by `weight`, is least.

    One that reaches the target with more of its seeds comes first, however slow it is.
    """
    log_time = {each: round(math.log(statistics.fmean(each.seconds) * weight(each)), 9) for each in reached}
    best, *others = sorted(reached, key=lambda each: (-each.success_rate, log_time[each], -max(each.qualities)))
    rivals = [other for other in others if other.success_rate == best.success_rate]
    ties = [other for other in rivals if log_time[other] - log_time[best] <= _time_noise(best, other)]
    return Winner(configuration=best, record=best.reached[len(best.reached) // 2][1], ties=ties)


def _time_noise(one: Configuration, other: Configuration) -> float:
    """Returns the 95% margin of the logarithm of the ratio between two times to the target.

    It comes from the samples that the seeds needed, and from the timings unless both use the same one.
    """
    noise = _seed_noise(list(map(math.log, one.samples)), list(map(math.log, other.samples)))
    timings = [point.timing for point in {one.point, other.point} if point]
    if len(timings) == 2 and (degrees := sum(timing.degrees for timing in timings)):
        return math.hypot(noise, margin(sum(timing.variance or 0 for timing in timings), degrees))
    return noise


def edges(info: SweepInfo, settings: Settings, tried: Sequence[Settings]) -> dict[str, str]:
    """Returns `lower` or `higher` for each numeric axis on which `settings` lies at that end of what was tried.

    An axis that starts at zero, or a count that starts at one, has nothing lower to try.
    """
    found = {}
    values: list[Any] = [vars(each) | each.params() for each in (settings, *tried)]
    for axis in info.axes.keys() - {"seed", "evals_per_epoch", *LAYOUT, *CANNOT_AFFECT_RESULT}:
        own, *others = (each.get(axis) for each in values)
        numbers: list[Any] = info.axes[axis] if axis in info.ranges else others
        if not all(type(number) in (int, float) for number in (own, *numbers)) or len(set(numbers)) < 2:
            continue
        scale = math.log if info.ranges.get(axis) else float
        value, low, high = (scale(number) for number in (own, min(numbers), max(numbers)))
        near = EDGE * (high - low) if axis in info.ranges else 0
        if value >= high - near:
            found[axis] = "higher"
        elif value <= low + near and min(numbers) != 0 and (min(numbers), type(own)) != (1, int):
            found[axis] = "lower"
    return found
