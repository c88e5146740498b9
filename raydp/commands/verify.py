"""`raydp verify`: does this model train the same on N devices as on one?"""

import dataclasses

from raydp.cluster.pool import DevicesUnavailable, open_pool
from raydp.cluster.replica_group import GroupError
from raydp.core.errors import InputError
from raydp.core.events import Equivalence
from raydp.core.settings import Settings
from raydp.driver.interruption import interruptible
from raydp.driver.resolved_job import ResolvedJob
from raydp.driver.resolver import Fitter
from raydp.report.progress import Display
from raydp.report.verdict import Check


def cases(plan: ResolvedJob) -> list[Settings]:
    """One for each way in which the job cuts a batch of some model, at the lowest learning rate."""
    found: dict[str, Settings] = {}
    several = [settings for settings in plan.grid if settings.devices > 1]
    for settings in sorted(several or plan.grid, key=lambda settings: settings.effective_lr):
        settings = dataclasses.replace(settings, devices=max(2, settings.devices))
        cut = settings.devices, settings.global_batch, settings.micro_batch
        found.setdefault(repr([cut, settings.args, settings.data, settings.accelerator, settings.collective]), settings)
    return list(found.values())


def run_verify(plan: ResolvedJob, address: str | None, steps: int) -> list[Check]:
    checks = []
    with interruptible(), Display() as display, open_pool(address, display.tell) as pool:
        fitter = Fitter(plan, pool.inventory)
        for settings in cases(plan):
            fitted = fitter.fit(settings)
            if fitted.obstacle:  # nothing is timed, so replicas may as well share
                fitted = fitter.fit(dataclasses.replace(settings, share_devices=True, devices_per_node=None))
            name = fitted.trial.name
            if fitted.obstacle:
                display.tell(f"{name}: skipped: {fitted.obstacle}")
                continue
            display.tell(f"{name}: comparing with one replica.")
            loaded = False
            try:
                with pool.team(fitted.need, settings.timeout_seconds) as team:
                    team.load(fitted.assignment)
                    loaded = True
                    *_, compared = team.together(fitted.trial.settings.collective, "verify", fitted.assignment, steps)
            except (GroupError, DevicesUnavailable) as error:
                if isinstance(error, GroupError) and (error.cause == "input" or (not loaded and error.cause != "lost")):
                    raise InputError(str(error)) from None
                checks.append(Check(fitted.trial, None, str(error)))
            else:
                assert isinstance(compared, Equivalence)
                checks.append(Check(fitted.trial, compared, None))
    if not checks:
        raise InputError("No trial of this job can run here, so nothing was verified.")
    return checks
