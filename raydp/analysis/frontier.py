"""Sets each training on every layout that was timed at its batch size, and finds those that no other beats.

The time of a training is the samples that it needs, which the layout hardly changes, times the time of a sample.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raydp.analysis.choice import MIN_NOISE, Winner, scores_tie
from raydp.analysis.configurations import Configuration, Training, same_but_for_layout
from raydp.analysis.critical_batch import NOISE
from raydp.analysis.scaling import Curve, ScalingPoint
from raydp.analysis.step_model import same_but_for_batch
from raydp.analysis.target import samples_to_target
from raydp.core.budget import UNLIMITED, Amount
from raydp.core.identity import LAYOUT, speed_key
from raydp.core.records import SweepInfo

MIN_TIMING_NOISE = 0.03  # the least relative standard deviation to expect of a pooled timing
WORTH_MORE_DEVICES = 1.1  # without a target, more devices are chosen only if they are this many times as fast
_ASSUMED_DEGREES = 2  # the weight of `NOISE` beside the spread that a sweep's own seeds show


@dataclass(frozen=True, eq=False, kw_only=True)
class Option:
    """One way to train: the settings of a configuration, on a layout whose speed is known."""

    source: Configuration  # that tells how many samples it takes, and what it scores
    point: ScalingPoint
    own: Configuration | None  # the configuration on this very layout, if there is a trained or a derived one
    samples: float
    spread: float  # the standard deviation of the logarithm of `seconds`

    @property
    def devices(self) -> int:
        """The number of devices."""
        return self.point.devices

    @property
    def seconds(self) -> float:
        """The training time, up to the target or else for the job's length."""
        return self.samples * self.point.timing.seconds_per_sample

    @property
    def amount(self) -> Amount:
        """That time, with its device time."""
        return Amount.on(self.devices, self.seconds)

    @property
    def interval(self) -> tuple[float, float]:
        """An approximate 95% interval of `seconds`, as a mean over seeds."""
        return self.seconds / math.exp(1.96 * self.spread), self.seconds * math.exp(1.96 * self.spread)

    @property
    def measured(self) -> bool:
        """Whether a real trial with these settings ran on this layout."""
        return bool(self.own and not all(record.sources for record in self.own.records))

    def params(self) -> dict[str, Any]:
        """Returns the settings, under their command-line names and without the seed."""
        layout = self.point.settings.params()
        params = self.source.typical.params() | {
            name: layout[name] for name in {*LAYOUT, "batch_per_device"} & {*layout}
        }
        return {name: value for name, value in params.items() if name != "seed"}


