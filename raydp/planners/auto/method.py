"""Decides what `plan: auto` would like to run next. `docs/planning.md` explains the method."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from raydp.analysis.critical_batch import REACH, batch_curve
from raydp.analysis.frontier import Option
from raydp.core.budget import UNLIMITED, Amount
from raydp.planners.auto.evidence import Evidence, Recipe, recipe_of
from raydp.planners.auto.space import Space, beside, nearest
from raydp.planners.auto.steps import TOO_LATE, Step, Steps

COARSE, FINE = 2.8, 1.4  # the factors between neighbours in a bracket of the best score
TO_TARGET = 2.0  # and in one of the fewest samples, which vary too much between seeds for a finer one
OPTIMISM = 1.0  # in standard deviations: how lucky an untried batch size may turn out
MIN_GAIN = 1.05  # a run has to be able to beat the best by this factor
CLOSE = 1.3  # a rival within this factor of the best gets more seeds
RIVALS = 2
FEW_SEEDS = 3
FIRST_TRIAL_SHARE = 0.8  # of the budget, that its steps may take; the rest is for timings, start-up and evaluations
MAX_FAILURES = 3  # in a sweep with no result so far; a lack of memory does not count
FIRST = "bring a trial to its end"


@dataclass(frozen=True, order=True, kw_only=True)
class _Hope:
    """A layout, with how it would rank in the best case. The lowest is the most promising."""

    rank: tuple[float, ...]
    devices: int
    batch: int


class Method:
    """Yields the steps that would improve the answer, with the most useful first. It needs no memory of its own."""

    def __init__(self, space: Space, evidence: Evidence, budget: Amount) -> None:
        self._space, self._evidence, self._budget, self._frontier = space, evidence, budget, evidence.frontier
        self._steps, self._has_target = Steps(space, evidence, budget), evidence.findings.info.target is not None

    def steps(self) -> Iterator[Step]:
        """Yields the steps. The planner runs the first that the budget allows, and then asks anew."""
        evidence = self._evidence
        if sum(not each.ran_out_of_memory for each in evidence.failures) >= MAX_FAILURES and not evidence.best:
            return
        if self._space.has_own_batch:  # only a run tells a script's batch on each device count
            timed = {devices for _, devices in evidence.timed}
            yield from (self._steps.timing(count, count) for count in self._space.counts if count not in timed)
        if not evidence.seconds_per_sample:
            yield from self._first_timings()
        elif not evidence.configurations:
            yield from self._next_batch() if self._has_target else self._first_full_trial()
        elif not evidence.has_learnt:
            yield from self._find_a_rate_that_learns()
        elif evidence.best and self._frontier.to_target:
            yield from self._fewest_samples(evidence.best)
        elif evidence.best:
            yield from self._best_score(evidence.best)

    def _fewest_samples(self, best: Option) -> Iterator[Step]:
        """Yields the steps of a sweep in which some trial has reached the target."""
        for batch in self._evidence.batches():
            yield from self._bracket_rate(batch, TO_TARGET)
        yield from self._next_batch()
        yield from self.confirmation()
        yield from self._more_seeds(best)
        yield from self._steps.timings([recipe_of(best)[0]])  # for the frontier
        yield from self._bracket_critical_batch()

    def _best_score(self, best: Option) -> Iterator[Step]:
        """Yields the steps that look for the best score, and then for the most devices that keep it."""
        if (excess := self._frontier.excess(best.amount)) > 1:
            yield from self._one_that_fits(self._batches, "try a batch size that fits", max(1, excess / MIN_GAIN))
        batch, *_ = batches = self._evidence.batches()
        for factor in (COARSE, FINE):
            yield from self._bracket_rate(batch, factor)
            for other in beside(self._batches, batches, factor):
                yield from self._one_that_fits([other], "try another batch size", excess)
        for other in sorted(batches, key=lambda other: abs(math.log(other / batch)))[1:3]:
            yield from self._bracket_rate(other, COARSE)
        largest = max(recipe_of(each)[0] for each in self._frontier.contenders(self._frontier.options))
        yield from self._steps.timings([batch, largest])
        larger = next((each for each in self._batches if each > largest), None)
        if larger and best.devices < self._space.counts[-1]:
            yield from self._one_that_fits([larger], "try a larger batch, for more devices", excess)
            yield from self._bracket_rate(larger, COARSE)
        yield from self.confirmation()
        yield from () if self._has_target else self._more_seeds(best)

    def _first_timings(self) -> Iterator[Step]:
        """Yields the first batch size on the fewest devices, and after it layouts that need less memory."""
        if self._space.batches:
            first = self._space.first_batch
            ordered = sorted(self._space.batches, key=lambda batch: (batch > first, abs(math.log(batch / first))))
            yield from self._steps.timings(ordered)

    def _first_full_trial(self) -> Iterator[Step]:
        """Yields the way to a first trial that fits both `within` and the budget, or else comes nearest."""
        budget, within = self._budget.times(FIRST_TRIAL_SHARE), self._frontier.limit
        seconds, device_seconds = min(budget.seconds, within.seconds), min(budget.device_seconds, within.device_seconds)
        limit = Amount(seconds=seconds, device_seconds=device_seconds)
        for each in dict.fromkeys((limit, budget)):
            yield from self._one_that_fits(self._batches, FIRST, math.inf, each)

    # The learning rate

    def _bracket_rate(self, batch: int, factor: float) -> Iterator[Step]:
        """Yields the trials that put a worse learning rate on each side of the best one at a batch size."""
        if tried := self._evidence.rates(batch):
            for lr in beside(self._evidence.open_rates(batch), tried, factor):
                yield from self._steps.new(batch, lr, "try another learning rate")

    def _new_batch(self, batch: int, purpose: str, limit: float | None = None) -> Iterator[Step]:
        """Yields a first trial at a batch size, with the best rate so far times the root of the batches' ratio."""
        size, lr = next(iter(self._evidence.options), (self._space.first_batch, self._space.first_lr))
        carried = lr * math.sqrt(batch / size) if self._space.first_settings.lr_scaling == "none" else lr
        return self._steps.new(batch, carried, purpose, limit)

    def _find_a_rate_that_learns(self) -> Iterator[Step]:
        """Yields rates that lie ever further from the first, by factors of ten, but below any that diverged."""
        batch = self._evidence.batches()[0]
        ended = {lr: self._evidence.records((batch, lr))[0].status for lr in self._evidence.rates(batch)}
        too_high = min((lr for lr, status in ended.items() if status == "diverged"), default=math.inf)
        for power in (-1, 1, -2, 2, -3, -4):
            if (lr := nearest(self._space.rates, self._space.first_lr * 10**power)) < too_high:
                yield from self._steps.new(batch, lr, "look for a learning rate at which the model learns")

    # The batch size

    @functools.cached_property
    def _batches(self) -> list[int]:
        """The batch sizes that may run. Losses whose scale depends on the batch size cannot choose one."""
        if any(record.score_depends_on_batch for record in self._evidence.findings.trials):
            return self._evidence.batches()
        return [batch for batch in self._space.batches if self._evidence.counts(batch)]

    def _reference(self) -> list[int]:
        """Returns the trained batch sizes with the best first, or else the timed one that is nearest to the first."""
        timed = [batch for batch, _ in self._evidence.seconds_per_sample]
        return self._evidence.batches() or [nearest(timed, self._space.first_batch)]

    def _next_batch(self) -> Iterator[Step]:
        """Yields a step for each layout that could still win, with the most promising first.

        It takes the best case for whatever is unknown. The step then finds that out: the layout's speed if that was
        not timed, or else the samples that its batch size needs.
        """
        evidence, curve, best = self._evidence, self._steps.curve, self._evidence.best
        trained, reference, hopes = evidence.batches(), self._reference(), []

        def rank(amount: Amount) -> tuple[float, float]:  # the first trial's samples are known only relative to others
            return self._frontier.excess(amount) if trained else 1, self._frontier.value(amount)

        for batch in self._batches:
            ratio = batch / nearest(reference, batch)
            if max(ratio, 1 / ratio) <= REACH and (batch in curve.needed or batch not in trained):
                samples = curve.needed.get(batch) or curve.samples(batch, -OPTIMISM if trained else 0)
                amounts = {devices: evidence.at_best(samples, batch, devices) for devices in evidence.counts(batch)}
                hopes += [_Hope(rank=rank(amounts[devices]), devices=devices, batch=batch) for devices in amounts]
        bar = rank(best.amount.times(1 / MIN_GAIN)) if best else (math.inf, math.inf)
        for hope in sorted(each for each in hopes if each.rank < bar):
            if (hope.batch, hope.devices) not in evidence.timed:
                yield self._steps.timing(hope.batch, hope.devices)
            elif hope.batch not in trained:
                likely_wins = rank(evidence.at_best(curve.samples(hope.batch), hope.batch, hope.devices)) < bar
                steps = self._new_batch(hope.batch, "try another batch size" if trained else FIRST)
                yield from (replace(step, supersedes=likely_wins) for step in steps)

    def _one_that_fits(
        self, batches: list[int], purpose: str, most_excess: float, limit: Amount | None = None
    ) -> Iterator[Step]:
        """Yields the steps towards a full training at one of those batch sizes that fits, or else comes nearest.

        The limit is `within` by default. Among those that fit, it takes the nearest to the best batch size so far.
        """
        evidence, centre, hopes = self._evidence, self._reference()[0], []
        for batch in batches:
            for devices in evidence.counts(batch):
                amount = evidence.at_best(evidence.length(batch) or 0, batch, devices)
                excess = max(1, amount.fraction_of(limit or self._frontier.limit))
                rank = excess, abs(math.log(batch / centre)), (batch, devices) not in evidence.timed
                hopes.append(_Hope(rank=rank, devices=devices, batch=batch))
        for hope in sorted(each for each in hopes if each.rank[0] <= most_excess * (1 + 1e-9)):
            if (hope.batch, hope.devices) in evidence.timed:
                yield from () if hope.batch in evidence.batches() else self._new_batch(hope.batch, purpose)
                return
            yield self._steps.timing(hope.batch, hope.devices)

    def _bracket_critical_batch(self) -> Iterator[Step]:
        """Yields a trial beyond the trained batch sizes, if the answer's curve has the critical one there."""
        curve = batch_curve(self._evidence.findings.configurations)
        if curve.is_bracketed:
            return
        above = curve.critical() > max(curve.needed)
        edge = max(curve.needed) if above else min(curve.needed)
        beyond = [batch for batch in self._batches if (batch > edge if above else batch < edge)]
        if beyond and not set(beyond) & set(self._evidence.batches()):
            aim = min(2 * curve.critical(), edge * REACH) if above else max(curve.critical() / 2, edge / REACH)
            batch = nearest(beyond, aim)
            limit = TOO_LATE * curve.samples(batch, deviations=2)
            yield from self._new_batch(batch, "bracket the critical batch size", limit)

    # Making sure

    def confirmation(self) -> Iterator[Step]:
        """Yields a real trial of the best option, if that is only predicted so far."""
        if (best := self._evidence.best) and not best.measured:
            seed = next(iter(self._unused_seeds(recipe_of(best))), self._space.seeds[0])
            yield from self._steps.again(best, best.devices, seed, "confirm the best on its own devices")

    def _more_seeds(self, best: Option) -> Iterator[Step]:
        """Yields another seed for the best recipe and its close rivals, first for those that have the fewest."""
        frontier, leaders = self._frontier, {recipe_of(best): best}
        for option in frontier.contenders(frontier.options):
            if not frontier.to_target or frontier.value(option.amount) <= CLOSE * frontier.value(best.amount):
                leaders.setdefault(recipe_of(option), option)
        recipes = list(leaders)[: 1 + RIVALS]
        most = len(self._space.seeds) if self._budget != UNLIMITED and len(recipes) > 1 else FEW_SEEDS
        for recipe in sorted(recipes, key=lambda recipe: -len(self._unused_seeds(recipe))):
            unused = self._unused_seeds(recipe)
            if unused and len(self._space.seeds) - len(unused) < most and (devices := self._steps.where(recipe[0])):
                yield from self._steps.again(leaders[recipe], devices, unused[0], "try another seed")

    def _unused_seeds(self, recipe: Recipe) -> list[int]:
        used = {point.seed for point in self._evidence.trained if (point.batch, point.lr) == recipe}
        return [seed for seed in self._space.seeds if seed not in used]
