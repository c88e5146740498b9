"""Cleans up after this home's dead drivers: it delivers the updates that they left on disk, and closes their runs."""

import contextlib
import time

from mlflow.entities import Run

from raydp.core.errors import InputError
from raydp.core.formats import NewerFormatError
from raydp.core.messages import logger
from raydp.core.run_update import SWEEP, Update
from raydp.tracking.outbox import Outbox, OutboxEntry, OutboxLocked, outboxes
from raydp.tracking.ownership import HEARTBEAT_TAG, HOME_TAG, HOST_TAG, SILENT_SECONDS
from raydp.tracking.store import Store
from raydp.tracking.uploader import Uploader
from raydp.tracking.writer import Writer

POLL_SECONDS = 2.0


def recover(store: Store) -> None:
    """Delivers the outbox and closes the runs of each sweep of this home that no longer has a driver.

    Other people's sweeps are never touched. What cannot be tidied gets a warning, and stops nothing.
    """
    sweep_ids = set(outboxes())
    try:
        running = f"attributes.status = 'RUNNING' and tags.`{HOME_TAG}` = '{store.me.home}'"
        sweep_ids |= {sweep.info.run_id for sweep in store.with_retry(lambda: store.sweeps(running))}
    except InputError as error:
        logger.warning(f"Sweeps that have lost their driver could not be looked for. {error}")
    for sweep_id in sorted(sweep_ids):
        try:
            _recover_one(store, sweep_id)
        except OutboxLocked:
            continue
        except NewerFormatError as error:
            logger.warning(str(error))
        except InputError as error:
            logger.warning(f"Sweep {sweep_id} has lost its driver, and its runs could not be closed. {error}")


def outwait_driver(store: Store, sweep_id: str) -> None:
    """Waits to see whether a driver that had this home on another host is dead, and if so recovers its sweep.

    That is usually so, as when a new SLURM job follows one that was killed. But not every file system shares its locks.
    """
    sweep = store.find_sweep(sweep_id)
    if not (store.me.shares_folder_with(sweep) and store.me.is_driven_elsewhere(sweep)):
        return
    heartbeat, host = sweep.data.tags[HEARTBEAT_TAG], sweep.data.tags.get(HOST_TAG)
    logger.info(f"Waiting for up to {SILENT_SECONDS} s, to be sure that the sweep's driver on {host} has ended.")
    while store.me.is_driven_elsewhere(sweep) and sweep.data.tags[HEARTBEAT_TAG] == heartbeat:
        time.sleep(POLL_SECONDS)
        sweep = store.find_sweep(sweep_id)
    recover(store)


def _recover_one(store: Store, sweep_id: str) -> None:
    sweep = store.sweep_by_id(sweep_id)
    if sweep is None or store.me.is_driven_elsewhere(sweep):  # with no run, the outbox is for another store
        return
    with store.lock:  # a new sweep holds this between making its run and locking its outbox
        outbox = Outbox(sweep_id)
    with contextlib.ExitStack() as stack:
        if outbox.waiting():
            if store.me.has_latest_outbox(sweep) and sweep.info.lifecycle_stage == "active":
                logger.warning(f"Delivering the records that sweep {sweep_id} left on disk.")
            stack.enter_context(contextlib.closing(Uploader(store, outbox))).drain(retry_seconds=3)
        else:
            stack.callback(outbox.close)
        if (left := store.sweep_by_id(sweep_id)) and _is_abandoned(store, left):
            closing = OutboxEntry(outbox.folder / "closing", Update(run=SWEEP, status="KILLED"))
            store.with_retry(lambda: Writer(store, left, {SWEEP: sweep_id}).apply([closing]))
            logger.warning(f"Sweep {sweep_id} lost its driver, so its open runs are now KILLED. --resume continues it.")


def _is_abandoned(store: Store, sweep: Run) -> bool:
    is_open = (sweep.info.status, sweep.info.lifecycle_stage) == ("RUNNING", "active")
    return is_open and store.me.has_latest_outbox(sweep) and not store.me.is_driven_elsewhere(sweep)
