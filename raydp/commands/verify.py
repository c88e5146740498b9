"""Implements `raydp verify`, which checks that a model trains the same on several devices as on one."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raydp.cluster.pool import DevicesUnavailable, ReplicaPool, open_pool
from raydp.cluster.replica_group import GroupError
from raydp.core.equivalence import CAUSES, Comparison, Equivalence, Verdict, remedies
from raydp.core.errors import InputError
from raydp.core.formats import pick
from raydp.core.identity import data_key
from raydp.core.messages import logger
from raydp.core.records import Trial
from raydp.core.settings import Settings
from raydp.core.spec import TrialSpec
from raydp.driver.interruption import interruptible
from raydp.driver.micro_batches import MicroBatchSizes
from raydp.driver.resolved_job import ResolvedJob
from raydp.driver.resolver import resolve_trial


@dataclass(frozen=True)
class Check:
    """The result of verifying one trial: either a comparison, or the error that prevented one."""

    trial: Trial
    compared: Equivalence | None = None
    error: str | None = None

    @property
    def equivalent(self) -> bool:
        """Whether at least one step was compared, and none differed by more than the tolerance."""
        return self.compared is not None and self.compared.verdict == Verdict()

    def as_json(self) -> dict[str, Any]:
        """Returns the result as `--json` prints it."""
        compared = self.compared
        return {
            "params": self.trial.settings.params(),
            "equivalent": self.equivalent,
            "error": self.error,
            "fault": pick(compared.mismatch, "step kind tensor size") if compared and compared.mismatch else None,
            "causes": list(compared.verdict.causes) if compared else [],
        }

    def lines(self) -> list[str]:
        """Returns the lines that describe the result, with the likely causes of a mismatch."""
        compared = self.compared
        if compared is None or not (compared.steps or compared.verdict.causes):
            reason = f"{compared.verdict.unchecked}." if compared else self.error
            return [f"{self.trial.name}: could not be checked: {reason}"]
        basis = f"{compared.precision}, tolerance {compared.tolerance:g}"
        if self.equivalent:
            return [
                f"{self.trial.name}: the same as on one device, to rounding ({compared.steps} steps, {basis}).",
                *(f"  largest {each.kind} difference: {each.size:.1e} ({each.tensor})" for each in compared.largest),
            ]
        lines = [f"{self.trial.name}: NOT the same as on one device."]
        if mismatch := compared.mismatch:
            what = "the loss" if mismatch.kind == "loss" else f"the {mismatch.kind} of {mismatch.tensor}"
            lines.append(
                f"  At step {mismatch.step}, {what} first differs by {mismatch.size:.1e} of its size ({basis})."
            )
        lines += [f"  Cause: {CAUSES[cause]}" for cause in compared.verdict.causes]
        if compared.verdict.unchecked:
            lines.append(f"  Other causes could not be ruled out: {compared.verdict.unchecked}.")
        return lines


def cases(job: ResolvedJob) -> list[Settings]:
    """Returns settings for each way in which the job splits a model's batch, at the lowest learning rate."""
    found: dict[object, Settings] = {}
    several = [settings for settings in job.spec.grid if settings.devices > 1]
    for settings in sorted(several or job.spec.grid, key=lambda settings: settings.effective_lr):
        settings = dataclasses.replace(settings, devices=max(2, settings.devices))
        key = data_key(settings, also=("devices", "micro_batch", "accelerator", "collective"))
        found.setdefault((key, settings.global_batch), settings)
    return list(found.values())


def run_verify(job: ResolvedJob, address: str | None, steps: int) -> list[Check]:
    """Compares `steps` steps of each of the job's cases with those of one replica."""
    if job.spec.command:
        raise job.spec.error("command", "verify takes raydp's own loop through single steps, and so needs a workload.")
    checks = []
    with interruptible(), open_pool(address) as pool:
        for settings in map(MicroBatchSizes(job, pool).applied, cases(job)):
            spec = resolve_trial(job, pool.inventory, settings)
            if spec.skip_reason:  # nothing is timed, so replicas may as well share devices
                sharing = dataclasses.replace(settings, share_devices=True, devices_per_node=None)
                spec = resolve_trial(job, pool.inventory, sharing)
            if spec.skip_reason:
                logger.info(f"{spec.trial.name}: skipped: {spec.skip_reason}")
            else:
                logger.info(f"{spec.trial.name}: comparing with one replica.")
                checks.append(_check(spec, pool, steps))
    if not checks:
        raise InputError("No trial of this job can run here, so nothing was verified.")
    return checks


def _check(spec: TrialSpec, pool: ReplicaPool, steps: int) -> Check:
    """Verifies one trial. It raises if the job is at fault, and returns any other failure in the result."""
    collective, wanted, loaded = spec.settings.collective, Comparison(steps=steps), False
    try:
        with pool.group(spec.resources, spec.settings.timeout_seconds) as group:
            group.load(spec)
            loaded = True
            *_, result = group.stream(collective, lambda replica, peers: replica.verify(peers, spec, wanted))
    except (GroupError, DevicesUnavailable) as error:
        if isinstance(error, GroupError) and (error.cause == "input" or (not loaded and error.cause != "lost")):
            raise InputError(str(error)) from None
        return Check(trial=spec.trial, error=str(error))
    assert isinstance(result, Equivalence)
    return Check(trial=spec.trial, compared=result)


def verdict_lines(checks: Sequence[Check]) -> list[str]:
    """Returns the lines for all the checks, and then the remedies for their mismatches."""
    causes = [cause for check in checks if check.compared for cause in check.compared.verdict.causes]
    advice = remedies(causes, (check.trial.settings for check in checks))
    return [*(line for check in checks for line in check.lines()), *(f"Remedy: {each}" for each in advice)]
