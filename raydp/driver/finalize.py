"""How a sweep ends, well or badly."""

import contextlib
import dataclasses
import math
import shlex
from collections.abc import Mapping

from raydp.analysis.best import best_trial
from raydp.analysis.findings import Findings
from raydp.cluster.pool import ReplicaPool
from raydp.core.errors import StorageError
from raydp.driver.interruption import Interrupted
from raydp.driver.report import where_to_look, write_report
from raydp.driver.resolved_job import ResolvedJob
from raydp.driver.result import SweepResult, sweep_result
from raydp.planners.grid import Agenda
from raydp.report.files import report_files
from raydp.report.progress import Display
from raydp.report.summary import summary
from raydp.tracking.conclusions import conclusions
from raydp.tracking.store import INFO_FILE, WEIGHTS_FILE, Store, encode
from raydp.tracking.sweep_log import SweepLog

CLOSING_SECONDS = 2.0  # `ray job stop` allows three


class Ending:
    def __init__(self, plan: ResolvedJob, agenda: Agenda, store: Store, log: SweepLog, display: Display) -> None:
        self._plan, self._agenda, self._store, self._log, self._display = plan, agenda, store, log, display

    def log_best_model(self, pool: ReplicaPool, at_hand: Mapping[str, bytes]) -> None:
        best = best_trial(self._agenda.records())
        if best is None:
            return
        key = best.trial.key
        fitted = self._agenda.trials[key]
        try:
            weights = at_hand.get(key) or self._store.weights_without_model(key, self._log.sweep_id)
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

    def finish(self) -> tuple[SweepResult, list[str]]:
        log, findings = self._log, self._findings(ended=True)
        log.put(conclusions(findings, log.as_opened))
        answering = log.deliver()  # for the runs' ids
        files: dict[str, bytes] = {}
        try:
            files = report_files(findings, log.sweep_id, log.run_id)
        except Exception as error:  # the results do not depend on it
            self._display.tell(f"The report could not be made: {error!r}")
        page = str(write_report(log.sweep_id, files)) if files else None
        log.add_files({**files, **self._agenda.files(), INFO_FILE: encode(findings.info)})
        log.end("FAILED" if any(record.status == "failed" for record in findings.trials) else "FINISHED")
        log.close(math.inf if answering else CLOSING_SECONDS)
        return self._outcome(findings, page)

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
            error.result = self._outcome(self._findings(ended=False), None)

    def _findings(self, ended: bool) -> Findings:
        info = dataclasses.replace(self._plan.info(), keys=tuple(self._agenda.keys()), ended=ended)
        return Findings(info, self._agenda.records())

    def _outcome(self, findings: Findings, page: str | None) -> tuple[SweepResult, list[str]]:
        log, uri = self._log, self._store.uri
        result = sweep_result(findings, log.sweep_id, uri, page, log.run_id)
        return result, [*summary(findings), "", *where_to_look(uri, log.as_opened, page)]
