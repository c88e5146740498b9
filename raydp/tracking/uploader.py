"""Delivers a sweep's outbox to MLflow in the background, for as long as this machine owns the sweep."""

import math
import threading
import time

from raydp.core.messages import logger
from raydp.core.run_update import SWEEP
from raydp.tracking.outbox import Outbox, OutboxEntry
from raydp.tracking.ownership import HEARTBEAT_TAG
from raydp.tracking.refusals import TOO_LARGE, http_status, is_final, summary
from raydp.tracking.store import Store, how_to_restore
from raydp.tracking.writer import Writer

ROUND_SECONDS = 5.0  # fewer, larger writes take less CPU from replicas on the driver's node
RETRY_SECONDS = 1.0
DELETED_SECONDS = 2.0  # enough to see whether the run has been restored
HEARTBEAT_SECONDS = 30.0
SILENT_WAIT_SECONDS = 15.0
BATCH_ENTRIES = 500
NOT_FOUND_TRIES = 4  # a gateway answers 404 now and then while its servers are being replaced


class _SweepDeleted(Exception):
    """MLflow writes only to active runs, so nothing can be delivered until someone restores the sweep's."""


class Uploader:
    """Delivers `outbox` from a thread of its own, and closes it when that thread ends.

    While `heartbeat` is true, it also tells the store that the sweep's driver is alive.
    """

    def __init__(self, store: Store, outbox: Outbox, heartbeat: bool = False) -> None:
        self._store, self._outbox, self.heartbeat = store, outbox, heartbeat
        self.run_ids: dict[str, str] = {SWEEP: outbox.sweep_id}
        self.lost_ownership = False  # another machine has resumed the sweep
        self._writer: Writer | None = None
        self._wake, self._closed = threading.Event(), threading.Event()
        self._is_driver, self._has_ended = heartbeat, False
        self._failure: Exception | None = None  # of the last round
        self._reported: set[str] = set()  # the refusals that the user has been told of
        self._delivered_at = self._checked_at = time.monotonic()
        self._thread = threading.Thread(target=self._work, name="raydp-uploader", daemon=True)
        self._thread.start()

    def drain(self, retry_seconds: float, limit: float = math.inf) -> bool:
        """Waits until the outbox is empty, and returns whether it is.

        It gives up when the store has failed for `retry_seconds`, or after `limit` seconds in all.
        """
        began, has_told = time.monotonic(), False
        while self._outbox.waiting():
            self._wake.set()
            now = time.monotonic()
            stalled = now - max(began, self._delivered_at)
            patience = retry_seconds if self._failure else 300  # one upload may take long
            if now - began > limit or stalled > (DELETED_SECONDS if self._is_deleted() else patience):
                return False
            if stalled > SILENT_WAIT_SECONDS and not (has_told or self._failure):
                has_told = True
                logger.warning(f"Waiting for MLflow to take the records in {self._outbox.folder}. Ctrl-C loses none.")
            time.sleep(0.02)
        return True

    def close(self, timeout: float = 60.0) -> None:
        """Stops the thread, and waits up to `timeout` seconds for it to end."""
        self._closed.set()
        self._wake.set()
        self._thread.join(timeout)

    def _work(self) -> None:
        while not self._closed.is_set():
            self._wake.clear()
            try:
                self._deliver_batch()
                if self._failure:
                    logger.warning("MLflow takes updates again.")
                self._failure = None
            except Exception as error:  # whatever it is, training goes on and the updates stay on disk
                self._report_failure(error)
                self._failure, self._writer = error, None  # a call that failed may still have been applied
                self._closed.wait(RETRY_SECONDS)
            if not self._closed.is_set():
                self._wake.wait(ROUND_SECONDS)
        self._outbox.close()

    def _is_deleted(self) -> bool:
        return isinstance(self._failure, _SweepDeleted)

    def _report_failure(self, error: Exception) -> None:
        folder = self._outbox.folder
        if isinstance(error, _SweepDeleted) and not self._is_deleted():
            logger.warning(f"{error} Until then its records wait in {folder}, which you can delete instead.")
        elif not self._failure and not self._closed.is_set():
            logger.warning(f"MLflow is not taking updates, so they wait in {folder}: {summary(error)}")

    def _deliver_batch(self) -> None:
        """Delivers the oldest entries, run by run. A run's files go after its other updates."""
        if self._writer is None or time.monotonic() - self._checked_at > HEARTBEAT_SECONDS:
            self._refresh()
        entries = self._outbox.entries(BATCH_ENTRIES)
        if len(entries) == BATCH_ENTRIES:
            self._wake.set()
        assert self._writer
        if self.lost_ownership:  # the other driver's results are the newer ones
            for entry in entries:
                if self._has_ended and self._writer.only_adds_files(entry):
                    self._deliver([entry])
                else:
                    folder = self._outbox.set_aside(entry)
                    self._warn_once(f"The sweep was resumed or ended elsewhere, so older records are now in {folder}.")
            return
        by_run: dict[str, list[OutboxEntry]] = {}
        for entry in entries:
            by_run.setdefault(entry.update.run, []).append(entry)
        self._writer.create_runs(first.update for first, *_ in by_run.values())
        failure = None
        for run in sorted(by_run, key=lambda run: run == SWEEP):  # the sweep ends after its trials
            with_files = [entry for entry in by_run[run] if entry.files.is_dir()]
            self._deliver([entry for entry in by_run[run] if entry not in with_files])
            try:
                for entry in with_files:
                    self._deliver([entry])
            except Exception as error:  # a failing artifact store must not delay other runs' metrics
                failure = error
        if failure:
            raise failure

    def _refresh(self) -> None:
        """Checks who owns the sweep, sends a heartbeat, and makes a writer if there is none."""
        client, sweep_id = self._store.client, self._outbox.sweep_id
        sweep = client.get_run(sweep_id)
        if sweep.info.lifecycle_stage != "active":
            raise _SweepDeleted(how_to_restore(sweep))
        if not (self._store.me.has_claim if self._is_driver else self._store.me.has_latest_outbox)(sweep):
            self.lost_ownership = True
        if self.heartbeat and not self.lost_ownership:
            client.set_tag(sweep_id, HEARTBEAT_TAG, str(int(time.time())))
            if sweep.info.status != "RUNNING" and self.heartbeat:  # others may have closed it during an outage
                client.update_run(sweep_id, "RUNNING")
        self._has_ended = sweep.info.status != "RUNNING"
        self._writer = self._writer or Writer(self._store, sweep, self.run_ids)
        self._checked_at = time.monotonic()

    def _deliver(self, entries: list[OutboxEntry], tries: int = 1) -> None:
        """Applies entries of one run. If MLflow refuses them, it finds those at fault and sets them aside."""
        if self._closed.is_set() or not entries:
            return
        assert self._writer
        try:
            self._writer.apply(entries)
        except Exception as error:
            if not is_final(error):
                raise
            self._refresh()  # which raises if it is not the update that is at fault, as when a gateway has no server
            if len(entries) > 1:
                for entry in entries:
                    self._deliver([entry])
            elif http_status(error) == 404 and tries < NOT_FOUND_TRIES:
                self._closed.wait(RETRY_SECONDS)
                self._deliver(entries, tries + 1)
            else:
                self._set_aside(entries[0], error)
        else:
            for entry in entries:
                self._outbox.remove(entry)
        self._delivered_at = time.monotonic()

    def _set_aside(self, entry: OutboxEntry, error: Exception) -> None:
        folder = self._outbox.set_aside(entry)
        if http_status(error) == TOO_LARGE:
            message = (
                "The server, or a proxy in front of it, refuses large uploads (HTTP 413). So weights, models and other "
                f"files that are too large are not in MLflow, but in {folder}."
            )
        else:
            message = f"MLflow refused an update, now in {folder}: {summary(error)}"
        self._warn_once(message)

    def _warn_once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            logger.warning(message)
