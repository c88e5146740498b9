"""Finds sweeps in the MLflow store, and reads back what they have written to it."""

import dataclasses
import functools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path

from raydp.core.errors import InputError
from raydp.core.formats import decode
from raydp.core.messages import logger
from raydp.core.records import SweepInfo, TrialRecord
from raydp.tracking.connection import Connection
from raydp.tracking.hidden_axes import number_hidden_values
from raydp.tracking.names import safe_name
from raydp.tracking.outbox import waiting_files
from raydp.tracking.ownership import owner_of
from raydp.tracking.relocation import in_this_home

FORMAT_TAG = "raydp.format"
PARENT_TAG = "mlflow.parentRunId"
KIND_TAG = "raydp.kind"
TRIAL_TAG = "raydp.trial"
JOB_TAG = "raydp.job"  # only on a sweep whose experiment has another name than its job
INFO_FILE = "sweep.json"
RECORD_FILE = "trial.json"
EXPERIMENTS_PER_SEARCH = 100  # Databricks takes no more
_RUN_ID = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class StoredTrial:
    """A trial's run in MLflow, with its record."""

    run_id: str
    tags: dict[str, str]
    record: TrialRecord | None  # None until it has come to an end
    params: dict[str, str] = dataclasses.field(default_factory=dict)


def _all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    """Yields the results on all the pages of one of MLflow's searches."""
    token = None
    while True:
        yield from (page := search(max_results=1000, page_token=token))
        if not (token := page.token):
            return


def _ran_code_of(info: SweepInfo, tags: Mapping[str, str]) -> bool:
    """Returns whether a trial with those tags ran the sweep's present code, from whatever folder it was named."""
    workloads = info.workload, tags.get("workload", "")
    names = (re.findall(r"[^/.:]+", workload.replace(".py:", ":"))[::-1] for workload in workloads)
    return tags.get("code_digest") == info.code_digest and all(a == b for a, b in zip(*names, strict=False))


