"""Estimates how long a trial will take, from the timings of earlier ones."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from raydp.core.identity import speed_key
from raydp.core.records import TrialRecord
from raydp.core.settings import Settings, rounded_up
from raydp.core.spec import OPEN_TIMING_STEPS, timing_steps


class Estimator:
    """Estimates the wall time of trials from earlier records, which are given with the latest first."""

    def __init__(self, earlier: Sequence[TrialRecord]) -> None:
        self._by_key: dict[object, list[TrialRecord]] = defaultdict(list)
        self.hardware: set[str] = set()  # the device models behind the estimates so far
        for record in (record for record in earlier if "contended" not in record.caveats):
            if record.speed and record.status in ("finished", "pruned") and record.wall_seconds:
                self._by_key[_key(record.trial.settings)].append(record)

    def seconds(self, settings: Settings, timing: bool = False) -> float | None:
        """Returns the wall time of a trial that runs to its last step, or None if nothing like it has been timed."""
        records = [
            record
            for record in self._by_key[_key(settings)]
            if settings.accelerator in ("auto", record.trial.settings.accelerator)
            and settings.collective in ("auto", record.trial.settings.collective)
        ]
        records = [record for record in records if record.hardware == records[0].hardware]
        if not (records and (started := records[0].started)):
            return None
        if settings.command:
            return self._script_seconds(settings, records, timing)
        if not (steps := settings.total_steps(started.train_samples)):
            return None
        interval = settings.eval_steps or (started.steps_per_epoch or steps) / settings.evals_per_epoch
        evaluations = min(steps, rounded_up(steps / interval))
        samples = settings.samples_by(timing_steps(steps) if timing else steps, started.train_samples)
        evaluation_seconds = [each.seconds for record in records for each in record.evaluations if not timing]
        startup = statistics.median([_startup_seconds(record) for record in records if not record.restarts] or [0])
        self.hardware.update(records[0].hardware)
        training = statistics.fmean(_training_seconds(record, samples) for record in records)
        return startup + training + evaluations * statistics.median(evaluation_seconds or [0])

    def _script_seconds(self, settings: Settings, records: Sequence[TrialRecord], timing: bool) -> float | None:
        """Returns the wall time of a script's trial, if its length is given or an earlier trial has shown it."""
        latest = records[0]
        per_epoch = latest.started.steps_per_epoch if latest.started else None
        alike = (
            each
            for each in records
            if (each.trial.settings.epochs, each.trial.settings.steps) == (settings.epochs, settings.steps)
        )
        whole = next((each.steps for each in alike if each.script and not each.script.stopped), settings.steps)
        whole = whole or (per_epoch and settings.decides("epochs") and rounded_up(per_epoch * settings.epochs))
        limits = [whole, settings.max_steps, OPEN_TIMING_STEPS if timing else None]
        if not (any(limits) and latest.script and latest.speed and latest.wall_seconds):
            return None
        self.hardware.update(latest.hardware)
        pauses = (latest.script.evaluation_seconds or 0) + (latest.script.saving_seconds or 0)
        running = _training_seconds(latest, latest.samples_by(latest.steps)) + pauses
        return max(0, latest.wall_seconds - running) + running * min(filter(None, limits)) / latest.steps


def _key(settings: Settings) -> object:
    """Returns a key that is equal for trials of the same speed, apart from settings that may still be `auto`."""
    return speed_key(settings, ignoring=("accelerator", "collective")), settings.devices


def _training_seconds(record: TrialRecord, samples: int) -> float:
    return samples / record.speed.samples_per_sec if record.speed else 0


def _startup_seconds(record: TrialRecord) -> float:
    """Returns the time that a trial spent only once, such as on building its model and on warming up."""
    training = _training_seconds(record, record.samples_by(record.steps))
    return max(0, (record.wall_seconds or 0) - training - sum(each.seconds for each in record.evaluations))
