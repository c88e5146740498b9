"""What a sweep writes to MLflow: a parent run, and a child run for each trial."""

import hashlib
import json
import math
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from mlflow.entities import Run

from raydp.errors import InputError
from raydp.events import Evaluated, Progress
from raydp.records import Caveat, Status, Trial, TrialRecord
from raydp.tracking.courier import MODEL_FOLDER, Courier
from raydp.tracking.location import runs_link
from raydp.tracking.outbox import SWEEP, Outbox, Point, Taken, Update
from raydp.tracking.recovery import SILENT_SECONDS, driven_elsewhere
from raydp.tracking.store import (
    FORMAT,
    HEARTBEAT_TAG,
    HOME_TAG,
    KIND_TAG,
    RECORD_FILE,
    WEIGHTS_FILE,
    Store,
    encode_record,
)

MAX_TEXT = 5000  # MLflow cuts longer params and refuses longer tags; the job's and the trial's files have it all
_RUN_STATUS: dict[Status, str] = {"failed": "FAILED", "interrupted": "KILLED", "skipped": "KILLED"}


class SweepLog:
    """Writing never waits for MLflow."""

    def __init__(self, store: Store, sweep: Run, outbox: Outbox, tell: Callable[[str], None]) -> None:
        self.sweep_id: str = sweep.info.run_id
        self.link = runs_link(store.uri, sweep.info.experiment_id, self.sweep_id)
        self._outbox, self._tell = outbox, tell
        self._courier = Courier(store, outbox, tell)

    @classmethod
    def begin(cls, store: Store, job_name: str, tell: Callable[[str], None]) -> "SweepLog":
        experiment_id = store.experiment(job_name)
        name = f"{job_name} {time.strftime('%Y-%m-%d %H:%M:%S')}"
        # Until its outbox is locked it is no sweep, or another command might take it for an orphan.
        sweep = store.patiently(lambda: store.client.create_run(experiment_id, run_name=name))
        log = cls(store, sweep, Outbox(sweep.info.run_id), tell)
        log._claim(store)
        return log

    @classmethod
    def reopen(cls, store: Store, sweep: Run, tell: Callable[[str], None]) -> "SweepLog":
        sweep_id = sweep.info.run_id
        if driven_elsewhere(store, sweep):
            raise InputError(
                f"--resume: sweep {sweep_id} is being run from another machine. "
                f"If that driver is gone, try again {SILENT_SECONDS} s after it stopped."
            )
        try:
            log = cls(store, sweep, Outbox(sweep_id), tell)
        except Taken:
            raise InputError(f"--resume: sweep {sweep_id} is being run by another process.") from None
        log._claim(store)
        return log

    def _claim(self, store: Store) -> None:
        tags = {
            HOME_TAG: store.home_id,
            HEARTBEAT_TAG: str(int(time.time())),
            "raydp.format": str(FORMAT),
            KIND_TAG: "sweep",
        }
        self._outbox.put(Update(SWEEP, tags=tags, status="RUNNING"))
        delivered = self._courier.drain(patience=60)
        if (
            not delivered
            or store.patiently(lambda: store.client.get_run(self.sweep_id)).data.tags[HOME_TAG] != store.home_id
        ):
            self.close(limit=0)
            raise InputError(f"Sweep {self.sweep_id} could not be claimed in {store.uri}. Try again.")

    def run_id(self, key: str) -> str | None:
        """None while the store has not taken the trial's first update."""
        return self._courier.run_ids.get(key)

    def describe(self, tags: Mapping[str, str], files: Mapping[str, bytes]) -> None:
        self._outbox.put(Update(SWEEP, tags=_texts(tags)), files)

    def trial_began(self, trial: Trial, tags: Mapping[str, str]) -> None:
        params = _texts({_safe_name(name): value for name, value in trial.settings.params().items()})
        self._outbox.put(Update(trial.key, trial.name, params, _texts({**tags, "status": "running"}), status="RUNNING"))

    def trial_progressed(self, trial: Trial, event: Progress | Evaluated) -> None:
        points: list[Point]
        if isinstance(event, Evaluated):
            points = [(name, value, event.step) for name, value in event.metrics.items()]
        else:
            losses = enumerate(event.losses, event.first_step)
            points = [("train_loss", loss, step) for step, loss in losses if loss is not None]
            if trial.settings.schedule != "constant" or trial.settings.warmup_epochs:
                points += [("learning_rate", rate, step) for step, rate in enumerate(event.rates, event.first_step)]
        if points:
            self._outbox.put(Update(trial.key, trial.name, points=points))

    def trial_ended(self, record: TrialRecord, weights: bytes = b"") -> None:
        tags: dict[str, Any] = {
            "status": record.status,
            "reason": record.reason or "",
            "caveats": ",".join(record.caveats),
        }
        tags |= {caveat: "true" if caveat in record.caveats else "" for caveat in get_args(Caveat)}
        tags |= {f"version.{package}": version for package, version in record.versions.items()}
        if record.seats:
            tags |= {"hardware": ", ".join(record.hardware), "hosts": ",".join(seat.host for seat in record.seats)}
        if record.started:
            tags |= {
                name: getattr(record.started, name) for name in ("threads", "data_path", "channels_last", "parameters")
            }
        figures = {name: value for name, value in record.metrics().items() if name not in record.scores}
        # Or the runs table would show the score from before it blew up.
        stale = record.evaluations[-1].metrics if record.evaluations and record.status == "diverged" else {}
        points = [(name, math.nan, record.steps + 1) for name in stale]
        status = _RUN_STATUS.get(record.status, "FINISHED")
        files = ({WEIGHTS_FILE: weights} if weights else {}) | {RECORD_FILE: encode_record(record)}
        self._outbox.put(Update(record.trial.key, record.trial.name, {}, _texts(tags), points, figures, status), files)

    def add_scaling(
        self, key: str, figures: Mapping[str, float], interval: Sequence[float], baselines: Sequence[str]
    ) -> None:
        tags = {"scaling_efficiency_interval": ",".join(f"{end:.4f}" for end in interval)}
        self._outbox.put(Update(key, tags=tags, figures=dict(figures), links={"baseline_run_ids": list(baselines)}))

    def name_best(self, trial: Trial) -> None:
        self._outbox.put(Update(SWEEP, tags={"best_trial": trial.name}, links={"best_run_id": [trial.key]}))

    def add_model(self, key: str, pickled: bytes, torch_version: str) -> None:
        """As a pickle, which unlike an exported graph takes any batch size, any nesting and any control flow."""
        import cloudpickle
        import mlflow.pytorch

        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary) / MODEL_FOLDER
            requirements = [f"torch=={torch_version.partition('+')[0]}", f"cloudpickle=={cloudpickle.__version__}"]
            requirements += ["torchvision"] if b"torchvision" in pickled else []
            model = cloudpickle.loads(pickled)
            mlflow.pytorch.save_model(model, folder, serialization_format="pickle", pip_requirements=requirements)
            files = {
                str(path.relative_to(temporary)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
            }
        self._outbox.put(Update(key), files)

    def end(self, status: str) -> None:
        self._outbox.put(Update(SWEEP, status=status))

    def close(self, limit: float = float("inf")) -> None:
        if not self._courier.drain(patience=30, limit=limit):
            self._tell(f"Some records wait in {self._outbox.folder}. The next raydp command delivers them.")
        self._courier.close()
        self._outbox.close()


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}
    return {name: text if len(text) <= MAX_TEXT else text[: MAX_TEXT - 1] + "…" for name, text in texts.items()}


def _safe_name(name: str) -> str:
    """MLflow takes few characters in a name. Different names stay different."""
    safe = re.sub(r"[^\w. -]", "_", name)[:200]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
