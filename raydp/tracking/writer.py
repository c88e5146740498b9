"""Applies updates to a sweep's runs in MLflow. Applying an update twice is the same as applying it once."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlflow.entities import LoggedModelOutput, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from raydp.core.run_update import SWEEP, Update
from raydp.tracking.outbox import OutboxEntry
from raydp.tracking.ownership import USER_TAG
from raydp.tracking.refusals import http_status, is_final
from raydp.tracking.store import PARENT_TAG, TRIAL_TAG, Store

MAX_LINKS = 150  # as many ids as a tag holds
MODEL_FOLDER = "model"


@dataclass
class _RunState:
    """What the store already holds for a run."""

    params: set[str] = field(default_factory=set)
    tags: set[str] = field(default_factory=set)
    last: dict[str, tuple[int, float]] = field(default_factory=dict)  # each metric's highest step, and its value


class Writer:
    """Writes one sweep's updates. It adds the id of each trial's run to `run_ids`, under the trial's key."""

    def __init__(self, store: Store, sweep: Run, run_ids: dict[str, str]) -> None:
        self._store, self._client = store, store.client
        self._experiment_id, self._sweep_id = sweep.info.experiment_id, sweep.info.run_id
        self._run_ids = run_ids
        self._run_ids |= {key: run.info.run_id for key, run in self._trial_runs().items()}
        self._states: dict[str, _RunState] = {}

    def create_runs(self, updates: Iterable[Update]) -> None:
        """Creates a child run for each update whose trial has none yet."""
        for update in (update for update in updates if update.run not in self._run_ids):
            tags = {PARENT_TAG: self._sweep_id, TRIAL_TAG: update.run, USER_TAG: self._store.me.user}
            run = self._client.create_run(self._experiment_id, update.time_ms, tags, update.name)
            self._run_ids[update.run], self._states[update.run] = run.info.run_id, _RunState()

    def apply(self, entries: Sequence[OutboxEntry]) -> None:
        """Applies `entries`, which are all for one run. When the sweep ends, its open trials are closed too."""
        updates = [entry.update for entry in entries]
        key = updates[0].run
        run_id = self._run_ids[key]
        stored = self._states.pop(key, None) or self._read(run_id)  # forgotten if a call below fails
        self._log(run_id, stored, updates)
        for entry in entries:
            if (entry.files / MODEL_FOLDER).is_dir():
                self._log_model(run_id, entry.files / MODEL_FOLDER)
            elif entry.files.is_dir():
                self._client.log_artifacts(run_id, str(entry.files))
        last = next((update for update in reversed(updates) if update.status), None)
        if last and last.status == "RUNNING":
            self._client.update_run(run_id, last.status)
        elif last:
            for run in self._trial_runs().values() if key == SWEEP else ():
                if run.info.status == "RUNNING":  # its driver could not say how it ended
                    self._client.set_tag(run.info.run_id, "status", "interrupted")
                    self._client.set_terminated(run.info.run_id, "KILLED", last.time_ms)
            self._client.set_terminated(run_id, last.status, last.time_ms)
        self._states[key] = stored

    def only_adds_files(self, entry: OutboxEntry) -> bool:
        """Returns whether an entry has nothing but files that its run lacks, so that it can overwrite nothing."""
        update, run_id = entry.update, self._run_ids.get(entry.update.run)
        if not (run_id and entry.files.is_dir() and update == Update(run=update.run, time_ms=update.time_ms)):
            return False
        return not any((entry.files / file.path).exists() for file in self._client.list_artifacts(run_id))

    def _trial_runs(self) -> dict[str, Run]:
        return self._store.trial_runs(self._experiment_id, self._sweep_id)

    def _read(self, run_id: str) -> _RunState:
        data = self._client.get_run(run_id).data
        histories = {name: self._client.get_metric_history(run_id, name) for name in data.metrics}
        last = {name: max((each.step, each.value) for each in history) for name, history in histories.items()}
        return _RunState(params=set(data.params), tags=set(data.tags), last=last)

    def _log(self, run_id: str, stored: _RunState, updates: list[Update]) -> None:
        """Logs the params, tags and metrics of `updates` in one batch, and deletes the tags that became empty."""
        params = {name: value for each in updates for name, value in each.params.items() if name not in stored.params}
        tags: dict[str, str] = {}
        for update in updates:
            tags |= update.tags
            for tag, keys in update.links.items():
                tags[tag] = ",".join(filter(None, map(self._run_ids.get, keys[:MAX_LINKS])))
        for name in [name for name, value in tags.items() if not value]:
            del tags[name]
            if name in stored.tags:
                self._client.delete_tag(run_id, name)
                stored.tags.remove(name)
        metrics = [each for update in updates for each in _new_metrics(stored, update)]
        if metrics or params or tags:  # the client cuts this into the batches that a server takes
            new_params, new_tags = [Param(*item) for item in params.items()], [RunTag(*item) for item in tags.items()]
            self._client.log_batch(run_id, metrics, new_params, new_tags)
        stored.params |= params.keys()
        stored.tags |= tags.keys()

    def _log_model(self, run_id: str, folder: Path) -> None:
        """Logs the model in `folder` as the run's output, reusing what an interrupted attempt created."""
        try:
            found = self._client.search_logged_models([self._experiment_id], f"source_run_id = '{run_id}'")
            model = found[0] if found else self._client.create_logged_model(self._experiment_id, MODEL_FOLDER, run_id)
        except MlflowException as error:
            if http_status(error) not in (404, 405):
                raise
            # MLflow 2 and Azure have no logged models. `runs:/ID/model` finds the run's own files as well.
            self._client.log_artifacts(run_id, str(folder), MODEL_FOLDER)
            return
        try:
            self._client.log_model_artifacts(model.model_id, str(folder))
        except Exception as error:
            if is_final(error):
                self._client.finalize_logged_model(model.model_id, "FAILED")
            raise
        self._client.finalize_logged_model(model.model_id, "READY")
        outputs = self._client.get_run(run_id).outputs
        if not (outputs and outputs.model_outputs):
            self._client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])


def metric(name: str, value: float, step: int, time_ms: int) -> Metric:
    """Returns an MLflow metric. Infinity becomes NaN, as MLflow would store it as the largest float."""
    return Metric(key=name, value=value if math.isfinite(value) else math.nan, timestamp=time_ms, step=step)


def _new_metrics(stored: _RunState, update: Update) -> list[Metric]:
    """Returns the update's metrics that the store lacks, and adds them to `stored`. MLflow would keep duplicates."""
    metrics = []

    def add(name: str, value: float, step: int) -> None:
        stored.last[name] = step, value
        metrics.append(metric(name, value, step, update.time_ms))

    for name, value, step in update.points:
        if name not in stored.last or step > stored.last[name][0]:
            add(name, value, step)
    for name, value in update.metrics.items():
        if math.isfinite(value) and (name not in stored.last or value != stored.last[name][1]):
            add(name, value, stored.last[name][0] + 1 if name in stored.last else 0)
    for name in update.withdrawn:
        if name in stored.last and math.isfinite(stored.last[name][1]):
            add(name, math.nan, stored.last[name][0] + 1)
    return metrics
