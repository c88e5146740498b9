"""Which configuration to take, and which others cannot be told from it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raydp.analysis.best import scored
from raydp.analysis.limits import MIN_EFFICIENCY
from raydp.analysis.scaling import Pooled, ScalingPoint, margin
from raydp.analysis.target import samples_to_target
from raydp.core.identity import CANNOT_AFFECT_RESULT, LAYOUT, configuration_key, training_key
from raydp.core.records import SweepInfo, TrialRecord
from raydp.core.settings import Settings

EDGE = 0.1  # of a range, from either end


@dataclass(frozen=True, eq=False)
class Group:
    """Trials that differ in their seed alone."""

    records: Sequence[TrialRecord]  # that finished, from the worst to the best
    diverged: int
    seeds: int  # with those that diverged or failed
    reached: Sequence[tuple[int, TrialRecord]]  # the samples to the target of each that got there, rising
    point: ScalingPoint | None

    @property
    def samples(self) -> list[int]:
        return [samples for samples, _ in self.reached]

    @property
    def timing(self) -> Pooled | None:
        return self.point.pooled if self.point else None

    @property
    def typical(self) -> TrialRecord:
        """The median seed's, as the best one's would flatter."""
        return self.records[(len(self.records) - 1) // 2]

    @property
    def settings(self) -> Settings:
        return self.typical.trial.settings

    @property
    def qualities(self) -> list[float]:
        return [record.quality for record in self.records if record.quality is not None]

    @property
    def seconds(self) -> list[float]:
        """To the target, on the pooled timing, so that no trial wins by a lucky clock."""
        return [samples * self.timing.seconds_per_sample for samples in self.samples] if self.timing else []

    @property
    def device_seconds(self) -> list[float]:
        return [seconds * self.settings.devices for seconds in self.seconds]


@dataclass(frozen=True)
class Winner:
    group: Group
    record: TrialRecord  # the seed that stands for it
    ties: Sequence[Group]


@dataclass(frozen=True)
class Choice:
    groups: Sequence[Group]
    most_accurate: Winner
    fastest: Winner | None  # to the target
    cheapest: Winner | None  # None too where the devices differ, as one price cannot fit them all
    recommended: Winner


def choose(info: SweepInfo, trials: Sequence[TrialRecord], points: Mapping[str, ScalingPoint]) -> Choice | None:
    groups = _groups(info, trials, points)
    if not groups:
        return None
    most_accurate = _most_accurate(groups)
    reached = [group for group in groups if group.seconds]
    fastest = _soonest(reached, lambda group: group.seconds)
    kinds = {(group.typical.hardware, group.settings.cpus_per_device) for group in reached}
    cheapest = _soonest(reached, lambda group: group.device_seconds) if len(kinds) == 1 else None
    wanted = {"accuracy": most_accurate, "cost_to_target": cheapest}.get(info.objective or "")
    return Choice(
        groups=groups,
        most_accurate=most_accurate,
        fastest=fastest,
        cheapest=cheapest,
        recommended=wanted or fastest or most_accurate,
    )


def _groups(info: SweepInfo, trials: Sequence[TrialRecord], points: Mapping[str, ScalingPoint]) -> list[Group]:
    members: dict[str, list[TrialRecord]] = defaultdict(list)
    for record in sorted(scored(trials), key=lambda record: record.quality or 0):
        members[configuration_key(record.trial.settings, info.axes)].append(record)
    statuses: dict[str, list[str]] = defaultdict(list)
    for record in trials:
        statuses[configuration_key(record.trial.settings, info.axes)].append(record.status)
    groups = []
    for name in (name for name in statuses if name in members):  # in the trials' order
        records, diverged = members[name], statuses[name].count("diverged")
        timings = [points[record.trial.key] for record in records if record.trial.key in points]
        reached = [(samples, each) for each in records if (samples := samples_to_target(each, info.target))]
        seeds = len(records) + diverged + statuses[name].count("failed")
        point = min(timings, key=lambda point: point.contended, default=None)
        groups.append(
            Group(
                records=records,
                diverged=diverged,
                seeds=seeds,
                reached=sorted(reached, key=lambda each: each[0]),
                point=point,
            )
        )
    return groups


def training_of(record: TrialRecord) -> str:
    """Equal for trials that take the same steps, up to rounding and to which sample gets which random draw."""
    settings = record.trial.settings
    exact = settings.micro_batch or not (record.started and record.started.batch_norm)
    return training_key(settings, also=() if exact else LAYOUT)


def _most_accurate(groups: Sequence[Group]) -> Winner:
    def seconds(group: Group) -> float:
        return group.timing.seconds_per_sample if group.timing else math.inf

    def layout_order(group: Group) -> tuple[float, ...]:
        scaling = group.point.scaling if group.point else None
        return (0, seconds(group)) if scaling and scaling.efficiency >= MIN_EFFICIENCY else (1, group.settings.devices)

    ranked = sorted(groups, key=lambda each: (each.diverged, -statistics.fmean(each.qualities), seconds(each)))
    top, rounding = ranked[0], _rounding(groups)
    # Rounding must not pick the device count: of one training's layouts, take the fastest that pays.
    level = [
        twin
        for twin in twins(top, ranked)
        if twin.diverged == top.diverged
        and statistics.fmean(top.qualities) - statistics.fmean(twin.qualities) <= _quality_noise(top, twin, 1e-6)
    ]
    best = min(level, key=layout_order)
    seen, ties = {training_of(record) for record in best.records}, []
    for other in ranked:
        gap = statistics.fmean(best.qualities) - statistics.fmean(other.qualities)
        if training_of(other.typical) not in seen and other.diverged == best.diverged:
            seen |= {training_of(record) for record in other.records}
            ties += [other] if gap <= _quality_noise(best, other, rounding) else []
    return Winner(group=best, record=best.typical, ties=ties)


def twins(group: Group, groups: Sequence[Group]) -> list[Group]:
    """Those that take the same steps on any layout, with `group` itself."""
    trainings = set(map(training_of, group.records))
    return [other for other in groups if training_of(other.typical) in trainings]


def _quality_noise(one: Group, other: Group, rounding: float) -> float:
    """The gap that chance explains. Seeds show all of it; without them, only the test set's size and rounding do."""
    if len(one.records) > 1 and len(other.records) > 1:
        return _between_seeds(one.qualities, other.qualities)
    started, metric = one.typical.started, str(one.typical.deciding_metric)
    samples = started and (started.validation_samples or started.test_samples)
    if not (samples and metric.endswith("_accuracy")):
        return rounding
    rates = statistics.fmean(one.qualities), statistics.fmean(other.qualities)
    return max(rounding, 1.96 * math.sqrt(sum(rate * (1 - rate) for rate in rates) / samples))


