"""How a sweep ends, well or badly."""

import contextlib
import dataclasses
import shlex

from raydp.analysis.best import best_trial
from raydp.analysis.scaling import Scaling, scaling
from raydp.cluster.pool import Pool
from raydp.driver.fitting import Fitted
from raydp.driver.interruption import Interrupted
from raydp.driver.plan import Plan
from raydp.driver.result import Recommendation, SweepResult, trial_results
from raydp.driver.runner import Runner
from raydp.errors import StorageError
from raydp.records import TrialRecord
from raydp.report.progress import Display
from raydp.report.summary import Summary
from raydp.tracking.store import WEIGHTS_FILE, Store
from raydp.tracking.sweep_log import SweepLog

CLOSING_SECONDS = 2.0  # `ray job stop` allows three


class Ending:
    def __init__(
        self, plan: Plan, trials: list[Fitted], store: Store, log: SweepLog, runner: Runner, display: Display
    ) -> None:
        self._plan, self._trials, self._store, self._log = plan, trials, store, log
        self._runner, self._display = runner, display

    @property
    def records(self) -> list[TrialRecord]:
        done = self._runner.records
        return [done[fitted.trial.key] for fitted in self._trials if fitted.trial.key in done]

    def log_best_model(self, pool: Pool) -> None:
        best = best_trial(self.records)
        if best is None:
            return
        key = best.trial.key
        fitted = next(fitted for fitted in self._trials if fitted.trial.key == key)
        try:
            weights = self._runner.best_weights.get(key) or self._store.weights_without_model(key, self._log.sweep_id)
            if weights:
                need = dataclasses.replace(fitted.need, devices=1, devices_per_node=None)
                with pool.team(need, best.trial.settings.timeout_seconds) as team:
                    (pickled,) = team.call("export", fitted.assignment, weights)
                pool.close()
                self._log.add_model(key, pickled, best.versions["torch"])
        except StorageError:
            raise
        except Exception as error:  # a model may hold anything, and the sweep's results do not depend on it
            self._display.tell(f"The best model could not be logged. Its run still has {WEIGHTS_FILE}. {error}")

    def finish(self) -> tuple[SweepResult, Summary]:
        records = self.records
        scalings = scaling(records)
        for key, result in scalings.items():
            self._log.add_scaling(key, result.metrics(), result.interval or (), result.baseline_keys)
        if best := best_trial(records):
            self._log.name_best(best.trial)
        self._log.end("FAILED" if any(record.status == "failed" for record in records) else "FINISHED")
        self._log.close()
        return self._outcome(scalings, best)

    def abandon(self, error: BaseException) -> None:
        with contextlib.suppress(StorageError):
            self._log.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        job = self._plan.job
        if job.reference:
            words = shlex.join(["raydp", "sweep", job.reference, *job.shown_overrides(), "--resume"])
            self._display.tell(f"Stopped. To go on: {words} {self._log.sweep_id}")
        else:
            self._display.tell(f"Stopped. To go on: raydp.sweep(job, resume={self._log.sweep_id!r})")
        self._log.close(CLOSING_SECONDS)
        if isinstance(error, Interrupted):
            error.result = self._outcome({}, None)

    def _outcome(self, scalings: dict[str, Scaling], best: TrialRecord | None) -> tuple[SweepResult, Summary]:
        log, records = self._log, self.records
        recommendation = Recommendation(log.run_id(best.trial.key)) if best else None
        result = SweepResult(
            log.sweep_id, self._store.uri, recommendation, trial_results(records, scalings, log.run_id)
        )
        return result, Summary(records, scalings, best, list(self._plan.job.axes), self._store.uri, log.link)
