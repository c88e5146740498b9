"""Tidies up after drivers that are gone: delivers what they left on disk, and closes their runs."""

import contextlib
import time
from collections.abc import Callable

from mlflow.entities import Run

from raydp.tracking.courier import Courier
from raydp.tracking.outbox import SWEEP, Outbox, Taken, Update, outboxes
from raydp.tracking.store import HEARTBEAT_TAG, HOME_TAG, Store

SILENT_SECONDS = 180


def driven_elsewhere(store: Store, sweep: Run) -> bool:
    """Between drivers with one RAYDP_HOME, a file lock decides. Between others, only a heartbeat can."""
    tags = sweep.data.tags
    silent = time.time() - int(tags.get(HEARTBEAT_TAG, 0))
    return bool(sweep.info.status == "RUNNING" and tags.get(HOME_TAG) != store.home_id and silent < SILENT_SECONDS)


def recover(store: Store, tell: Callable[[str], None]) -> None:
    sweeps = {
        sweep.info.run_id for sweep in store.patiently(lambda: list(store.sweeps("attributes.status = 'RUNNING'")))
    }
    for sweep_id in sorted(sweeps | set(outboxes())):
        with contextlib.suppress(Taken), contextlib.closing(Outbox(sweep_id)) as outbox:
            store.patiently(lambda: _recover_one(store, outbox, tell))


def _recover_one(store: Store, outbox: Outbox, tell: Callable[[str], None]) -> None:
    sweep = next(store.sweeps(f"attributes.run_id = '{outbox.sweep_id}'"), None)
    if sweep is None or driven_elsewhere(store, sweep):  # the first is another store's
        return
    with contextlib.closing(Courier(store, outbox, tell)) as courier:
        if outbox.waiting():
            tell(f"Delivering the records that sweep {outbox.sweep_id} left on disk.")
        if not courier.drain(patience=30):
            return
        runs = store.trial_runs(sweep.info.experiment_id, outbox.sweep_id) | {
            SWEEP: store.client.get_run(outbox.sweep_id)
        }
        orphans = [key for key, run in runs.items() if run.info.status == "RUNNING"]
        for key in orphans:
            outbox.put(Update(key, tags={} if key == SWEEP else {"status": "interrupted"}, status="KILLED"))
        if orphans:
            tell(f"Sweep {outbox.sweep_id} lost its driver, so its open runs are now KILLED. --resume continues it.")
        courier.drain(patience=30)
