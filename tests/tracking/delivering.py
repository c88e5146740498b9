import contextlib

from raydp.core.messages import show_messages
from raydp.tracking.outbox import Outbox, OutboxLocked
from raydp.tracking.store import Store
from raydp.tracking.uploader import Uploader
from tests.support.helpers import until


def deliver(sweep_id, *updates, drains=True):
    """Queues updates, or pairs of a run and its files, and delivers them. It returns the runs' ids."""
    show_messages()
    outbox = until(lambda: free_outbox(sweep_id))
    for update in updates:
        outbox.put_files(*update) if isinstance(update, tuple) else outbox.put(update)
    with contextlib.closing(Uploader(Store(), outbox)) as uploader:
        assert uploader.drain(retry_seconds=0.5) == drains
        return uploader.run_ids


def free_outbox(sweep_id):
    with contextlib.suppress(OutboxLocked):
        return Outbox(sweep_id)
