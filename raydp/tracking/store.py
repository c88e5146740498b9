"""Opens the MLflow store, and reads back what sweeps have written to it."""

import dataclasses
import errno
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path

from raydp.core.errors import InputError, StorageError
from raydp.core.formats import decode
from raydp.core.home import home, write_atomically
from raydp.core.records import SweepInfo, TrialRecord
from raydp.core.secrets import without_passwords
from raydp.tracking import database
from raydp.tracking.hidden_axes import number_hidden_values
from raydp.tracking.location import DATABASE_FILE, is_server, no_results, require_results, sqlite_file, tracking_uri
from raydp.tracking.outbox import waiting_files
from raydp.tracking.relocation import in_this_home, update_artifact_locations

FORMAT_TAG = "raydp.format"
PARENT_TAG = "mlflow.parentRunId"
KIND_TAG = "raydp.kind"
TRIAL_TAG = "raydp.trial"
HOME_TAG = "raydp.home"
HEARTBEAT_TAG = "raydp.heartbeat"
INFO_FILE = "sweep.json"
RECORD_FILE = "trial.json"
LOCKED_SECONDS = 120.0
_RUN_ID = re.compile(r"[0-9a-f]{32}")

T = TypeVar("T")


@dataclass(frozen=True)
class StoredTrial:
    """A trial's run in MLflow, with its record."""

    run_id: str
    tags: dict[str, str]
    record: TrialRecord | None  # None until it has come to an end
    params: dict[str, str] = dataclasses.field(default_factory=dict)


def summary(error: Exception, length: int = 200) -> str:
    """Returns the first line of an error's text, without passwords and cut to `length`."""
    return without_passwords(str(error).strip().partition("\n")[0])[:length]


def _interruption_behind(error: BaseException | None) -> BaseException | None:
    """Returns the Ctrl-C that led to `error`, if one did. A database's clean-up often fails after it."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error


def _ran_code_of(info: SweepInfo, tags: Mapping[str, str]) -> bool:
    """Returns whether a trial with those tags ran the sweep's present code, from whatever folder it was named."""
    workloads = info.workload, tags.get("workload", "")
    names = (re.findall(r"[^/.:]+", workload.replace(".py:", ":"))[::-1] for workload in workloads)
    return tags.get("code_digest") == info.code_digest and all(a == b for a, b in zip(*names, strict=False))


