"""Decides what `plan: auto` would like to run next. `docs/planning.md` explains the method, in the same order."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from raydp.analysis.critical_batch import REACH, BatchCurve, batch_curve
from raydp.analysis.frontier import Option
from raydp.core.budget import UNLIMITED, Amount
from raydp.planners.auto.evidence import Evidence, Recipe, is_out_of_memory, recipe_of
from raydp.planners.auto.space import Point, Space, beside, nearest

COARSE, FINE = 2.8, 1.4  # the factors between neighbours in a bracket of the best score
TO_TARGET = 2.0  # and in one of the fewest samples, which vary too much between seeds for a finer one
OPTIMISM = 1.0  # in standard deviations: how lucky an untried batch size may turn out
MIN_GAIN = 1.05  # a run has to be able to beat the best by this factor
TOO_LATE = 1.5  # a trial is stopped at this multiple of the samples with which it would tie; seeds vary that much
CLOSE = 1.3  # a rival within this factor of the best gets more seeds
RIVALS = 2
FEW_SEEDS = 3
NEARLY_AS_CHEAP = 1.3  # up to this factor, training where it would be recommended is worth the saved confirmation
MAX_FAILURES = 3  # in a sweep with no result so far; a lack of memory does not count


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


class Method:
    """Yields the steps that would improve the answer, with the most useful first. It needs no memory of its own."""

    def __init__(self, space: Space, evidence: Evidence, budget: Amount) -> None:
        self._space, self._evidence, self._budget = space, evidence, budget
        self._frontier, self._best = evidence.frontier, evidence.frontier.best()
        self._has_target = evidence.findings.info.target is not None

    def steps(self) -> Iterator[Step]:
        """Yields the steps. The planner runs the first that the budget allows, and then asks anew."""
        evidence = self._evidence
        if sum(not is_out_of_memory(each) for each in evidence.failures) >= MAX_FAILURES and not self._best:
            return
        if self._space.has_own_batch:  # only a run tells a script's batch on each device count
            timed = {devices for _, devices in evidence.timed}
            yield from (self._timing(devices, devices) for devices in self._space.counts if devices not in timed)
        if not evidence.seconds_per_sample:
            yield from self._first_timings()
        elif not evidence.configurations:
            yield from self._next_batch() if self._has_target else ()
            yield from self._one_that_fits(self._batches, "train a first trial")
        elif not evidence.has_learnt:
            yield from self._find_a_rate_that_learns()
        elif self._frontier.to_target:
            yield from self._fewest_samples()
        else:
            yield from self._best_score()

    def _fewest_samples(self) -> Iterator[Step]:
        """Yields the steps of a sweep in which some trial has reached the target."""
        for batch in self._evidence.batches():
            yield from self._bracket_rate(batch, TO_TARGET)
        yield from self._next_batch()
        yield from self.confirmation()
        yield from self._more_seeds()
        yield from self._all_layouts([recipe_of(self._best)[0]] if self._best else [])
        yield from self._bracket_critical_batch()

    def _best_score(self) -> Iterator[Step]:
        """Yields the steps that look for the best score, and then for the most devices that keep it."""
        evidence, frontier = self._evidence, self._frontier
        contenders = frontier.contenders(frontier.options)
        if (excess := frontier.excess(contenders[0].amount)) > 1:
            yield from self._one_that_fits(self._batches, "try a batch size that fits", max(1, excess / MIN_GAIN))
        batch, *_ = batches = evidence.batches()
        for factor in (COARSE, FINE):
            yield from self._bracket_rate(batch, factor)
            for other in beside(self._batches, batches, factor):
                yield from self._one_that_fits([other], "try another batch size", excess)
        for other in sorted(batches, key=lambda other: abs(math.log(other / batch)))[1:3]:
            yield from self._bracket_rate(other, COARSE)
        largest = max(recipe_of(each)[0] for each in contenders)
        yield from self._all_layouts([batch, largest])
        if self._best and self._best.devices < self._space.counts[-1]:
            for larger in [each for each in self._batches if each > largest][:1]:
                yield from self._one_that_fits([larger], "try a larger batch, for more devices", excess)
                yield from self._bracket_rate(larger, COARSE)
        yield from self.confirmation()
        yield from () if self._has_target else self._more_seeds()

    # Timing

    def _timing(self, batch: int, devices: int) -> Step:
        lr = nearest(self._space.rates, self._space.first_lr / 100)  # so that it cannot diverge
        point = Point(batch=batch, devices=devices, lr=lr, seed=self._space.seeds[0])
        return Step(point=point, purpose="time another layout", timing=True)

    def _first_timings(self) -> Iterator[Step]:
        """Yields the first batch size on the fewest devices, and after it layouts that need less memory."""
        batches, first = self._space.batches, self._space.first_batch if self._space.batches else 0
        for batch in sorted(batches, key=lambda batch: (batch > first, abs(math.log(batch / first)))):
            yield from (self._timing(batch, devices) for devices in self._evidence.counts(batch))

    def _all_layouts(self, batches: list[int]) -> Iterator[Step]:
        for batch in batches:
            untimed = (each for each in self._evidence.counts(batch) if (batch, each) not in self._evidence.timed)
            yield from (self._timing(batch, devices) for devices in untimed)

    # The learning rate

    def _bracket_rate(self, batch: int, factor: float) -> Iterator[Step]:
        """Yields the trials that put a worse learning rate on each side of the best one at a batch size."""
        if tried := self._evidence.rates(batch):
            for lr in beside(self._evidence.open_rates(batch), tried, factor):
                yield from self._new(batch, lr, "try another learning rate")

    def _carried_rate(self, batch: int) -> float:
        """Returns where to start at a new batch size: at the best rate so far, times the root of the batches' ratio."""
        size, lr = next(iter(self._evidence.options), (self._space.first_batch, self._space.first_lr))
        return lr * math.sqrt(batch / size) if self._space.first_settings.lr_scaling == "none" else lr

    def _find_a_rate_that_learns(self) -> Iterator[Step]:
        """Yields rates that lie ever further from the first, by factors of ten, but below any that diverged."""
        batch = self._evidence.batches()[0]
        ended = {lr: self._evidence.records((batch, lr))[0].status for lr in self._evidence.rates(batch)}
        too_high = min((lr for lr, status in ended.items() if status == "diverged"), default=math.inf)
        for power in (-1, 1, -2, 2, -3, -4):
            if (lr := nearest(self._space.rates, self._space.first_lr * 10**power)) < too_high:
                yield from self._new(batch, lr, "look for a learning rate at which the model learns")

    # The batch size

    @functools.cached_property
    def _batches(self) -> list[int]:
        """The batch sizes that may run. Losses whose scale depends on the batch size cannot choose one."""
        if any(record.score_depends_on_batch for record in self._evidence.findings.trials):
            return self._evidence.batches()
        return [batch for batch in self._space.batches if self._evidence.counts(batch)]

    @property
    def _first_batch(self) -> int:
        return nearest([batch for batch, _ in self._evidence.seconds_per_sample], self._space.first_batch)

    @functools.cached_property
    def _curve(self) -> BatchCurve:
        return batch_curve(self._evidence.findings.configurations, guess=REACH * self._space.first_batch)

    def _next_batch(self) -> Iterator[Step]:
        """Yields a step for each layout that could still win, with the most promising first.

        It takes the best case for whatever is unknown. The step then finds that out: the layout's speed if that was
        not timed, or else the samples that its batch size needs.
        """
        evidence, curve, frontier = self._evidence, self._curve, self._frontier
        trained, hopes = evidence.batches(), []
        for batch in self._batches:
            if not (1 / REACH / 1.01 < batch / nearest(trained or [self._first_batch], batch) < REACH * 1.01):
                continue
            if batch in trained and batch not in curve.needed:
                continue
            samples = curve.needed.get(batch) or curve.samples(batch, -OPTIMISM if trained else 0)
            for devices in evidence.counts(batch):
                amount = Amount.on(devices, samples * evidence.least_seconds_per_sample(batch, devices))
                hopes.append((self._rank(amount) if trained else (1, frontier.value(amount)), devices, batch))
        bar = (math.inf, math.inf)
        if self._best:
            bar = self._rank(Amount.on(self._best.devices, self._best.seconds / MIN_GAIN))
        for rank, devices, batch in sorted(hopes):
            if rank >= bar:
                return
            if (batch, devices) not in evidence.timed:
                yield self._timing(batch, devices)
            elif batch not in trained:
                purpose = "try another batch size" if trained else "train a first trial"
                likely = Amount.on(devices, curve.samples(batch) * evidence.seconds_per_sample[batch, devices])
                steps = self._new(batch, self._carried_rate(batch), purpose)
                yield from (replace(step, supersedes=self._rank(likely) < bar) for step in steps)

    def _one_that_fits(self, batches: list[int], purpose: str, most_excess: float = math.inf) -> Iterator[Step]:
        """Yields the next step towards a training at one of those batch sizes that fits `within`, or comes nearest.

        Among those that fit, it takes the one that is nearest to the best batch size so far.
        """
        evidence, hopes = self._evidence, []
        centre = next(iter(evidence.batches()), self._first_batch)
        for batch, devices in [(size, count) for size in batches for count in evidence.counts(size)]:
            seconds = (evidence.length(batch) or 0) * evidence.least_seconds_per_sample(batch, devices)
            untimed = (batch, devices) not in evidence.timed
            excess = self._frontier.excess(Amount.on(devices, seconds))
            hopes.append((excess, abs(math.log(batch / centre)), untimed, devices, batch))
        excess, _, untimed, devices, batch = min(hopes, default=(math.inf, 0, False, 0, 0))
        if hopes and excess <= most_excess * (1 + 1e-9):
            if untimed:
                yield self._timing(batch, devices)
            elif batch not in evidence.batches():
                yield from self._new(batch, self._carried_rate(batch), purpose)

    def _bracket_critical_batch(self) -> Iterator[Step]:
        """Yields a trial beyond the trained batch sizes, if the answer's curve has the critical one there."""
        curve, trained = batch_curve(self._evidence.findings.configurations), self._evidence.batches()
        if curve.is_bracketed:
            return
        above = curve.critical() > max(curve.needed)
        edge = max(curve.needed) if above else min(curve.needed)
        beyond = [batch for batch in self._batches if (batch > edge if above else batch < edge)]
        if beyond and not set(beyond) & set(trained):
            aim = min(2 * curve.critical(), edge * REACH) if above else max(curve.critical() / 2, edge / REACH)
            batch = nearest(beyond, aim)
            limit = TOO_LATE * curve.samples(batch, deviations=2)
            yield from self._new(batch, self._carried_rate(batch), "bracket the critical batch size", limit)

    # Making sure

    def confirmation(self) -> Iterator[Step]:
        """Yields a real trial of the best option, if that is only predicted so far."""
        if self._best and not self._best.measured:
            seed = next(iter(self._unused_seeds(recipe_of(self._best))), self._space.seeds[0])
            yield from self._again(self._best, self._best.devices, seed, "confirm the best on its own devices")

    def _more_seeds(self) -> Iterator[Step]:
        """Yields another seed for the best recipe and its close rivals, first for those that have the fewest."""
        leaders: dict[Recipe, Option] = {}
        for option in self._leaders(self._best) if self._best else ():
            leaders.setdefault(recipe_of(option), option)
        recipes = list(leaders)[: 1 + RIVALS]
        most = len(self._space.seeds) if self._budget != UNLIMITED and len(recipes) > 1 else FEW_SEEDS
        for recipe in sorted(recipes, key=lambda recipe: -len(self._unused_seeds(recipe))):
            unused = self._unused_seeds(recipe)
            if unused and len(self._space.seeds) - len(unused) < most and (devices := self._where(recipe[0])):
                yield from self._again(leaders[recipe], devices, unused[0], "try another seed")

    def _leaders(self, best: Option) -> list[Option]:
        frontier = self._frontier
        close = frontier.contenders(frontier.options)
        if frontier.to_target:
            close = [each for each in close if frontier.value(each.amount) <= CLOSE * frontier.value(best.amount)]
        return [best, *close]

    def _unused_seeds(self, recipe: Recipe) -> list[int]:
        used = {point.seed for point in self._evidence.trained if (point.batch, point.lr) == recipe}
        return [seed for seed in self._space.seeds if seed not in used]

    # Trials

    def _new(self, batch: int, near_lr: float, purpose: str, limit: float | None = None) -> Iterator[Step]:
        """Yields the first trial of a recipe, or before that the timing run that it needs."""
        evidence = self._evidence
        if not ((counts := evidence.counts(batch)) and (rates := evidence.open_rates(batch))):
            return
        if (batch, lr := nearest(rates, near_lr)) in evidence.configurations:
            return
        if (batch, counts[0]) not in evidence.timed:
            yield self._timing(batch, counts[0])
        elif devices := self._where(batch):
            limit = limit or self._hopeless_after(batch)
            samples = min(limit, self._curve.samples(batch)) if self._frontier.to_target else None
            point = Point(batch=batch, devices=devices, lr=lr, seed=self._space.seeds[0])
            yield Step(point=point, purpose=purpose, samples=samples, limit=limit, is_new=True)

    def _again(self, option: Option, devices: int, seed: int, purpose: str) -> Iterator[Step]:
        """Yields another trial of an option's recipe. It has a wide limit, as stopping it counts as a miss."""
        batch, lr = recipe_of(option)
        if (point := Point(batch=batch, devices=devices, lr=lr, seed=seed)) not in self._evidence.trained:
            limit = 2 * TOO_LATE * option.samples if self._frontier.to_target else math.inf
            confirms = option is self._best and not option.measured and devices == option.devices
            yield Step(point=point, purpose=purpose, samples=option.samples, limit=limit, supersedes=confirms)

    def _timed_layouts(self, batch: int) -> list[tuple[int, Amount]]:
        """Returns each device count that was timed at a batch size, with what one sample takes on it."""
        timed = sorted(self._evidence.seconds_per_sample.items())
        return [(devices, Amount.on(devices, seconds)) for (size, devices), seconds in timed if size == batch]

    def _where(self, batch: int) -> int | None:
        """Returns the device count to train on: the cheapest, or the best one if that is nearly as cheap."""
        layouts = dict(self._timed_layouts(batch))
        by_time = self._budget.device_seconds == math.inf and self._budget.seconds < math.inf
        prices = {devices: each.seconds if by_time else each.device_seconds for devices, each in layouts.items()}
        cheap = [devices for devices in layouts if prices[devices] <= NEARLY_AS_CHEAP * min(prices.values())]
        return min(cheap, key=lambda devices: self._frontier.value(layouts[devices]), default=None)

    def _rank(self, amount: Amount) -> tuple[float, float]:
        return self._frontier.excess(amount), self._frontier.value(amount)

    def _hopeless_after(self, batch: int) -> float:
        """Returns the samples after which a new trial can neither win, nor be the best one at its batch size."""
        best, frontier, evidence = self._best, self._frontier, self._evidence
        if not (best and frontier.to_target):
            return math.inf
        if needed := self._curve.needed.get(batch):
            return TOO_LATE * needed
        ties = []
        for devices in evidence.counts(batch):
            sample = Amount.on(devices, evidence.least_seconds_per_sample(batch, devices))
            fits = (
                frontier.excess(best.amount) / fraction
                if (fraction := sample.fraction_of(frontier.limit))
                else math.inf
            )
            equal = frontier.value(best.amount) / frontier.value(sample) if frontier.value(sample) else math.inf
            ties.append(fits if frontier.excess(best.amount) > 1 else min(fits, equal))
        return max(TOO_LATE * max(ties), self._curve.missed.get(batch, 0))
