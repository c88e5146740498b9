"""Chooses the configuration to recommend, and finds the others that are within the noise of it."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from raydp.analysis.configurations import Configuration, Training, same_but_for_layout
from raydp.analysis.limits import is_efficient
from raydp.analysis.scaling import margin
from raydp.analysis.target import samples_to_target
from raydp.core.records import TrialRecord

MAX_TIE = 1.25  # a rival that takes longer than this many times the winner's time is no tie, however noisy the times
MIN_NOISE = 0.005  # the fraction of a score that is taken to be noise where no seeds and no sampling error show it
SCRIPT_NOISE = 0.05  # the fraction of a script's loss or error that its device counts may differ by, with one seed


@dataclass(frozen=True, eq=False, kw_only=True)
class Winner:
    """Holds the configuration that is best by some measure, and its close rivals."""

    configuration: Configuration
    record: TrialRecord  # of the seed that stands for it
    ties: Sequence[Configuration]
    unsettled: Sequence[Configuration] = ()  # slower by too much for a tie, though noise could explain the gap
    outscored_by: Configuration | None = None  # on another device count, by no more than the noise


class Choice:
    """Picks the winners among the ranked configurations, and recommends the one that the objective asks for.

    Of configurations that are equal in every respect, the first wins. There is no cheapest where the devices differ,
    as one price cannot fit them all. `by_score` takes the place of the most accurate one.
    """

    def __init__(
        self,
        configurations: Sequence[Configuration],
        objective: str | None,
        target: float | None,
        by_score: Winner | None = None,
    ) -> None:
        reached = [each for each in configurations if each.seconds]
        device_kinds = {(each.typical.hardware, each.settings.cpus_per_device) for each in reached}
        self.most_accurate = by_score or _most_accurate(configurations)
        self.fastest = _soonest(reached, target, weight=lambda each: 1) if reached else None
        self.cheapest = (
            _soonest(reached, target, lambda each: each.settings.devices) if len(device_kinds) == 1 else None
        )
        wanted = {"accuracy": self.most_accurate, "cost_to_target": self.cheapest}.get(objective or "")
        self.recommended = wanted or self.fastest or self.most_accurate
        self.for_target = self.recommended is not self.most_accurate


def _most_accurate(configurations: Sequence[Configuration]) -> Winner:
    """Returns the configuration whose training diverged the least often, and then has the best pooled score.

    Noise must not pick the device count. So the timings decide among the layouts of that training, and among the
    different trainings that its settings give on other device counts, if those score the same.
    """
    least, noise = min(each.training.diverging for each in configurations), _layout_noise(configurations)
    stable = [each for each in configurations if each.training.diverging == least]
    ranked = sorted(stable, key=lambda each: (-_rounded(each.training.quality), each.seconds_per_sample))
    top = ranked[0].training
    equal = [each for each in ranked if _rounded(each.training.quality) == _rounded(top.quality)]
    settings = {same_but_for_layout(each.settings) for each in equal}
    close = [each for each in ranked if scores_tie(top, each.training, noise) or _script_ties(ranked[0], each)]
    best = _best_layout([each for each in close if same_but_for_layout(each.settings) in settings])
    while better := [each for each in ranked if _beats(each, best)]:
        best = _best_layout(better)
    outscored_by = None if best in equal else ranked[0]
    leaders = itertools.takewhile(set(close).__contains__, ranked)  # none ties that is below one that clearly lost
    rivals = _by_training(each for each in leaders if each.training is not best.training)
    ties = [_best_layout(layouts) for layouts in rivals.values() if outscored_by not in layouts]
    return Winner(configuration=best, record=best.typical, ties=ties, outscored_by=outscored_by)


def _beats(one: Configuration, other: Configuration) -> bool:
    """Returns whether `one` scores at least as well as `other`, in less time and less device time."""
    seconds, others = one.seconds_per_sample, other.seconds_per_sample
    cheaper = seconds < others and seconds * one.settings.devices < others * other.settings.devices
    return cheaper and _rounded(one.training.quality) >= _rounded(other.training.quality)


def _best_layout(layouts: Sequence[Configuration]) -> Configuration:
    """Returns the fastest layout that scales efficiently, or else the one with the fewest devices.

    It passes over any layout that another beats in both time and device time.
    """
    unbeaten, cheapest = list[Configuration](), math.inf
    for each in sorted(layouts, key=lambda each: (each.seconds_per_sample, each.settings.devices)):
        if (cost := each.seconds_per_sample * each.settings.devices) < cheapest or not unbeaten:
            unbeaten.append(each)
            cheapest = cost
    return next((each for each in unbeaten if is_efficient(each.point)), unbeaten[-1])


def _by_training(configurations: Iterable[Configuration]) -> dict[Training, list[Configuration]]:
    groups = defaultdict(list)
    for each in configurations:
        groups[each.training].append(each)
    return groups


def scores_tie(best: Training, other: Training, layout_noise: float) -> bool:
    """Returns whether chance explains the lead of `best` over `other`.

    Seeds show all of the noise. Without them, only the gaps between layouts and an accuracy's sampling error are known.
    """
    variances = [each.sampling_variance(each.quality) for each in (best, other)]
    if len(best.by_seed) > 1 and len(other.by_seed) > 1:
        noise = _seed_noise(best, other, lambda record: record.quality)
    elif None in variances:
        noise = max(layout_noise, MIN_NOISE * abs(best.quality))
    else:
        noise = max(layout_noise, 1.96 * math.sqrt(sum(filter(None, variances))))
    return _rounded(best.quality) - _rounded(other.quality) <= noise


def _script_ties(best: Configuration, other: Configuration) -> bool:
    """Returns whether a script with the same settings and batch scores about the same on another device count.

    Its ranks draw and shuffle differently there, as with another seed. Only several seeds could show a real gap.
    """
    same_settings = best.settings.command and same_but_for_layout(best.settings) == same_but_for_layout(other.settings)
    if not same_settings or best.typical.ran_with.global_batch != other.typical.ran_with.global_batch:
        return False
    quality, seeds = best.training.quality, min(len(each.training.by_seed) for each in (best, other))
    error = 1 - quality if 0 < quality <= 1 else 100 - quality if 1 < quality <= 100 else abs(quality)
    return seeds == 1 and quality - other.training.quality <= SCRIPT_NOISE * min(error, abs(quality))


def _seed_noise(one: Training, other: Training, value: Callable[[TrialRecord], float | None]) -> float:
    """Returns the 95% margin of the difference between two means over seeds, as in a t-test with a pooled variance.

    The layouts of one seed are not independent, so they count as one sample.
    """

    def means(training: Training) -> list[float]:
        seeds = ([each for each in map(value, records) if each is not None] for records in training.by_seed.values())
        return [statistics.fmean(values) for values in seeds if values]

    ones, others = means(one), means(other)
    degrees = len(ones) + len(others) - 2
    squares = sum(statistics.pvariance(values) * len(values) for values in (ones, others))
    return margin(squares / degrees * (1 / len(ones) + 1 / len(others)), degrees) if degrees else 0.0


def _layout_noise(configurations: Sequence[Configuration]) -> float:
    """Returns the median gap in score between the layouts of one training and one seed."""
    seeds = (records for training in _by_training(configurations) for records in training.by_seed.values())
    qualities = ([record.quality or 0 for record in records] for records in seeds if len(records) > 1)
    return statistics.median([max(each) - min(each) for each in qualities] or [0.0])


def _soonest(reached: Sequence[Configuration], target: float | None, weight: Callable[[Configuration], int]) -> Winner:
    """Returns the configuration whose time to the target, multiplied by `weight`, is least.

    One that reaches the target in more of its trials comes first, however slow it is. Another training is a rival
    only on its own best layout.
    """
    times = {each: _rounded((each.seconds or 0) * weight(each)) for each in reached}

    def order(each: Configuration) -> tuple[float, ...]:
        seconds = _rounded(each.seconds or 0)
        return -each.success_rate, times[each], seconds, each.settings.devices, -each.training.quality

    best, *others = sorted(reached, key=order)
    by_training = _by_training(other for other in others if other.success_rate == best.success_rate)
    rivals = [*by_training.pop(best.training, []), *(layouts[0] for layouts in by_training.values())]
    close = [each for each in rivals if math.log(times[each] / times[best]) <= _time_noise(best, each, target)]
    close.sort(key=order)
    return Winner(
        configuration=best,
        record=best.reached[len(best.reached) // 2],
        ties=[each for each in close if times[each] <= MAX_TIE * times[best]],
        unsettled=[each for each in close if times[each] > MAX_TIE * times[best]],
    )


def _time_noise(one: Configuration, other: Configuration, target: float | None) -> float:
    """Returns the 95% margin of the logarithm of the ratio between two times to the target.

    It comes from the samples that the seeds needed, unless both are one training, and from the timings, unless both
    use the same one.
    """

    def log_samples(record: TrialRecord) -> float | None:
        return math.log(samples) if (samples := samples_to_target(record, target)) else None

    noise = 0.0 if one.training is other.training else _seed_noise(one.training, other.training, log_samples)
    timings = [point.timing for point in {one.point, other.point} if point]
    if len(timings) == 2 and (degrees := sum(timing.degrees for timing in timings)):
        return math.hypot(noise, margin(sum(timing.variance or 0 for timing in timings), degrees))
    return noise


def _rounded(value: float) -> float:
    """Returns `value` without its last bits, in which the means of equal numbers may differ."""
    return float(f"{value:.10g}")
