"""Delivers a sweep's outbox to MLflow in the background, each update exactly once however often it is tried."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from raydp.secrets import without_passwords
from raydp.tracking.outbox import SWEEP, Letter, Outbox, Update
from raydp.tracking.store import HEARTBEAT_TAG, PARENT_TAG, TRIAL_TAG, Store

ROUND_SECONDS = 5.0  # fewer, larger writes take less CPU from replicas on the driver's node
RETRY_SECONDS = 1.0
HEARTBEAT_SECONDS = 30.0
MAX_LINKS = 150  # as many ids as a tag holds
MODEL_FOLDER = "model"
_NEVER_ACCEPTED = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST", "INVALID_STATE")


@dataclass
class _Run:
    """What the store is known to hold."""

    id: str
    params: set[str] = field(default_factory=set)
    tags: set[str] = field(default_factory=set)
    last: dict[str, tuple[int, float]] = field(default_factory=dict)  # each metric's highest step, and its value


class Courier:
    def __init__(self, store: Store, outbox: Outbox, tell: Callable[[str], None]) -> None:
        self._store, self._client, self._outbox, self._tell = store, store.client, outbox, tell
        self.run_ids: dict[str, str] = {SWEEP: outbox.sweep_id}
        self._runs: dict[str, _Run] = {}
        self._experiment_id: str | None = None  # None until the store has been asked which runs exist
        self._wake = threading.Event()
        self._closed = self._failing = False
        self._delivered_at = self._heartbeat_at = time.monotonic()
        self._thread = threading.Thread(target=self._work, name="raydp-courier", daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        self._wake.set()

    def drain(self, patience: float, limit: float = math.inf) -> bool:
        """Waits until the outbox is empty, the store has failed for `patience` seconds, or `limit` has passed."""
        began = time.monotonic()
        while self._outbox.waiting():
            self._wake.set()
            now = time.monotonic()
            stalled = now - max(began, self._delivered_at)
            if now - began > limit or stalled > (patience if self._failing else 10 * patience):
                return False
            time.sleep(0.02)
        return True

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(0.2)

    def _work(self) -> None:
        while not self._closed:
            try:
                self._deliver_all()
                if self._failing:
                    self._tell("MLflow answers again.")
                self._failing = False
            except Exception as error:  # whatever it is, training goes on and the updates stay on disk
                if not self._failing and not self._closed:
                    self._tell(f"MLflow is not taking updates, so they wait in {self._outbox.folder}: {_brief(error)}")
                self._failing = True
                self._experiment_id, self._runs = None, {}  # a call that failed may still have been applied
                time.sleep(RETRY_SECONDS)
            self._wake.wait(ROUND_SECONDS)
            self._wake.clear()

    def _deliver_all(self) -> None:
        while letters := self._outbox.letters():
            if self._experiment_id is None:
                experiment_id = self._client.get_run(self._outbox.sweep_id).info.experiment_id
                children = self._store.trial_runs(experiment_id, self._outbox.sweep_id)
                self.run_ids |= {key: run.info.run_id for key, run in children.items()}
                self._experiment_id = experiment_id
            by_run: dict[str, list[Letter]] = {}
            for letter in letters:
                by_run.setdefault(letter.update.run, []).append(letter)
            for key in [key for key in by_run if key not in self.run_ids]:
                self._create(by_run[key][0].update)
            for run in sorted(by_run, key=lambda run: run == SWEEP):  # the sweep ends after its trials
                if self._closed:
                    return
                self._deliver(by_run[run])
        if time.monotonic() - self._heartbeat_at > HEARTBEAT_SECONDS:
            self._client.set_tag(self._outbox.sweep_id, HEARTBEAT_TAG, str(int(time.time())))
            self._heartbeat_at = time.monotonic()

    def _deliver(self, letters: list[Letter]) -> None:
        try:
            self._apply(letters)
        except MlflowException as error:
            if error.error_code not in _NEVER_ACCEPTED:
                raise
            self._runs.pop(letters[0].update.run, None)
            if len(letters) == 1:
                self._tell(f"MLflow refused an update, now in {self._outbox.set_aside(letters[0])}: {_brief(error)}")
            else:
                for letter in letters:
                    self._deliver([letter])
        else:
            for letter in letters:
                self._outbox.remove(letter)
        self._delivered_at = time.monotonic()

    def _apply(self, letters: Sequence[Letter]) -> None:
        updates = [letter.update for letter in letters]
        run = self._run(updates[0].run)
        params = {key: value for update in updates for key, value in update.params.items() if key not in run.params}
        tags = {key: value for update in updates for key, value in update.tags.items()}
        for update in updates:
            tags |= {
                tag: ",".join(filter(None, map(self.run_ids.get, keys[:MAX_LINKS])))
                for tag, keys in update.links.items()
            }
        for key in [key for key, value in tags.items() if not value]:
            del tags[key]
            if key in run.tags:
                self._client.delete_tag(run.id, key)
                run.tags.remove(key)
        metrics = [metric for update in updates for metric in _new_metrics(run, update)]
        if metrics or params or tags:
            # The client cuts this into the batches that a server takes.
            self._client.log_batch(
                run.id,
                metrics,
                list(itertools.starmap(Param, params.items())),
                list(itertools.starmap(RunTag, tags.items())),
            )
        run.params |= params.keys()
        run.tags |= tags.keys()
        for letter in letters:
            if (letter.files / MODEL_FOLDER).is_dir():
                self._log_model(run.id, letter.files / MODEL_FOLDER)
            elif letter.files.is_dir():
                self._client.log_artifacts(run.id, str(letter.files))
        last = next((update for update in reversed(updates) if update.status), None)
        if last and last.status == "RUNNING":
            self._client.update_run(run.id, last.status)
        elif last:
            self._client.set_terminated(run.id, last.status, last.time_ms)

    def _create(self, first: Update) -> None:
        tags = {PARENT_TAG: self._outbox.sweep_id, TRIAL_TAG: first.run}
        run_id = self._client.create_run(str(self._experiment_id), first.time_ms, tags, first.name).info.run_id
        self.run_ids[first.run], self._runs[first.run] = run_id, _Run(run_id)

    def _run(self, key: str) -> _Run:
        if key not in self._runs:
            data = self._client.get_run(self.run_ids[key]).data
            run = _Run(self.run_ids[key], set(data.params), set(data.tags))
            for name in data.metrics:
                run.last[name] = max((each.step, each.value) for each in self._client.get_metric_history(run.id, name))
            self._runs[key] = run
        return self._runs[key]

    def _log_model(self, run_id: str, folder: Path) -> None:
        experiment_id = str(self._experiment_id)
        earlier = self._client.search_logged_models([experiment_id], f"source_run_id = '{run_id}'")
        model = earlier[0] if earlier else self._client.create_logged_model(experiment_id, MODEL_FOLDER, run_id)
        self._client.log_model_artifacts(model.model_id, str(folder))
        self._client.finalize_logged_model(model.model_id, "READY")
        outputs = self._client.get_run(run_id).outputs
        if not (outputs and outputs.model_outputs):
            self._client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])


def _new_metrics(run: _Run, update: Update) -> list[Metric]:
    """MLflow would store a step twice, and infinity as the largest float."""
    metrics = []

    def add(name: str, value: float, step: int) -> None:
        run.last[name] = step, value
        metrics.append(Metric(name, value if math.isfinite(value) else math.nan, update.time_ms, step))

    for name, value, step in update.points:
        if name not in run.last or step > run.last[name][0]:
            add(name, value, step)
    for name, value in update.figures.items():
        if math.isfinite(value) and (name not in run.last or value != run.last[name][1]):
            add(name, value, run.last[name][0] + 1 if name in run.last else 0)
    return metrics


def _brief(error: Exception) -> str:
    return without_passwords(str(error).strip().partition("\n")[0])[:200]
