"""What the records of a sweep tell `plan: auto`: how each learning rate did, and how fast each layout is."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence

from raydp.analysis.configurations import Configuration
from raydp.analysis.findings import Findings
from raydp.analysis.frontier import Option
from raydp.core.budget import Amount
from raydp.core.records import TrialRecord
from raydp.planners.auto.space import Point, Space, batch_of, point_of

Layout = tuple[int, int]  # a global batch and a device count
Recipe = tuple[int, float]  # a global batch and a learning rate


class Evidence:
    """Sorts a sweep's findings by batch size, learning rate and layout. `refused` are the points that cannot run."""

    def __init__(self, findings: Findings, space: Space, refused: Collection[tuple[Point, bool]]) -> None:
        self.findings, self.frontier, self._space = findings, findings.frontier, space
        self.trained = {point_of(record) for record in findings.trials} | {p for p, timing in refused if not timing}
        self.timed = {(batch_of(record), record.trial.settings.devices) for record in findings.records}
        self.timed |= {(point.batch, point.devices) for point, timing in refused if timing}
        self.epoch_samples = min(filter(None, (record.epoch_samples for record in findings.records)), default=None)
        self.failures = [record for record in findings.records if record.status == "failed"]
        self.seconds_per_sample: dict[Layout, float] = {
            (batch_of(point.measured[0]), point.devices): point.timing.seconds_per_sample
            for curve in findings.curves
            for point in curve
        }
        self._too_large = [record for record in self.failures if record.ran_out_of_memory]
        for record in self._too_large:
            self.seconds_per_sample.pop((batch_of(record), record.trial.settings.devices), None)
        self.configurations: dict[Recipe, list[Configuration]] = defaultdict(list)
        for each in findings.configurations:
            if not all(record.ran_out_of_memory for record in each.trials):  # which says nothing of the recipe
                self.configurations[batch_of(each.trials[0]), each.settings.lr].append(each)
        self.best = self.frontier.best()
        self.options: dict[Recipe, Option] = {}  # the best of each recipe, with the best recipe first
        for option in sorted(sorted(self.frontier.options, key=self._distance), key=self.frontier.order):
            self.options.setdefault(recipe_of(option), option)
        self._refused_recipes = {(point.batch, point.lr) for point, timing in refused if not timing}

    def _distance(self, option: Option) -> float:
        """Returns how far a recipe lies from the first. Of equal ones the nearest wins, or the search would drift."""
        batch, lr = recipe_of(option)
        return abs(math.log(batch / self._space.first_batch)) + abs(math.log(lr / self._space.first_lr))

    @property
    def has_learnt(self) -> bool:
        """Whether any trial has done better than a model that has learnt nothing."""
        trainings = (option.source.training for option in self.options.values())
        return self.frontier.to_target or any(not each.is_chance(each.score) for each in trainings)

    def batches(self) -> list[int]:
        """Returns the batch sizes that were trained, with the best first."""
        return list(dict.fromkeys(batch for batch, _ in (*self.options, *sorted(self.configurations))))

    def rates(self, batch: int) -> list[float]:
        """Returns the learning rates that were trained at a batch size, with the best first.

        Those that fell short are compared where the shortest of them was stopped. Of those that blew up, the lowest
        comes first.
        """
        ranked = [lr for size, lr in self.options if size == batch]
        rest = {lr: self.records((size, lr)) for size, lr in self.configurations if size == batch and lr not in ranked}
        scored = {lr: [record for record in records if record.quality is not None] for lr, records in rest.items()}
        common = min((each.evaluations[-1].step for records in scored.values() for each in records), default=0)
        quality = {lr: max((_quality_by(each, common) for each in scored[lr]), default=-math.inf) for lr in rest}
        return ranked + sorted(rest, key=lambda lr: (-quality[lr], lr))

    def open_rates(self, batch: int) -> list[float]:
        """Returns the learning rates that can run at a batch size, as far as that is known."""
        return [lr for lr in self._space.rates if (batch, lr) not in self._refused_recipes]

    def records(self, recipe: Recipe) -> list[TrialRecord]:
        """Returns the trials of a recipe, on any layout and with any seed."""
        return [record for each in self.configurations.get(recipe, ()) for record in each.trials]

    def counts(self, batch: int) -> list[int]:
        """Returns the device counts for a batch size, without those on which it has turned out not to run."""
        too_large = (each.trial.settings.local_batch for each in self._too_large)
        limit = math.inf if self._space.has_own_batch else min(too_large, default=math.inf)
        return [
            devices
            for devices in self._space.layouts.get(batch, ())
            if (batch, devices) in self.seconds_per_sample
            or ((batch, devices) not in self.timed and batch / devices < limit)
        ]

    def at_best(self, samples: float, batch: int, devices: int) -> Amount:
        """Returns what that many samples take on a layout. If that was not timed, it is the least that they could.

        A step gets no shorter with more devices or with more samples on each, and at best shrinks with those samples.
        """
        if (batch, devices) in self.seconds_per_sample:
            return Amount.on(devices, samples * self.seconds_per_sample[batch, devices])
        steps = (
            seconds * size * min(1, (batch / devices) / (size / count))
            for (size, count), seconds in self.seconds_per_sample.items()
            if count <= devices
        )
        return Amount.on(devices, samples * max(steps, default=0) / batch)

    def likely_step_seconds(self, batch: int, devices: int) -> float | None:
        """Returns the time of a step on a layout, from the one that was timed with the nearest per-device batch."""
        ratios = {layout: (batch / devices) / (layout[0] / layout[1]) for layout in self.seconds_per_sample}
        like = min(ratios, key=lambda each: (abs(math.log(ratios[each])), abs(each[1] - devices)), default=None)
        return like and self.seconds_per_sample[like] * like[0] * max(1, ratios[like])

    def length(self, batch: int) -> float | None:
        """Returns the samples in a trial of the job's full length. For a script or a stream, only a trial tells."""
        settings = dataclasses.replace(self._space.first_settings, batch_size=batch, batch_per_device=None)
        is_ours = settings.steps or settings.samples or settings.decides("epochs")
        if is_ours and (steps := settings.total_steps(self.epoch_samples)):
            return settings.samples_by(steps, self.epoch_samples)
        target = self.findings.info.target
        ended = (each for each in self.findings.trials if each.status == "finished" and each.started)
        whole = [each for each in ended if each.started and not each.started.reaches(each.scores, target)]
        return max((each.samples_by(each.steps) for each in whole), default=None)

    def before_an_evaluation(self, batch: int) -> float | None:
        """Returns the samples before a trial is first evaluated, if raydp decides that."""
        settings = self._space.first_settings
        if settings.eval_steps:
            return settings.eval_steps * batch
        return self.epoch_samples / settings.evals_per_epoch if self.epoch_samples and not settings.command else None

    def holding(self, devices: int, training_seconds: float, timing: bool) -> Amount:
        """Returns for how long a run holds its devices, with the start-up and the evaluations that others have had."""
        starts = [wall - trained for wall, trained in _times(self.findings.timings)]
        start = max(0.0, statistics.median(starts or [0.0]))
        factors = [(wall - start) / trained for wall, trained in _times(self.findings.trials)]
        factor = 1.0 if timing else max(1.0, statistics.median(factors or [1.0]))
        return Amount.on(devices, start + factor * training_seconds)


def recipe_of(option: Option) -> Recipe:
    """Returns the batch size and the learning rate of an option."""
    return batch_of(option.source.typical), option.source.settings.lr


def _quality_by(record: TrialRecord, step: int) -> float:
    """Returns the best quality that the trial had shown by `step`."""
    assert record.started
    qualities = (record.started.quality(each.metrics) for each in record.evaluations if each.step <= step)
    return max((quality for quality in qualities if quality is not None), default=-math.inf)


def _times(records: Sequence[TrialRecord]) -> list[tuple[float, float]]:
    """Returns the seconds for which each run held its devices, with the seconds of its steps."""
    timed = (each for each in records if each.wall_seconds and each.steps and not each.restarts)
    return [
        (each.wall_seconds or 0, each.samples_by(each.steps) / each.speed.samples_per_sec)
        for each in timed
        if each.speed
    ]