def _between_seeds(ones: Sequence[float], others: Sequence[float]) -> float:
    degrees = len(ones) + len(others) - 2
    squares = sum(statistics.pvariance(values) * len(values) for values in (ones, others))
    return margin(squares / degrees * (1 / len(ones) + 1 / len(others)), degrees) if degrees else 0.0


def _rounding(groups: Sequence[Group]) -> float:
    """The median gap between trials that differ in their devices alone."""
    qualities: dict[str, list[float]] = defaultdict(list)
    for record in (record for group in groups for record in group.records if not record.sources):
        qualities[training_of(record)].append(record.quality or 0)
    return statistics.median([max(each) - min(each) for each in qualities.values() if len(each) > 1] or [0.0])


def _soonest(groups: Sequence[Group], measure: Callable[[Group], list[float]]) -> Winner | None:
    """One that reaches the target with more of its seeds comes first, however slowly."""

    def reliability(group: Group) -> float:
        return len(group.samples) / group.seeds

    def order(group: Group) -> tuple[float, ...]:
        return -reliability(group), round(math.log(statistics.fmean(measure(group))), 9), -max(group.qualities)

    if not groups:
        return None
    best, *others = sorted(groups, key=order)
    gaps = ((other, order(other)[1] - order(best)[1]) for other in others if reliability(other) == reliability(best))
    ties = [other for other, gap in gaps if gap <= _time_noise(best, other)]
    return Winner(group=best, record=best.reached[len(best.reached) // 2][1], ties=ties)


def _time_noise(one: Group, other: Group) -> float:
    """In the logarithm of their ratio: from the seeds' samples, and from the timings unless they share one."""
    noises = [_between_seeds(*([math.log(samples) for samples in group.samples] for group in (one, other)))]
    if one.timing and other.timing and one.timing is not other.timing:
        degrees = one.timing.degrees + other.timing.degrees
        noises.append(margin((one.timing.variance or 0) + (other.timing.variance or 0), degrees) if degrees else 0)
    return math.hypot(*noises)


def edges(info: SweepInfo, settings: Settings, tried: Sequence[Settings]) -> dict[str, str]:
    """The axes on which `settings` lies at the `low` or the `high` end, and on which a value beyond it exists."""
    found = {}
    values: list[Any] = [vars(each) | each.params() for each in (settings, *tried)]
    for axis in (axis for axis in info.axes if axis not in ("seed", *LAYOUT, *CANNOT_AFFECT_RESULT, "evals_per_epoch")):
        own, *others = (each.get(axis) for each in values)
        numbers: list[Any] = info.axes[axis] if axis in info.ranges else others
        if not all(type(number) in (int, float) for number in (own, *numbers)) or len(set(numbers)) < 2:
            continue
        scale = math.log if info.ranges.get(axis) else float
        value, low, high = (scale(number) for number in (own, min(numbers), max(numbers)))
        near = EDGE * (high - low) if axis in info.ranges else 0
        if value >= high - near:
            found[axis] = "high"
        elif value <= low + near and min(numbers) != 0 and (min(numbers), type(own)) != (1, int):
            found[axis] = "low"
    return found
