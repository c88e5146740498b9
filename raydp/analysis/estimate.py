"""How long a trial will take, from the timings of earlier ones."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from raydp.analysis.scaling import family
from raydp.analysis.target import epochs_by
from raydp.core.events import timing_steps
from raydp.core.records import TrialRecord
from raydp.core.settings import Settings


class Estimator:
    def __init__(self, earlier: Sequence[TrialRecord]) -> None:
        self._alike: dict[object, list[TrialRecord]] = defaultdict(list)
        self.hardware: set[str] = set()  # that the estimates so far rest on
        for record in (record for record in earlier if "contended" not in record.caveats):
            if record.speed and record.status in ("finished", "pruned") and record.wall_seconds:
                self._alike[_kind(record.trial.settings)].append(record)

    def seconds(self, settings: Settings, timing: bool = False) -> float | None:
        """With its start and its evaluations, if it runs to its last step."""
        records = [
            record
            for record in self._alike[_kind(settings)]
            if settings.accelerator in ("auto", record.trial.settings.accelerator)
            and settings.collective in ("auto", record.trial.settings.collective)
        ]
        records = [record for record in records if record.hardware == records[0].hardware]  # the latest
        if not (records and (started := records[0].started)):
            return None
        steps = settings.steps(started.train_samples)
        epochs = settings.samples_by(timing_steps(steps) if timing else steps, started.train_samples)
        training = epochs / started.train_samples * statistics.fmean(map(_sec_per_epoch, records))
        evaluations = min(steps, math.ceil(steps * settings.evals_per_epoch / started.steps_per_epoch))
        pauses = [0] if timing else [each.seconds for record in records for each in record.evaluations]
        start = statistics.median([_start(record) for record in records if not record.restarts] or [0])
        self.hardware.update(records[0].hardware)
        return start + training + evaluations * statistics.median(pauses or [0])


def _kind(settings: Settings) -> object:
    return family(dataclasses.replace(settings, accelerator="auto", collective="auto")), settings.devices


def _sec_per_epoch(record: TrialRecord) -> float:
    return record.speed.sec_per_epoch if record.speed else 0


def _start(record: TrialRecord) -> float:
    """What a trial spends once, such as building its model and warming up."""
    training = epochs_by(record, record.steps) * _sec_per_epoch(record)
    return max(0, (record.wall_seconds or 0) - training - sum(each.seconds for each in record.evaluations))
