"""The time that a sweep's check of equivalence takes, on replicas that have loaded the data."""

import statistics
import time

from benchmarks.measuring import accelerator, row
from raydp.cluster.pool import open_pool
from raydp.driver.equivalence import EquivalenceChecks
from raydp.driver.resolved_job import resolve_job
from raydp.driver.resolver import resolve_trial
from raydp.job.job import load_job


def main(repeats: int) -> None:
    with open_pool("local") as pool:
        for name in ("lenet", "resnet18-quick"):
            job = resolve_job(load_job(name, ["devices=1,2", f"accelerator={accelerator(2)}"]))
            spec = resolve_trial(job, pool.inventory, max(job.spec.grid, key=lambda settings: settings.devices))
            with pool.group(spec.resources, spec.settings.timeout_seconds) as group:
                group.load(spec)
            seconds = []
            for _ in range(repeats):
                began = time.monotonic()
                verdict = EquivalenceChecks(job, pool).verdict(spec)
                seconds.append(time.monotonic() - began)
            found = verdict.unchecked or ", ".join(verdict.causes) or "no difference"
            row(name, found, f"{seconds[0]:.2f} s", f"{statistics.median(seconds):.2f} s")
