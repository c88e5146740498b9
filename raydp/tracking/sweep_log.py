"""Writes a sweep to MLflow, as a parent run with a child run for each trial."""

import functools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

from mlflow.entities import Run, RunTag
from mlflow.exceptions import MlflowException

from raydp.core.errors import InputError, StorageError
from raydp.core.events import Evaluated, Event, Logged, Progress, TrialFinished, TrialStarted
from raydp.core.formats import VERSIONS, encode
from raydp.core.messages import logger
from raydp.core.plan import Listener
from raydp.core.records import RESULTS, WEIGHTS_FILE, Caveat, Status, Trial, TrialRecord
from raydp.core.run_update import SWEEP, MetricPoint, Update
from raydp.core.settings import OPTIMIZER_SETTINGS, SCHEDULE_SETTINGS
from raydp.tracking.blow_up import BlowUpFilter
from raydp.tracking.experiments import chosen_experiment
from raydp.tracking.links import runs_view
from raydp.tracking.model_files import model_files
from raydp.tracking.names import safe_name, texts
from raydp.tracking.outbox import Outbox, OutboxLocked
from raydp.tracking.ownership import HOST_TAG, OWNER_TAG, SILENT_SECONDS, USER_TAG, owner_of
from raydp.tracking.refusals import FORBIDDEN, http_status
from raydp.tracking.script_logs import beside_our_own
from raydp.tracking.store import FORMAT_TAG, JOB_TAG, KIND_TAG, RECORD_FILE, Store
from raydp.tracking.uploader import Uploader
from raydp.tracking.writer import MODEL_FOLDER

MODEL_TAG = "model_weights"  # names the file whose weights the run's logged model has
_RUN_STATUS: dict[Status, str] = {"failed": "FAILED", "interrupted": "KILLED", "skipped": "KILLED"}


