"""Replicas that outlive a command, which saves seconds of imports in each test or turn of a benchmark."""

import contextlib
from unittest import mock

from raydp.cluster.pool import ReplicaPool


class WarmPool(ReplicaPool):
    def close(self):
        pass

    def keep_only(self, requests):
        pass

    def release_all(self):
        super().keep_only([])

    def keep_warm(self, pending, slots, running):
        pass


@contextlib.contextmanager
def commands_on(pool):
    """Makes commands in this process use `pool`."""
    pool.cancelled.clear()
    with contextlib.ExitStack() as stack:
        for module in ("driver.sweep", "commands.verify", "commands.doctor", "commands.allreduce"):
            stack.enter_context(mock.patch(f"raydp.{module}.open_pool", lambda *_: contextlib.nullcontext(pool)))
        yield
