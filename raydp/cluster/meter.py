"""Counts the time for which groups of replicas hold devices, and raises an alarm just before a budget is used up."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raydp.core.budget import Amount

STOPPING_SECONDS = 0.75  # the alarm comes this early, as a group notices it only at its next poll, and then has to end


class Meter:
    """Adds up wall time and device time. Trials, checks and the loading of a workload all count, from any thread."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._spent, self._read_at, self._devices = Amount(), time.monotonic(), 0
        self._limit: tuple[Amount, Callable[[], None]] | None = None
        self._timer: threading.Timer | None = None

    def spent(self) -> Amount:
        """Returns what has been spent up to now."""
        with self._lock:
            now = time.monotonic()
            self._spent, self._read_at = self._spent + Amount.on(self._devices, now - self._read_at), now
            return self._spent

    @contextmanager
    def holding(self, devices: int) -> Iterator[None]:
        """Counts that many devices for as long as the block lasts."""
        self._change_devices(devices)
        try:
            yield
        finally:
            self._change_devices(-devices)

    def start(self, spent: Amount, limit: Amount, alarm: Callable[[], None]) -> None:
        """Counts on from `spent`, and has another thread call `alarm` when `limit` is about to be reached."""
        with self._lock:
            self._spent, self._read_at, self._limit = spent, time.monotonic(), (limit, alarm)
            self._change_devices(0)

    def lift_limit(self) -> None:
        """Ends the limit. An alarm that is under way is over when this returns."""
        with self._lock:
            self._limit = None
            self._change_devices(0)

    def _change_devices(self, change: int) -> None:
        with self._lock:
            spent = self.spent()
            self._devices += change
            if self._timer:
                self._timer.cancel()
            if self._limit and (left := self._limit[0].seconds_left(spent, self._devices)) < math.inf:
                self._timer = threading.Timer(min(left - STOPPING_SECONDS, threading.TIMEOUT_MAX), self._ring)
                self._timer.daemon = True
                self._timer.start()

    def _ring(self) -> None:
        with self._lock:
            if self._limit:
                self._limit[1]()