class Store(Connection):
    """The MLflow store. Its calls block, and raise if it fails, so they are made only before and after training."""

    def sweep_by_id(self, sweep_id: str) -> Run | None:
        """Returns the sweep with that id even if it was deleted, or None if the store shows this user none."""
        run = self._run(sweep_id) if _RUN_ID.fullmatch(sweep_id) else None
        return run if run and run.data.tags.get(KIND_TAG) == "sweep" else None

    def find_sweep(self, sweep_id: str) -> Run:
        """Returns the sweep with that id, or raises `InputError`."""
        if not (sweep := self.sweep_by_id(sweep_id)):
            raise InputError(f"There is no sweep {sweep_id} in {self.uri}.")
        if sweep.info.lifecycle_stage != "active":
            raise InputError(how_to_restore(sweep))
        return sweep

    def named_sweep(self, reference: str | None) -> Run:
        """Returns the sweep for a `reference` that is an id or a job's name. With None, it returns the latest.

        The user's own sweeps go before later ones of other people.
        """
        if reference and _RUN_ID.fullmatch(reference):
            return self.find_sweep(reference)
        sweeps = self.with_retry(lambda: self.sweeps_of(reference) if reference else self.sweeps())
        if own := next(filter(self.me.owns, sweeps), None):
            return own
        of_job = f" of a job named {reference}" if reference else ""
        if not sweeps:
            raise InputError(f"There is no sweep{of_job} in {self.uri}.")
        logger.warning(f"You have no sweep{of_job}, so this is the latest one of {owner_of(sweeps[0])}.")
        return sweeps[0]

    def find_run(self, run_id: str) -> Run:
        """Returns the run with that id, or raises `InputError`."""
        if not (run := self._run(run_id)):
            raise InputError(f"There is no run {run_id} in {self.uri}.")
        return run

    def _run(self, run_id: str) -> Run | None:
        def get() -> Run | None:
            try:
                return self.client.get_run(run_id)
            except MlflowException as error:  # a server with accounts does not tell a hidden run from a missing one
                if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED"):
                    return None
                raise

        return self.with_retry(get)

    def sweeps(self, query: str | None = None) -> list[Run]:
        """Returns the parent runs that match the MLflow filter `query`, latest first."""
        return self._sweeps_in(_all_pages(self.client.search_experiments), query)

    def sweeps_of(self, job_name: str) -> list[Run]:
        """Returns the parent runs of a job, in whatever experiment they are, latest first."""
        experiments = list(_all_pages(self.client.search_experiments))
        in_its_own = self._sweeps_in((each for each in experiments if each.name == job_name), None)
        tagged = self._sweeps_in(experiments, f"tags.`{JOB_TAG}` = '{safe_name(job_name)}'")
        return _latest_first([*(sweep for sweep in in_its_own if JOB_TAG not in sweep.data.tags), *tagged])

    def _sweeps_in(self, experiments: Iterable[Experiment], query: str | None) -> list[Run]:
        ids = [experiment.experiment_id for experiment in experiments]
        query = f"tags.`{KIND_TAG}` = 'sweep'" + (f" and {query}" if query else "")
        batches = (ids[first : first + EXPERIMENTS_PER_SEARCH] for first in range(0, len(ids), EXPERIMENTS_PER_SEARCH))
        return _latest_first(sweep for batch in batches for sweep in self._search(batch, query))

    def trial_runs(self, experiment_id: str, sweep_id: str) -> dict[str, Run]:
        """Returns the child runs of a sweep, by their trials' keys."""
        runs = self._search([experiment_id], f"tags.`{PARENT_TAG}` = '{sweep_id}'")
        return {run.data.tags[TRIAL_TAG]: run for run in runs if TRIAL_TAG in run.data.tags}

    def trials(self, sweep: Run) -> dict[str, StoredTrial]:
        """Returns a sweep's trials by key, in the order in which they first began."""
        runs = self.with_retry(lambda: self.trial_runs(sweep.info.experiment_id, sweep.info.run_id))
        stored = {}
        for key, run in sorted(runs.items(), key=lambda each: each[1].info.start_time):
            content = self.artifact(run, RECORD_FILE)
            record = decode(content, TrialRecord) if content else None
            stored[key] = StoredTrial(run_id=run.info.run_id, tags=run.data.tags, record=record, params=run.data.params)
        return stored

    def sweep_info(self, sweep: Run) -> SweepInfo | None:
        """Returns what a sweep set out to do, or None if its run does not say."""
        return decode(content, SweepInfo) if (content := self.artifact(sweep, INFO_FILE)) else None

    def current_trials(self, sweep: Run, with_outbox: bool = False) -> tuple[SweepInfo, list[StoredTrial]]:
        """Returns a sweep's info and its ended trials, without those from before an edit of the job or its code.

        `with_outbox` adds what waits in this home for MLflow. A trial that has no run yet has an empty `run_id`.
        """
        is_ours = with_outbox and self.me.has_latest_outbox(sweep)
        waiting = waiting_files(sweep.info.run_id, (INFO_FILE, RECORD_FILE)) if is_ours else {}
        info = decode(waiting[INFO_FILE][-1], SweepInfo) if INFO_FILE in waiting else self.sweep_info(sweep)
        if not info:
            raise InputError(f"Sweep {sweep.info.run_id} has no {INFO_FILE}. Its artifacts may have been removed.")
        trials = self.trials(sweep)
        for record in (decode(content, TrialRecord) for content in waiting.get(RECORD_FILE, ())):
            unsent = StoredTrial(run_id="", tags={"code_digest": info.code_digest}, record=record)
            trials[record.trial.key] = dataclasses.replace(trials.get(record.trial.key, unsent), record=record)
        if info.keys is None:
            current = [each for each in trials.values() if _ran_code_of(info, each.tags)]
        else:
            current = [trials[key] for key in info.keys if key in trials]
        info, records = number_hidden_values(info, ((each.record, each.tags) for each in current if each.record))
        return info, [dataclasses.replace(trials[record.trial.key], record=record) for record in records]

    def artifact(self, run: Run, name: str) -> bytes | None:
        """Returns the content of a run's artifact, or None if it has none with that name."""

        def download() -> bytes | None:
            if run.info.artifact_uri.startswith(("file:", "/")):  # spares two queries for each of a thousand trials
                path = Path(local_file_uri_to_path(in_this_home(run.info.artifact_uri)), name)
                return path.read_bytes() if path.exists() else None
            listed = self.client.list_artifacts(run.info.run_id, name.rpartition("/")[0] or None)
            if not any(file.path == name for file in listed):
                return None
            with tempfile.TemporaryDirectory() as folder:
                return Path(self.client.download_artifacts(run.info.run_id, name, folder)).read_bytes()

        return self.with_retry(download)

    def _search(self, experiment_ids: list[str], query: str) -> Iterator[Run]:
        return _all_pages(functools.partial(self.client.search_runs, experiment_ids, query))


def _latest_first(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: -run.info.start_time)


def how_to_restore(sweep: Run) -> str:
    """Returns the sentences that say that a sweep's run was deleted, and how to undo that."""
    run_id = sweep.info.run_id
    return (
        f"The run of sweep {run_id} was deleted in MLflow. To restore it: mlflow runs restore --run-id {run_id}. "
        f"If its whole experiment was deleted: mlflow experiments restore --experiment-id {sweep.info.experiment_id}."
    )