class SweepLog(Listener):
    """Records a sweep in MLflow. Once the trials have begun it only writes to the outbox, and so never waits."""

    def __init__(self, store: Store, sweep: Run, outbox: Outbox) -> None:
        self.sweep_id: str = sweep.info.run_id
        self.as_opened = sweep
        self.store, self._outbox = store, outbox
        self._status_before: str | None = sweep.info.status if sweep.info.status != "RUNNING" else None
        self._uploader = Uploader(store, outbox, heartbeat=True)
        self._filters: dict[str, BlowUpFilter] = {}  # by the key of each running trial
        self._judged_by: dict[str, tuple[str, ...]] = {}
        self._scheduled: set[str] = set()  # the trials whose workload has its own scheduler

    @classmethod
    def begin(cls, store: Store, job_name: str) -> "SweepLog":
        """Creates the parent run of a new sweep, and returns its log."""
        experiment = chosen_experiment(store, job_name)
        name = f"{job_name} {time.strftime('%Y-%m-%d %H:%M:%S')}"
        tags = {KIND_TAG: "sweep", FORMAT_TAG: str(VERSIONS[TrialRecord]), **store.me.claim()}
        tags |= dict.fromkeys((USER_TAG, OWNER_TAG), store.me.user)
        tags |= {JOB_TAG: safe_name(job_name)} if experiment.name != job_name else {}
        with store.lock:  # or another command might find it with no driver, and close it
            sweep = store.with_retry(lambda: store.client.create_run(experiment.experiment_id, None, tags, name))
            return cls(store, sweep, Outbox(sweep.info.run_id))

    @classmethod
    def reopen(cls, store: Store, sweep_id: str) -> "SweepLog":
        """Claims the sweep with that id, unless another driver is running it."""
        try:
            outbox = Outbox(sweep_id)
        except OutboxLocked:
            raise InputError(f"--resume: sweep {sweep_id} is being run by another process.") from None

        def claim() -> Run:
            sweep = store.client.get_run(sweep_id)
            if store.me.is_driven_elsewhere(sweep):
                raise InputError(
                    f"--resume: sweep {sweep_id} is being run from another machine or another RAYDP_HOME, on "
                    f"{sweep.data.tags.get(HOST_TAG, 'an unknown host')}. "
                    f"If that driver is gone, try again {SILENT_SECONDS} s after it stopped."
                )
            try:
                store.client.log_batch(sweep_id, tags=[RunTag(*tag) for tag in store.me.claim().items()])
            except MlflowException as error:
                if http_status(error) != FORBIDDEN:
                    raise
                raise InputError(
                    f"--resume: {store.me.user} may not write to sweep {sweep_id}, which {owner_of(sweep)} started. "
                    "Ask for the right to edit its experiment, or leave out --resume."
                ) from None
            store.client.update_run(sweep_id, "RUNNING")
            return sweep

        try:
            return cls(store, store.with_retry(claim), outbox)
        except BaseException:
            outbox.close()
            raise

    def describe(
        self, tags: Mapping[str, str], files: Mapping[str, str], axes: Sequence[str], metrics: Iterable[str]
    ) -> None:
        """Stores the sweep's tags, its files and its table of trials.

        This is the last call that waits for MLflow. It proves that artifacts can be stored, and that no other driver
        has claimed the sweep.
        """
        client = self.store.client
        if not self.store.me.has_claim(self.store.find_run(self.sweep_id)):
            self._uploader.lost_ownership = True
        self._check_ownership()
        for name, text in files.items():
            self.store.with_retry(functools.partial(client.log_text, self.sweep_id, text, name))
        view = runs_view(self.sweep_id, map(safe_name, axes[:12]), metrics)
        self.store.with_retry(lambda: client.set_experiment_tag(self.as_opened.info.experiment_id, *view))
        self._outbox.put(Update(run=SWEEP, tags=texts(tags)))

    def _check_ownership(self) -> None:
        if self._uploader.lost_ownership:
            raise StorageError(f"Sweep {self.sweep_id} has been resumed from another machine, so this driver stops.")

    def is_delivered(self, key: str) -> bool:
        """Returns whether the updates for the trial with that key have left the outbox."""
        return self._outbox.is_delivered(key)

    def run_id(self, key: str) -> str | None:
        """Returns the id of a trial's run, or None while the store has not accepted the trial's first update."""
        return self._uploader.run_ids.get(key)

    def on_start(self, trial: Trial, tags: Mapping[str, str]) -> None:
        """Opens the trial's run, with its settings as params.

        A param cannot be changed, so those of the optimizer and the schedule wait until it is known which ones run.
        """
        later = (*OPTIMIZER_SETTINGS, "schedule")
        params = _params({name: each for name, each in trial.settings.params().items() if name not in later})
        tags = texts({**tags, "status": "running", "timing": "true" if trial.timing else ""})
        self._outbox.put(Update(run=trial.key, name=trial.name, params=params, tags=tags, status="RUNNING"))

    def on_events(self, trial: Trial, *events: Event) -> None:
        """Logs the losses, learning rates, scores and weights in the events."""
        self._check_ownership()
        points: list[MetricPoint] = []
        for event in events:
            if isinstance(event, Evaluated):
                points += [(name, value, event.step) for name, value in event.metrics.items()]
            elif isinstance(event, Progress):
                losses = enumerate(event.losses, event.first_step)
                if "train_loss" not in self._judged_by.get(trial.key, ()):  # or the name is the printed metric's
                    points += [("train_loss", loss, step) for step, loss in losses if loss is not None]
                if trial.settings.changed(SCHEDULE_SETTINGS) or trial.settings.command or trial.key in self._scheduled:
                    rates = enumerate(event.learning_rates, event.first_step)
                    points += [("learning_rate", rate, step) for step, rate in rates if not math.isnan(rate)]
            elif isinstance(event, Logged):
                self._outbox.put(beside_our_own(event, trial, self._judged_by.get(trial.key, ())))
                self._outbox.put_files(trial.key, event.files)
            elif isinstance(event, TrialStarted):
                self._judged_by[trial.key] = event.metrics
                self._scheduled |= {trial.key} if "schedule" in event.own_settings else set()
                params = _params(trial.settings.params() | event.own_settings)
                self._outbox.put(Update(run=trial.key, name=trial.name, params=params))
            elif isinstance(event, TrialFinished) and event.weights:
                self._outbox.put_files(trial.key, {WEIGHTS_FILE: event.weights, **event.files})
        if points := self._filters.setdefault(trial.key, BlowUpFilter()).passed(points):
            self._outbox.put(Update(run=trial.key, name=trial.name, points=points))

    def on_end(self, record: TrialRecord) -> None:
        """Closes the trial's run, with its final metrics, its tags and its record."""
        tags: dict[str, Any] = {"status": record.status, "reason": record.reason or ""}
        tags |= {caveat: "true" if caveat in record.caveats else "" for caveat in get_args(Caveat)}
        tags |= {"caveats": ",".join(record.caveats)} | {f"version.{name}": v for name, v in record.versions.items()}
        if record.ranks:
            tags |= {"hardware": ", ".join(record.hardware), "hosts": ",".join(rank.host for rank in record.ranks)}
        tags["nccl_network"] = record.network.name if record.network else ""
        if started := record.started:
            tags |= {"threads": started.threads, "data_feed": started.data_feed}
            tags |= {"channels_last": started.channels_last, "parameters": started.parameters}
        # The runs table shows a metric's last value, which must not be the score from before a trial diverged.
        stale = record.evaluations[-1].metrics if record.evaluations and record.status == "diverged" else {}
        held = self._filters.pop(record.trial.key, BlowUpFilter()).rest(diverged=record.status == "diverged")
        update = Update(
            run=record.trial.key,
            name=record.trial.name,
            params=_params(record.params()) if record.started else {},
            tags=texts({name: value for name, value in tags.items() if value is not None}),
            points=[*held, *((name, math.nan, record.steps + 1) for name in stale)],
            metrics=record.metrics() if record.status in RESULTS else {},  # a resume could not delete them
            status=_RUN_STATUS.get(record.status, "FINISHED"),
        )
        self._outbox.put(update)
        self._outbox.put_files(record.trial.key, {RECORD_FILE: encode(record)})

    def put(self, updates: Iterable[Update]) -> None:
        """Queues `updates` for delivery."""
        for update in updates:
            self._outbox.put(update)

    def add_files(self, files: Mapping[str, bytes]) -> None:
        """Queues `files` as artifacts of the sweep's run."""
        self._outbox.put_files(SWEEP, files)

    def stored_file(self, key: str, name: str) -> bytes | None:
        """Returns a file of a trial whose updates have been delivered, or None if its run has no such file."""
        return self.store.artifact(self._stored_run(key), name)

    def has_model(self, key: str, weights_file: str) -> bool:
        """Returns whether the store has a model for the trial, with the weights of that file."""
        run = self._stored_run(key)
        logged = (run.outputs and run.outputs.model_outputs) or self.store.artifact(run, f"{MODEL_FOLDER}/MLmodel")
        return bool(logged) and run.data.tags.get(MODEL_TAG, WEIGHTS_FILE) == weights_file

    def _stored_run(self, key: str) -> Run:
        run_id = (
            self.run_id(key) or self.store.trial_runs(self.as_opened.info.experiment_id, self.sweep_id)[key].info.run_id
        )
        run: Run = self.store.with_retry(lambda: self.store.client.get_run(run_id))
        return run

    def add_model(self, key: str, saved: bytes, versions: Mapping[str, str], weights_file: str) -> None:
        """Queues a trial's model as an MLflow model, in place of any that it has."""
        files = {f"{MODEL_FOLDER}/{name}": content for name, content in model_files(saved, versions).items()}
        self._outbox.put(Update(run=key, tags={MODEL_TAG: weights_file}), files)

    def end(self, status: str | None) -> None:
        """Queues the sweep's final status. With None, a resumed sweep gets back the status that it had before."""
        self._uploader.heartbeat = False
        self._outbox.put(Update(run=SWEEP, status=status or self._status_before or "FAILED"))

    def deliver(self, limit: float = math.inf) -> bool:
        """Waits up to `limit` seconds for MLflow to accept all the updates, and returns whether it has."""
        return self._uploader.drain(retry_seconds=30, limit=limit)

    def close(self, limit: float = math.inf) -> None:
        """Delivers what it can in `limit` seconds, warns of the rest, and stops the uploader."""
        if not self.deliver(limit):
            remedy = "The next `raydp sweep` or `raydp ui` delivers them."
            logger.warning(f"Some records wait in {self._outbox.folder}. {remedy}")
        self._uploader.close(timeout=0.3 if self._outbox.waiting() or limit < math.inf else 5.0)


def _params(values: Mapping[str, Any]) -> dict[str, str]:
    return texts({safe_name(name): value for name, value in values.items()})