class Frontier:
    """Ranks a sweep's options by its objective and its `within`.

    If no trial has reached a target, an option is a training of the job's full length, and its score comes first.
    """

    def __init__(self, info: SweepInfo, configurations: Sequence[Configuration], curves: Sequence[Curve]) -> None:
        self.to_target = any(each.seconds for each in configurations if each.ranked)
        self.missed_target = info.target is not None and not self.to_target
        # A deadline for reaching a target says nothing of the trials that did not reach it.
        self.limit = info.auto.within.amount(info.price) if info.auto and not self.missed_target else UNLIMITED
        self._by_cost = info.objective == "cost_to_target"
        self._seed_spread = _seed_spread(configurations, info.target) if self.to_target else 0.0
        layouts, recipes = defaultdict(list), defaultdict(list)
        for point in (point for curve in curves for point in curve):
            layouts[_layout_key(point)].append(point)
        for each in configurations:
            recipes[same_but_for_layout(each.settings), each.point and _layout_key(each.point)].append(each)
        ended = (each for each in configurations if any(record.status != "interrupted" for record in each.trials))
        tried = {(same_but_for_layout(each.settings), each.settings.devices) for each in ended}
        failed = (each.settings for each in configurations if any(record.ran_out_of_memory for record in each.trials))
        self._too_large = {(speed_key(settings), settings.devices) for settings in failed}
        self.options = [
            option
            for (recipe, key), members in recipes.items()
            for point in layouts.get(key, ())
            if (option := self._option(members, point, was_tried=(recipe, point.devices) in tried))
        ]

    def _option(self, members: Sequence[Configuration], point: ScalingPoint, was_tried: bool) -> Option | None:
        """Returns the option on `point` of the configurations that differ only in their layout, if they offer one."""
        usable = [each for each in members if each.ranked and (each.seconds or not self.to_target)]
        own = next((each for each in usable if each.point is point), None)
        refuted = was_tried or (speed_key(point.settings), point.devices) in self._too_large  # by a real trial
        if not usable or (refuted and not own):
            return None
        source = own or min(usable, key=lambda each: abs(math.log(each.settings.devices / point.devices)))
        training, record = source.training, source.typical
        samples = statistics.fmean(training.samples) if self.to_target else record.samples_by(record.steps)
        timing = max(math.sqrt(point.timing.variance or 0), MIN_TIMING_NOISE)
        spread = math.hypot(self._seed_spread / math.sqrt(len(training.by_seed)), timing)
        return Option(source=source, point=point, own=own, samples=samples, spread=spread) if samples else None

    def excess(self, amount: Amount) -> float:
        """Returns how many times `within` a training takes, or 1 if it fits."""
        return max(1.0, amount.fraction_of(self.limit))

    def fits(self, option: Option) -> bool:
        """Returns whether an option delivers what the job asks for within its limits."""
        return self.excess(option.amount) == 1 and not self.missed_target

    def value(self, amount: Amount) -> float:
        """Returns the time or the device time, whichever the objective is about."""
        return amount.device_seconds if self._by_cost else amount.seconds

    def order(self, option: Option) -> tuple[float, ...]:
        """Returns a key that sorts the best option first. Without a target, `best` may prefer one that ties with it."""
        training, amount = option.source.training, option.amount
        merit = (-option.source.success_rate,) if self.to_target else (training.diverging, -training.quality)
        return self.excess(amount), *merit, self.value(amount), amount.seconds, option.devices, -training.quality

    def contenders(self, options: Sequence[Option]) -> list[Option]:
        """Returns those that fit `within`, or else the nearest, with the best first.

        Without a target, it keeps only those whose score ties with the best one.
        """
        ranked = sorted(options, key=self.order)
        fitting = [each for each in ranked if self.excess(each.amount) == self.excess(ranked[0].amount)]
        if self.to_target:
            return fitting
        kept: list[Option] = []
        for each in fitting:  # none ties that is below one that clearly lost
            if not _keeps(each.source.training, ranked[0].source.training):
                break
            kept.append(each)
        return kept

    def best(self, options: Sequence[Option] | None = None) -> Option | None:
        """Returns the best of `options`, or of all. Without a target, it is the most devices that keep the score."""
        contenders = self.contenders(self.options if options is None else options)
        if self.to_target or not contenders:
            return next(iter(contenders), None)
        fewest, *others = sorted(contenders, key=lambda each: (each.devices, each.seconds))
        fastest = fewest
        for each in others:
            if each.devices > fastest.devices and each.seconds * WORTH_MORE_DEVICES < fastest.seconds:
                fastest = each
        # On that many devices the score decides, unless it would give up what the further devices have gained.
        slowest = math.inf if fastest is fewest else fastest.seconds * WORTH_MORE_DEVICES
        return next(each for each in contenders if each.devices == fastest.devices and each.seconds <= slowest)

    @property
    def runnable(self) -> list[Option]:
        """The options that a trained or a derived trial stands for. Only those can be recommended."""
        return [each for each in self.options if each.own]

    def winner_by_score(self) -> Winner | None:
        """Returns the configuration to recommend if there is no target to go by."""
        if self.to_target or not (best := self.best(self.runnable)):
            return None
        others = [each.source for each in self.contenders(self.runnable)]
        top = others[0] if others[0].training.quality > best.source.training.quality else None
        ties: dict[Training, Configuration] = {}
        for each in (each for each in others if each.training is not best.source.training):
            ties.setdefault(each.training, each)
        rivals = [each for each in ties.values() if not (top and each.training is top.training)]
        return Winner(configuration=best.source, record=best.source.typical, ties=rivals, outscored_by=top)

    def points(self) -> list[Option]:
        """Returns the options that no other beats in both time and cost, with the fastest first.

        Only those count that are as good as the best in other respects: in how often they reach the target, or else in
        their score. Other hardware has another price, so it beats nothing.
        """
        if not (best := self.best()):
            return []
        if self.to_target:
            good = [each for each in self.options if each.source.success_rate >= best.source.success_rate]
        else:
            floor = self.contenders(self.options)[-1].source.training
            good = [each for each in self.options if _is_as_good(each.source.training, floor)]
        unbeaten, cheapest = [], dict[object, float]()
        for each in sorted(good, key=lambda each: (each.seconds, each.devices, -each.source.training.quality)):
            hardware = each.point.measured[0].hardware, each.point.settings.cpus_per_device
            if each.amount.device_seconds < cheapest.get(hardware, math.inf):
                cheapest[hardware] = each.amount.device_seconds
                unbeaten.append(each)
        return unbeaten


def _layout_key(point: ScalingPoint) -> object:
    """Returns a key that is equal for the timings of one model at one global batch size."""
    return same_but_for_batch(point), point.ran_with.global_batch


def _keeps(training: Training, best: Training) -> bool:
    """Returns whether a training scores as well as the best, but for noise or for a gap too small to matter."""
    close = best.quality - training.quality <= MIN_NOISE * abs(best.quality)
    return training.diverging <= best.diverging and (close or scores_tie(best, training, layout_noise=0.0))


def _is_as_good(training: Training, floor: Training) -> bool:
    return training.diverging <= floor.diverging and training.quality >= floor.quality


def _seed_spread(configurations: Sequence[Configuration], target: float | None) -> float:
    """Returns the pooled standard deviation between seeds of the logarithm of the samples to the target."""
    squares, degrees = _ASSUMED_DEGREES * NOISE**2, _ASSUMED_DEGREES
    for training in dict.fromkeys(each.training for each in configurations):
        needed = (samples_to_target(records[0], target) for records in training.by_seed.values())
        if logs := [math.log(samples) for samples in needed if samples]:
            squares, degrees = squares + statistics.pvariance(logs) * len(logs), degrees + len(logs) - 1
    return math.sqrt(squares / degrees)
