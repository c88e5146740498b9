"""Groups a sweep's trials into configurations, and pools the results of those that are the same training."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from raydp.analysis.best import comparable, scored
from raydp.analysis.scaling import ScalingPoint
from raydp.analysis.target import samples_to_target
from raydp.core.identity import configuration_key, training_key
from raydp.core.records import SweepInfo, TrialRecord
from raydp.core.settings import Settings

PointsByKey = Mapping[str, ScalingPoint]  # by the key of each trial that has a timing

CHANCE_MARGIN = 0.005  # the fraction by which a score other than an accuracy has to beat chance


class Training:
    """Pools the trials that differ only in their seed, and in a layout that changes no more than a seed would.

    Its configurations share one score and one number of samples to the target, so only their timings tell them apart.
    A derived trial copies the scores of another, and so counts only if that one is missing.
    """

    def __init__(self, records: Sequence[TrialRecord], with_score: set[str], target: float | None) -> None:
        derived_first = sorted(records, key=lambda record: not record.sources)
        distinct = {record.trained_key: record for record in derived_first}.values()
        self.records = [record for record in distinct if record.trial.key in with_score]
        self.diverged = sum(record.status == "diverged" for record in distinct)
        seeds = {record.trial.settings.seed for record in self.records}
        self.stopped = len({each.trial.settings.seed for each in distinct if each.status == "pruned"} - seeds)
        self.samples = [samples for record in self.records if (samples := samples_to_target(record, target))]
        self.metric = str(self.records[0].deciding_metric) if self.records else ""
        self.diverging = self.diverged / (self.diverged + len(self.records) or 1)
        self.score = statistics.fmean([record.scores[self.metric] for record in self.records] or [math.nan])
        self.quality = statistics.fmean([record.quality or 0 for record in self.records] or [-math.inf])
        self.by_seed: dict[int, list[TrialRecord]] = defaultdict(list)
        for record in self.records:
            self.by_seed[record.trial.settings.seed].append(record)
        chances = [record.chance for record in self.records if record.chance is not None]
        self.chance = statistics.fmean(chances) if chances and all(map(math.isfinite, chances)) else None

    def sampling_variance(self, accuracy: float) -> float | None:
        """Returns the variance of an accuracy that is due to the size of the held-out set, or None for other scores."""
        started = self.records[0].started
        samples = started and (started.validation_samples or started.test_samples)
        is_share = self.metric.partition("_")[2] == "accuracy" and 0 <= accuracy <= 1
        return accuracy * (1 - accuracy) / samples if samples and is_share else None

    def is_chance(self, score: float) -> bool:
        """Returns whether `score` is no better than that of a model that has learnt nothing."""
        if self.chance is None or not (started := self.records[0].started):
            return False
        variance = self.sampling_variance(self.chance)
        margin = CHANCE_MARGIN * abs(self.chance) if variance is None else 1.96 * math.sqrt(variance)
        quality, floor = (started.quality({self.metric: value}) or 0 for value in (score, self.chance))
        return quality <= floor + margin


class Configuration:
    """Holds the trials that differ in their seed alone, with the training and the timing that they are pooled into.

    `records` are those of its `trials` that have a score, from the worst to the best. `seconds` is the pooled time to
    the target. It is None unless one of those records got there, as no command would deliver the target otherwise.
    """

    def __init__(
        self,
        trials: Sequence[TrialRecord],
        *,
        records: Sequence[TrialRecord],
        training: Training,
        points: PointsByKey,
        target: float | None,
        ranked: bool,
    ) -> None:
        self.trials, self.training, self.settings = trials, training, trials[0].trial.settings
        self.records = sorted(records, key=lambda record: record.quality or 0)
        self.ranked = ranked  # it has a score that can be compared with the others'
        timed = [points[record.trial.key] for record in (*records, *trials) if record.trial.key in points]
        self.point = min(timed, key=lambda point: point.contended, default=None)
        reached = [(samples, record) for record in self.records if (samples := samples_to_target(record, target))]
        self.reached = [record for _, record in sorted(reached, key=lambda pair: pair[0])]  # the soonest first
        # A seed that was pruned has missed the target. A failed trial says nothing of the training.
        self.attempts = len(training.records) + training.diverged + training.stopped
        self.success_rate = len(training.samples) / (self.attempts or 1)
        self.seconds = None
        if self.point and self.reached:
            self.seconds = statistics.fmean(training.samples) * self.point.timing.seconds_per_sample

    @property
    def typical(self) -> TrialRecord:
        """The trial with the median score. It stands for them all, as the best one would flatter."""
        return self.records[(len(self.records) - 1) // 2]

    @property
    def seconds_per_sample(self) -> float:
        """The pooled time of one sample, or infinity if there is no timing."""
        return self.point.timing.seconds_per_sample if self.point else math.inf


def group_trials(info: SweepInfo, trials: Sequence[TrialRecord], points: PointsByKey) -> list[Configuration]:
    """Returns the configurations of `trials`, in the order of their first trials."""
    groups: dict[str, list[TrialRecord]] = defaultdict(list)
    for record in trials:
        groups[configuration_key(record.trial.settings, info.axes)].append(record)
    names = {key: _training_name(group) for key, group in groups.items()}
    members: dict[object, list[TrialRecord]] = defaultdict(list)
    for key, group in groups.items():
        members[names[key]] += group
    finished = scored(trials)
    with_score, ranked = {each.trial.key for each in finished}, {each.trial.key for each in comparable(finished)}
    trainings = {name: Training(records, with_score, info.target) for name, records in members.items()}
    configurations = []
    for key, group in groups.items():
        records = [record for record in group if record.trial.key in with_score]
        configurations.append(
            Configuration(
                group,
                records=records,
                training=trainings[names[key]],
                points=points,
                target=info.target,
                ranked=bool(records) and all(record.trial.key in ranked for record in records),
            )
        )
    return configurations


def same_but_for_layout(settings: Settings) -> str:
    """Returns a key that is equal for settings that differ only in their layout and their seed."""
    return training_key(dataclasses.replace(settings, seed=0))


def _training_name(trials: Sequence[TrialRecord]) -> object:
    """Returns a value that is equal for the configurations that are one training."""
    settings = trials[0].trial.settings
    return same_but_for_layout(settings), 1 if all(each.trains_as_one_device for each in trials) else settings.devices
