"""Keeps the weights that a sweep may want to log as MLflow models, and logs them when it is over."""

import dataclasses

from raydp.analysis.best import best_trial
from raydp.core.errors import StorageError
from raydp.core.events import Event, TrialFinished
from raydp.core.messages import logger
from raydp.core.plan import Listener
from raydp.core.records import SweepInfo, Trial, TrialRecord
from raydp.core.spec import TrialSpec
from raydp.driver.loop import SweepLoop
from raydp.tracking.store import WEIGHTS_FILE
from raydp.tracking.sweep_log import SweepLog


class LoggedModels(Listener):
    """Keeps the weights of the best trial so far, and logs them as a model when the sweep is over."""

    def __init__(self, info: SweepInfo) -> None:
        self._info = info
        self._weights: dict[str, bytes] = {}
        self._best: list[TrialRecord] = []  # empty until a trial has a score

    def on_events(self, trial: Trial, *events: Event) -> None:
        """Keeps the weights of a trial that has just finished."""
        self._weights.update((trial.key, event.weights) for event in events if isinstance(event, TrialFinished))

    def on_end(self, record: TrialRecord) -> None:
        """Drops the weights of whichever is worse, this trial or the best before it."""
        rivals = [*self._best, record]
        self._best = [each for each in rivals if each is best_trial(rivals)]
        for loser in (each for each in rivals if each not in self._best):
            self._weights.pop(loser.trial.key, None)

    def save(self, loop: SweepLoop, log: SweepLog) -> None:
        """Has a replica rebuild the sweep's best model, and logs that to its trial's run."""
        if (best := best_trial(loop.plan.records(loop.state))) is None:
            return
        (spec,) = (each for each in loop.plan.trials if isinstance(each, TrialSpec) and each.key == best.trial.key)
        try:
            if weights := self._weights.get(spec.key) or log.store.weights_without_model(spec.key, log.sweep_id):
                one_device = dataclasses.replace(spec.resources, devices=1, devices_per_node=None)
                with loop.pool.group(one_device, spec.settings.timeout_seconds) as group:
                    (pickled,) = group.call(lambda replica: replica.export(spec, weights))
                loop.pool.close()
                log.add_model(spec.key, pickled, best.versions["torch"])
        except StorageError:
            raise
        except Exception as error:  # a model may hold anything, and the sweep's results do not depend on it
            logger.warning(f"The best model could not be logged. Its run still has {WEIGHTS_FILE}. {error}")
