"""Delivers a sweep's outbox to MLflow in the background, for as long as the sweep is this machine's."""

import math
import threading
import time

from mlflow.exceptions import MlflowException

from raydp.core.messages import logger
from raydp.core.run_update import SWEEP
from raydp.core.secrets import without_passwords
from raydp.tracking.outbox import Outbox, OutboxEntry
from raydp.tracking.store import HEARTBEAT_TAG, HOME_TAG, Store
from raydp.tracking.writer import Writer

ROUND_SECONDS = 5.0  # fewer, larger writes take less CPU from replicas on the driver's node
RETRY_SECONDS = 1.0
HEARTBEAT_SECONDS = 30.0
BATCH = 500
_NEVER_ACCEPTED = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST", "INVALID_STATE")


class Uploader:
    """Takes over `outbox`, and closes it once nothing more can be written. `driving` sends heartbeats too."""

    def __init__(self, store: Store, outbox: Outbox, driving: bool = False) -> None:
        self._store, self._outbox, self.driving = store, outbox, driving
        self.run_ids: dict[str, str] = {SWEEP: outbox.sweep_id}
        self.lost_ownership = False  # another machine has resumed the sweep
        self._writer: Writer | None = None
        self._wake = threading.Event()
        self._closed = self._failing = False
        self._delivered_at = self._checked_at = time.monotonic()
        self._thread = threading.Thread(target=self._work, name="raydp-courier", daemon=True)
        self._thread.start()

    def drain(self, patience: float, limit: float = math.inf) -> bool:
        """Waits until the outbox is empty, the store has failed for `patience` seconds, or `limit` has passed."""
        began = time.monotonic()
        while self._outbox.waiting():
            self._wake.set()
            now = time.monotonic()
            stalled = now - max(began, self._delivered_at)
            if now - began > limit or stalled > (patience if self._failing else 300):  # one upload may take long
                return False
            time.sleep(0.02)
        return True

    def close(self, patience: float = 60.0) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(patience)

    def _work(self) -> None:
        while not self._closed:
            self._wake.clear()
            try:
                self._round()
                if self._failing:
                    logger.warning("MLflow takes updates again.")
                self._failing = False
            except Exception as error:  # whatever it is, training goes on and the updates stay on disk
                if not self._failing and not self._closed:
                    logger.warning(
                        f"MLflow is not taking updates, so they wait in {self._outbox.folder}: {_summary(error)}"
                    )
                self._failing, self._writer = True, None  # a call that failed may still have been applied
                for _ in range(10):
                    time.sleep(0 if self._closed else RETRY_SECONDS / 10)
            if not self._closed:
                self._wake.wait(ROUND_SECONDS)
        self._outbox.close()

    def _round(self) -> None:
        if self._writer is None or time.monotonic() - self._checked_at > HEARTBEAT_SECONDS:
            self._check_in()
        entries = self._outbox.entries(BATCH)
        if len(entries) == BATCH:
            self._wake.set()
        if self.lost_ownership:  # the other driver's results are the newer ones
            for entry in entries:
                self._outbox.set_aside(entry)
            return
        assert self._writer
        by_run: dict[str, list[OutboxEntry]] = {}
        for entry in entries:
            by_run.setdefault(entry.update.run, []).append(entry)
        self._writer.create_runs(first.update for first, *_ in by_run.values())
        failure = None
        for run in sorted(by_run, key=lambda run: run == SWEEP):  # the sweep ends after its trials
            parcels = [entry for entry in by_run[run] if entry.files.is_dir()]
            self._deliver([entry for entry in by_run[run] if entry not in parcels])
            try:
                for parcel in parcels:
                    self._deliver([parcel])
            except Exception as error:  # an artifact store that refuses holds up no figure
                failure = error
        if failure:
            raise failure

    def _check_in(self) -> None:
        client, sweep_id = self._store.client, self._outbox.sweep_id
        sweep = client.get_run(sweep_id)
        self.lost_ownership = (
            self.lost_ownership or sweep.data.tags.get(HOME_TAG, self._store.home_id) != self._store.home_id
        )
        if self.driving and not self.lost_ownership:
            client.set_tag(sweep_id, HEARTBEAT_TAG, str(int(time.time())))
            if sweep.info.status != "RUNNING" and self.driving:  # after a long outage, others take it for an orphan
                client.update_run(sweep_id, "RUNNING")
        self._writer = self._writer or Writer(self._store, sweep, self.run_ids)
        self._checked_at = time.monotonic()

    def _deliver(self, entries: list[OutboxEntry]) -> None:
        if self._closed or not entries:
            return
        assert self._writer
        try:
            self._writer.apply(entries)
        except MlflowException as error:
            if error.error_code not in _NEVER_ACCEPTED:
                raise
            if len(entries) == 1:
                logger.warning(
                    f"MLflow refused an update, now in {self._outbox.set_aside(entries[0])}: {_summary(error)}"
                )
            else:
                for entry in entries:
                    self._deliver([entry])
        else:
            for entry in entries:
                self._outbox.remove(entry)
        self._delivered_at = time.monotonic()


def _summary(error: Exception) -> str:
    return without_passwords(str(error).strip().partition("\n")[0])[:200]
