"""Checks, once for each workload of a sweep, whether it trains on several devices as it does on one."""

import dataclasses
import threading
from typing import Any

from raydp.cluster.pool import DevicesUnavailable, ReplicaPool
from raydp.cluster.replica_group import GroupError
from raydp.core.equivalence import Comparison, Equivalence, Verdict, explanation
from raydp.core.identity import data_key
from raydp.core.messages import logger
from raydp.core.secrets import without_passwords
from raydp.core.settings import OPTIMIZER_SETTINGS, SCHEDULE_SETTINGS, Settings
from raydp.core.spec import TrialSpec
from raydp.driver.resolved_job import ResolvedJob

MAX_BATCH = 24
SAMPLES = 128  # that a check sees, if it can in MAX_STEPS steps
MAX_STEPS = 8


class EquivalenceChecks:
    """Makes each check when it is first asked for, and remembers the verdict. Trials may ask from their threads."""

    def __init__(self, job: ResolvedJob, pool: ReplicaPool) -> None:
        self._pool, self._grid = pool, job.spec.grid
        compares = len(job.spec.axes.get("devices", ())) > 1 or job.spec.planner == "factored"
        self._wanted = compares and not job.spec.command  # a script cannot be taken through single steps
        self._verdicts: dict[object, Verdict] = {}
        self._lock = threading.Lock()

    def verdict(self, spec: TrialSpec) -> Verdict | None:
        """Returns how the trial compares with one device, or None if the sweep has no need to know."""
        if not self._wanted or spec.settings.devices == 1:
            return None
        key = _check_key(spec.settings)
        with self._lock:
            try:
                if key not in self._verdicts:
                    self._verdicts[key] = self._check(spec)
            except (GroupError, DevicesUnavailable) as error:  # the cluster's fault, so the next trial tries again
                return _unchecked(error)
            return self._verdicts[key]

    def explanation(self, verdict: Verdict) -> str:
        """Returns a verdict's causes in words, with remedies that suit all the trials of the job."""
        return explanation(verdict, self._grid)

    def _check(self, spec: TrialSpec) -> Verdict:
        """Compares a few steps of two replicas with those of one: in fp64, or in fp32 if that has too little memory."""
        for fp64 in (True, False):
            try:
                verdict = self._compare(spec, fp64).verdict
                break
            except GroupError as error:
                if error.cause == "lost":
                    raise
                verdict = _unchecked(error)
                if error.cause != "memory":
                    break
        if verdict.causes:
            logger.warning(f"On several devices, the training is not that of one. {self.explanation(verdict)}")
        return verdict

    def _compare(self, spec: TrialSpec, fp64: bool) -> Equivalence:
        small = dataclasses.replace(spec, settings=_small(spec.settings))
        steps = min(MAX_STEPS, -(-SAMPLES // small.settings.global_batch))
        key, accelerator = _check_key(spec.settings), self._pool.inventory.accelerator
        grid = (dataclasses.replace(each, accelerator=accelerator(each)) for each in self._grid)  # without `auto`
        batches = (each.forward_batch for each in (spec.settings, *grid) if _check_key(each) == key)
        largest = 0 if spec.settings.micro_batch else max(batches)
        wanted = Comparison(steps=steps, short_batch=False, largest_batch=largest, fp64=fp64)
        per_node = spec.resources.devices_per_node
        two = dataclasses.replace(spec.resources, devices=2, devices_per_node=per_node and min(per_node, 2))
        with self._pool.group(two, spec.settings.timeout_seconds) as group:
            group.load(spec)
            *_, result = group.stream(
                spec.settings.collective, lambda replica, peers: replica.verify(peers, small, wanted)
            )
        assert isinstance(result, Equivalence)
        return result


def _check_key(settings: Settings) -> object:
    """Returns a value that is equal for the trials that share one check."""
    return data_key(settings, also=("accelerator", "env", "shard_stream")), settings.micro_batch is None


def _small(settings: Settings) -> Settings:
    """Returns settings for two replicas that need little time and memory, and whose steps cannot diverge."""
    each = max(2, min(settings.forward_batch, MAX_BATCH) // 4 * 2)
    each = min(each, settings.micro_batch or each)
    batches = {"batch_size": 2 * each, "batch_per_device": None, "micro_batch": settings.micro_batch and each}
    plain_sgd = {name: getattr(Settings, name) for name in (*OPTIMIZER_SETTINGS, *SCHEDULE_SETTINGS)}
    rate = {"lr": min(settings.effective_lr, 1e-3), "lr_scaling": "none"}
    length = {"steps": 2 * MAX_STEPS, "samples": None}  # with room for the short batches that are left out
    changes: dict[str, Any] = {"devices": 2, **length, **batches, **plain_sgd, **rate}
    return dataclasses.replace(settings, **changes)


def _unchecked(error: Exception) -> Verdict:
    return Verdict(unchecked=without_passwords(str(error).partition("\n")[0]))
