"""Tidies up after drivers that are gone: delivers what they left on disk, and closes their runs."""

import contextlib
import time

from mlflow.entities import Run

from raydp.core.messages import logger
from raydp.core.run_update import SWEEP, Update
from raydp.tracking.outbox import Outbox, OutboxEntry, OutboxLocked, outboxes
from raydp.tracking.store import HEARTBEAT_TAG, HOME_TAG, Store
from raydp.tracking.uploader import Uploader
from raydp.tracking.writer import Writer

SILENT_SECONDS = 180


def driven_elsewhere(store: Store, sweep: Run) -> bool:
    """Between drivers with one RAYDP_HOME, a file lock decides. Between others, only a heartbeat can."""
    tags = sweep.data.tags
    silent = time.time() - int(tags.get(HEARTBEAT_TAG, 0))
    return bool(sweep.info.status == "RUNNING" and tags.get(HOME_TAG) != store.home_id and silent < SILENT_SECONDS)


def recover(store: Store) -> None:
    running = store.with_retry(lambda: list(store.sweeps("attributes.status = 'RUNNING'")))
    for sweep_id in sorted({sweep.info.run_id for sweep in running} | set(outboxes())):
        try:
            with store.lock:  # a new sweep holds this between making its run and locking its outbox
                outbox = Outbox(sweep_id)
        except OutboxLocked:
            continue
        _recover_one(store, outbox)


def _recover_one(store: Store, outbox: Outbox) -> None:
    def find() -> Run | None:
        return store.with_retry(lambda: next(store.sweeps(f"attributes.run_id = '{outbox.sweep_id}'"), None))

    sweep = find()
    if sweep is None or driven_elsewhere(store, sweep):  # the first is another store's
        outbox.close()
        return
    ours = sweep.data.tags.get(HOME_TAG) == store.home_id
    if outbox.waiting() and ours:
        logger.warning(f"Delivering the records that sweep {outbox.sweep_id} left on disk.")
    with contextlib.closing(Uploader(store, outbox)) as uploader:
        uploader.drain(patience=3)
        if (sweep := find()) and sweep.info.status == "RUNNING" and not driven_elsewhere(store, sweep):
            logger.warning(
                f"Sweep {outbox.sweep_id} lost its driver, so its open runs are now KILLED. --resume continues it."
            )
            closing = OutboxEntry(outbox.folder / "closing", Update(run=SWEEP, status="KILLED"))
            store.with_retry(lambda: Writer(store, sweep, {SWEEP: outbox.sweep_id}).apply([closing]))
