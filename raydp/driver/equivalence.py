"""Checks, once for each workload of a sweep, whether it trains on several devices as it does on one."""

from raydp.cluster.pool import ReplicaPool
from raydp.driver.resolved_job import ResolvedJob


class EquivalenceChecks:
    """Makes each check when it is first asked for, and remembers the verdict."""

    def __init__(self, job: ResolvedJob, pool: ReplicaPool) -> None:
        self._job, self._pool = job, pool
