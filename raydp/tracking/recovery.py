"""Cleans up after drivers that have died: it delivers the updates that they left on disk, and closes their runs."""

import contextlib
import time

from mlflow.entities import Run

from raydp.core.formats import NewerFormatError
from raydp.core.messages import logger
from raydp.core.run_update import SWEEP, Update
from raydp.tracking.outbox import Outbox, OutboxEntry, OutboxLocked, outboxes
from raydp.tracking.store import HEARTBEAT_TAG, HOME_TAG, Store
from raydp.tracking.uploader import Uploader
from raydp.tracking.writer import Writer

SILENT_SECONDS = 180


def driven_elsewhere(store: Store, sweep: Run) -> bool:
    """Returns whether a driver with another `RAYDP_HOME` is running the sweep, going by its heartbeat.

    Between drivers with the same home, the outbox's file lock decides instead.
    """
    tags = sweep.data.tags
    silent = time.time() - int(tags.get(HEARTBEAT_TAG, 0))
    return bool(sweep.info.status == "RUNNING" and tags.get(HOME_TAG) != store.home_id and silent < SILENT_SECONDS)


def recover(store: Store) -> None:
    """Delivers the outbox and closes the runs of every sweep that no longer has a driver."""
    running = store.with_retry(lambda: list(store.sweeps("attributes.status = 'RUNNING'")))
    for sweep_id in sorted({sweep.info.run_id for sweep in running} | set(outboxes())):
        try:
            with store.lock:  # a new sweep holds this between making its run and locking its outbox
                outbox = Outbox(sweep_id)
        except OutboxLocked:
            continue
        except NewerFormatError as error:
            logger.warning(str(error))
            continue
        _recover_one(store, outbox)


def _recover_one(store: Store, outbox: Outbox) -> None:
    sweep_id = outbox.sweep_id
    sweep = store.sweep_by_id(sweep_id)
    if sweep is None or driven_elsewhere(store, sweep):  # with no run, the outbox is for another store
        outbox.close()
        return
    if outbox.waiting() and sweep.data.tags.get(HOME_TAG) == store.home_id:
        logger.warning(f"Delivering the records that sweep {sweep_id} left on disk.")
    with contextlib.closing(Uploader(store, outbox)) as uploader:
        uploader.drain(retry_seconds=3)
        sweep = store.sweep_by_id(sweep_id)
        if sweep and sweep.info.status == "RUNNING" and not driven_elsewhere(store, sweep):
            logger.warning(f"Sweep {sweep_id} lost its driver, so its open runs are now KILLED. --resume continues it.")
            closing = OutboxEntry(outbox.folder / "closing", Update(run=SWEEP, status="KILLED"))
            store.with_retry(lambda: Writer(store, sweep, {SWEEP: sweep_id}).apply([closing]))
