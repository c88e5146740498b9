"""Makes the steps of `plan: auto`: it decides on which layout a trial runs, and when it is stopped."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from raydp.analysis.critical_batch import REACH, BatchCurve, batch_curve
from raydp.analysis.frontier import Option
from raydp.core.budget import UNLIMITED, Amount
from raydp.planners.auto.evidence import Evidence, recipe_of
from raydp.planners.auto.space import Point, Space, nearest

TOO_LATE = 1.5  # a trial is stopped at this multiple of the samples with which it would tie; seeds vary that much
NEARLY_AS_CHEAP = 1.3  # up to this factor, training where it would be recommended is worth the saved confirmation


@dataclass(frozen=True, kw_only=True)
class Step:
    """A trial or a timing run that the method wants."""

    point: Point
    purpose: str  # completes "More would ..."
    timing: bool = False
    samples: float | None = None  # that the trial is expected to take; None stands for the job's full length
    limit: float = math.inf  # the samples after which it can no longer win
    is_new: bool = False  # it is the first trial of its recipe, and so may be pruned for its score
    supersedes: bool = False  # it confirms the best option or is likely to beat it, so no budget is kept for that


class Steps:
    """Makes the step that leads to what the method asks for. Where that has been done or cannot run, there is none."""

    def __init__(self, space: Space, evidence: Evidence, budget: Amount) -> None:
        self._space, self._evidence, self._budget, self._frontier = space, evidence, budget, evidence.frontier

    @functools.cached_property
    def curve(self) -> BatchCurve:
        """The samples to the target by batch size. Until trials tell, the critical batch lies above the first one."""
        return batch_curve(self._evidence.findings.configurations, guess=REACH * self._space.first_batch)

    def timing(self, batch: int, devices: int) -> Step:
        """Returns the timing run of a layout."""
        lr = nearest(self._space.rates, self._space.first_lr / 100)  # so that it cannot diverge
        point = Point(batch=batch, devices=devices, lr=lr, seed=self._space.seeds[0])
        return Step(point=point, purpose="time another layout", timing=True)

    def timings(self, batches: Iterable[int]) -> Iterator[Step]:
        """Yields a timing run for each layout of those batch sizes that has none."""
        for batch in batches:
            untimed = (each for each in self._evidence.counts(batch) if (batch, each) not in self._evidence.timed)
            yield from (self.timing(batch, devices) for devices in untimed)

    def new(self, batch: int, near_lr: float, purpose: str, limit: float | None = None) -> Iterator[Step]:
        """Yields the first trial of a recipe, after the timing of a layout that may be much cheaper for it."""
        evidence = self._evidence
        if not (evidence.counts(batch) and (rates := evidence.open_rates(batch))):
            return
        if (batch, lr := nearest(rates, near_lr)) in evidence.configurations:
            return
        prices = self._prices(batch)
        known = min((prices[each] for each in prices if (batch, each) in evidence.timed), default=math.inf)
        if NEARLY_AS_CHEAP * prices[cheapest := min(prices, key=prices.__getitem__)] < known:
            yield self.timing(batch, cheapest)
        if devices := self.where(batch):
            limit = limit or self._hopeless_after(batch)
            samples = min(limit, self.curve.samples(batch)) if self._frontier.to_target else None
            point = Point(batch=batch, devices=devices, lr=lr, seed=self._space.seeds[0])
            yield Step(point=point, purpose=purpose, samples=samples, limit=limit, is_new=True)

    def again(self, option: Option, devices: int, seed: int, purpose: str) -> Iterator[Step]:
        """Yields another trial of an option's recipe. It has a wide limit, as stopping it counts as a miss."""
        batch, lr = recipe_of(option)
        if (point := Point(batch=batch, devices=devices, lr=lr, seed=seed)) not in self._evidence.trained:
            limit = 2 * TOO_LATE * option.samples if self._frontier.to_target else math.inf
            confirms = option is self._evidence.best and not option.measured and devices == option.devices
            yield Step(point=point, purpose=purpose, samples=option.samples, limit=limit, supersedes=confirms)

    def where(self, batch: int) -> int | None:
        """Returns the timed device count to train on: the cheapest, or the best one if that is nearly as cheap."""
        evidence = self._evidence
        prices = {each: price for each, price in self._prices(batch).items() if (batch, each) in evidence.timed}
        cheap = [devices for devices in prices if prices[devices] <= NEARLY_AS_CHEAP * min(prices.values())]
        return min(cheap, key=lambda devices: self._frontier.value(evidence.at_best(1, batch, devices)), default=None)

    def _prices(self, batch: int) -> dict[int, float]:
        """Returns the least share of the budget that a sample takes on each device count, or else its device time."""
        samples = {devices: self._evidence.at_best(1, batch, devices) for devices in self._evidence.counts(batch)}
        if self._budget == UNLIMITED:
            return {devices: sample.device_seconds for devices, sample in samples.items()}
        return {devices: sample.fraction_of(self._budget) for devices, sample in samples.items()}

    def _hopeless_after(self, batch: int) -> float:
        """Returns the samples after which a new trial can neither win, nor be the best one at its batch size."""
        if not (self._frontier.to_target and (best := self._evidence.best)):
            return math.inf
        if needed := self.curve.needed.get(batch):
            return TOO_LATE * needed
        layouts = (self._evidence.at_best(1, batch, devices) for devices in self._evidence.counts(batch))
        tie = max(self._samples_to_tie(best, sample) for sample in layouts)
        return max(TOO_LATE * tie, self.curve.missed.get(batch, 0))  # so that the trials of a batch can be compared

    def _samples_to_tie(self, best: Option, sample: Amount) -> float:
        """Returns how many samples, each of which takes `sample`, would rank as high as the best option."""
        frontier, excess = self._frontier, self._frontier.excess(best.amount)
        if not sample.seconds:
            return math.inf
        as_near = excess / sample.fraction_of(frontier.limit) if frontier.limit != UNLIMITED else math.inf
        as_good = frontier.value(best.amount) / frontier.value(sample)
        return as_near if excess > 1 else min(as_near, as_good)
