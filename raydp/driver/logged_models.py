"""Logs the models of a sweep's recommended trial and of its best one, when the sweep is over."""

import dataclasses

from raydp.analysis.best import best_trial
from raydp.analysis.findings import Findings
from raydp.core.errors import StorageError
from raydp.core.events import Event, TrialFinished
from raydp.core.messages import logger
from raydp.core.plan import Listener
from raydp.core.records import WEIGHTS_FILE, SweepInfo, Trial, TrialRecord
from raydp.core.spec import TrialSpec
from raydp.driver.loop import SweepLoop
from raydp.tracking.sweep_log import SweepLog


class LoggedModels(Listener):
    """Logs the models when the sweep is over.

    It keeps the weights of the best trial so far, so that an outage of MLflow cannot cost that model. Which trial is
    recommended is known only at the end, so other weights are read back from the store.
    """

    def __init__(self, info: SweepInfo) -> None:
        self._info = info
        self._files: dict[str, dict[str, bytes]] = {}  # by the trial's key, and then by the file's name
        self._best: list[TrialRecord] = []  # empty until a trial has a score

    def on_events(self, trial: Trial, *events: Event) -> None:
        """Keeps the weights of a trial that has just finished."""
        for event in events:
            if isinstance(event, TrialFinished):
                self._files[trial.key] = {WEIGHTS_FILE: event.weights, **event.files}

    def on_end(self, record: TrialRecord) -> None:
        """Drops the weights of whichever is worse, this trial or the best before it."""
        rivals = [*self._best, record]
        self._best = [each for each in rivals if each is best_trial(rivals)]
        for loser in (each for each in rivals if each not in self._best):
            self._files.pop(loser.trial.key, None)

    def save(self, loop: SweepLoop, log: SweepLog) -> None:
        """Has a replica rebuild each model, and logs it to its trial's run. A derived trial gets its training's."""
        findings = Findings(self._info, loop.plan.records(loop.state))
        wanted = {best.trial.key: (best, WEIGHTS_FILE) for best in filter(None, [best_trial(findings.trials)])}
        if findings.recommended and (weights := findings.recommended_weights()):
            wanted[findings.recommended.trial.key] = weights
        models = {key: model for key, source in wanted.items() if (model := self._export(key, *source, loop, log))}
        loop.pool.close()
        for key, saved in models.items():
            trained, file = wanted[key]
            log.add_model(key, saved, trained.versions, file)

    def _export(self, key: str, trained: TrialRecord, file: str, loop: SweepLoop, log: SweepLog) -> bytes | None:
        """Returns the model for the run of the trial `key`, or None if it has that already or cannot get it."""
        (spec,) = (each for each in loop.plan.trials if isinstance(each, TrialSpec) and each.key == trained.trial.key)
        try:
            if (weights := self._files.get(spec.key, {}).get(file)) is None:
                if not log.deliver():
                    raise StorageError("MLflow does not answer. Resume the sweep to log it.")
                weights = None if log.has_model(key, file) else log.stored_file(spec.key, file)
            if not weights:
                return None
            one_device = dataclasses.replace(spec.resources, devices=1, devices_per_node=None)
            with loop.pool.group(one_device, spec.settings.timeout_seconds) as group:
                (saved,) = group.call(lambda replica: replica.export(spec, weights))
            return bytes(saved)
        except Exception as error:
            _warn(trained, file, error)
            return None


def _warn(trained: TrialRecord, file: str, error: Exception) -> None:
    logger.warning(f"The model of {trained.trial.name} could not be logged. Its run still has {file}. {error}")
