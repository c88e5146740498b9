"""Holds a sweep to its budget, and stores what it has spent so that a resumed sweep counts on from there."""

import json
import math
import time

from raydp.cluster.pool import ReplicaPool
from raydp.cluster.replica_group import Cancelled
from raydp.core.budget import Amount
from raydp.core.events import Event
from raydp.core.formats import from_json, to_json
from raydp.core.messages import logger
from raydp.core.plan import Listener, SweepState
from raydp.core.records import Trial, TrialRecord
from raydp.core.run_update import SWEEP, Update
from raydp.driver.loop import SweepLoop
from raydp.tracking.sweep_log import SweepLog

SPENT_TAG = "raydp.spent"
STORE_EVERY_SECONDS = 10.0  # a driver that is killed outright leaves at most this much uncounted


class BudgetGuard:
    """Cancels all work on the pool's replicas when the budget runs out, as Ctrl-C would."""

    def __init__(self, pool: ReplicaPool, limit: Amount, spent: Amount) -> None:
        self._pool, self.ran_out = pool, False
        pool.meter.start(spent, limit, self._cancel)

    def _cancel(self) -> None:
        self.ran_out = True
        self._pool.cancelled.set()

    def run(self, loop: SweepLoop) -> None:
        """Runs the sweep until the planner is done or the budget is used up. The pool can then save a model."""
        try:
            loop.run()
        except Cancelled:
            if not self.ran_out:
                raise
            logger.info("The budget has run out.")
        self.lift()
        if self.ran_out:
            loop.state.out_of_budget = True
            self._pool.cancelled.clear()
            loop.run()  # for what the planner concludes without training

    def lift(self) -> None:
        """Ends the limit."""
        self._pool.meter.lift_limit()


def spent_earlier(log: SweepLog | None, state: SweepState) -> Amount:
    """Returns what earlier drivers spent on a resumed sweep. Under another plan, only its records tell."""
    tags = log.as_opened.data.tags if log else {}
    stored = from_json(json.loads(tags[SPENT_TAG]), Amount) if SPENT_TAG in tags else Amount()
    seconds = math.fsum(record.wall_seconds or 0 for record in state.records.values())
    device_seconds = math.fsum(record.device_seconds for record in state.records.values())
    return Amount(seconds=max(stored.seconds, seconds), device_seconds=max(stored.device_seconds, device_seconds))


class Ledger(Listener):
    """Keeps the amount spent in a tag of the sweep's run. Failed and interrupted trials stay counted in it."""

    def __init__(self, pool: ReplicaPool, log: SweepLog, earlier: Amount) -> None:
        self._meter, self._log, self._stored_at = pool.meter, log, -math.inf
        self.spent = earlier  # up to the end of the last run

    def on_events(self, trial: Trial, *events: Event) -> None:
        """Stores the amount now and then during a trial."""
        if time.monotonic() - self._stored_at > STORE_EVERY_SECONDS:
            self._store()

    def on_end(self, record: TrialRecord) -> None:
        """Stores the amount, also after a trial that was interrupted."""
        self._store()

    def _store(self) -> None:
        self._stored_at, self.spent = time.monotonic(), self._meter.spent()
        self._log.put([Update(run=SWEEP, tags={SPENT_TAG: json.dumps(to_json(self.spent))})])