class Store:
    """The MLflow store. Its calls block, and raise if it fails, so they are made only before and after training."""

    def __init__(self, read_only: bool = False) -> None:
        """With `read_only`, the store has to exist, and neither it nor the home is changed in any way."""
        self._uri = tracking_uri()
        self.uri = without_passwords(self._uri)
        self.lock = FileLock(home() / "store.lock")
        try:
            self.client: MlflowClient = self._open_to_read() if read_only else self._open_to_write()
            self.home_id = (home() / "id").read_text() if (home() / "id").exists() else ""
        except StorageError:
            raise
        except OSError as error:
            raise InputError(
                f"RAYDP_HOME: cannot {'read' if read_only else 'write to'} {home()}: {error.strerror}."
            ) from None
        self.with_retry(lambda: self.client.search_experiments(max_results=1))

    def _open_to_write(self) -> MlflowClient:
        home().mkdir(parents=True, exist_ok=True)
        with self.lock:  # or two commands that both find no database would both make it
            if not (home() / "id").exists():
                write_atomically(home() / "id", uuid.uuid4().hex.encode(), durable=True)
            if sqlite_file(self._uri) == home() / DATABASE_FILE:
                self.with_retry(lambda: database.prepare(home() / DATABASE_FILE))
            self.with_retry(update_artifact_locations)
            return self.with_retry(lambda: MlflowClient(self._uri))

    def _open_to_read(self) -> MlflowClient:
        uri = self._uri
        if path := require_results():
            if database.is_half_made(path := database.readable(path)):
                raise no_results()
            uri = database.read_only_uri(path)
        if re.match(r"(sqlite|postgresql|mysql|mssql)\b", uri):
            self.with_retry(lambda: database.check_schema(uri))
        return self.with_retry(lambda: MlflowClient(uri))

    def with_retry(self, call: Callable[[], T]) -> T:
        """Returns the result of `call`, retrying while the database is locked. Other failures become `InputError`."""
        deadline = time.monotonic() + LOCKED_SECONDS
        while True:
            try:
                return call()
            except InputError:
                raise
            except Exception as error:
                if interruption := _interruption_behind(error):
                    raise interruption from None
                if "database or disk is full" in str(error) or getattr(error, "errno", None) == errno.ENOSPC:
                    raise StorageError(f"Cannot write to {self.uri}: No space left on device.") from None
                if "database is locked" not in str(error) or time.monotonic() > deadline:
                    raise InputError(f"MLFLOW_TRACKING_URI: cannot use {self.uri}: {summary(error, 400)}") from None
                time.sleep(0.5)

    def experiment(self, name: str) -> str:
        """Returns the id of the experiment with that name, which it creates if there is none."""

        def find_or_make() -> str:
            found = self.client.get_experiment_by_name(name)
            if found is None:
                # Without a location, artifacts would go to ./mlruns. A server has its own.
                location = None if is_server(self._uri) else (home() / "artifacts" / uuid.uuid4().hex[:12]).as_uri()
                try:
                    return str(self.client.create_experiment(name, location))
                except MlflowException:
                    if (found := self.client.get_experiment_by_name(name)) is None:
                        raise
            if found.lifecycle_stage != "active":
                raise InputError(f"name: the experiment {name} was deleted in MLflow. Restore it, or use another name.")
            return str(found.experiment_id)

        return self.with_retry(find_or_make)

    def find_sweep(self, job_name: str | None, sweep_id: str | None) -> Run:
        """Returns the sweep with that id, or else the job's latest, or else the latest of all."""
        if sweep_id:
            found, wanted = self.sweep_by_id(sweep_id), sweep_id
        else:
            found = self.with_retry(lambda: next(self.sweeps(job_name=job_name), None))
            wanted = f"of a job named {job_name}" if job_name else ""
        if found is None:
            raise InputError(f"There is no sweep {wanted} in {self.uri}.")
        return found

    def sweep_by_id(self, sweep_id: str) -> Run | None:
        """Returns the sweep with that id, or None if the store has none."""
        if not _RUN_ID.fullmatch(sweep_id):
            return None
        return self.with_retry(lambda: next(self.sweeps(f"attributes.run_id = '{sweep_id}'"), None))

    def named_sweep(self, reference: str | None) -> Run:
        """Returns the sweep for a `reference` that is an id or a job's name. With None, it returns the latest."""
        is_id = _RUN_ID.fullmatch(reference or "")
        return self.find_sweep(None, reference) if is_id else self.find_sweep(reference, None)

    def find_run(self, run_id: str) -> Run:
        """Returns the run with that id, or raises `InputError`."""

        def get() -> Run:
            try:
                return self.client.get_run(run_id)
            except MlflowException as error:
                if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                    raise InputError(f"There is no run {run_id} in {self.uri}.") from None
                raise

        return self.with_retry(get)

    def sweeps(self, query: str | None = None, job_name: str | None = None) -> Iterator[Run]:
        """Returns the parent runs that match the MLflow filter `query`, of one job or of all, latest first."""
        if job_name:
            experiments = [found] if (found := self.client.get_experiment_by_name(job_name)) else []
        else:
            experiments = list(self.client.search_experiments(max_results=5000))
        query = f"tags.`{KIND_TAG}` = 'sweep'" + (f" and {query}" if query else "")
        return self._search([experiment.experiment_id for experiment in experiments], query)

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
        is_ours = with_outbox and sweep.data.tags.get(HOME_TAG) == self.home_id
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
            if not any(file.path == name for file in self.client.list_artifacts(run.info.run_id)):
                return None
            with tempfile.TemporaryDirectory() as folder:
                return Path(self.client.download_artifacts(run.info.run_id, name, folder)).read_bytes()

        return self.with_retry(download)

    def _search(self, experiment_ids: list[str], query: str) -> Iterator[Run]:
        """Yields the runs that match `query`, from all pages of the search."""
        token = None
        while experiment_ids:
            page = self.client.search_runs(experiment_ids, query, max_results=1000, page_token=token)
            yield from page
            if not (token := page.token):
                return
