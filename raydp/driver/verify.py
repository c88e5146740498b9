"""`raydp verify`: does this model train the same on N devices as on one?"""

import dataclasses

from raydp.cluster.pool import Unavailable, open_pool
from raydp.cluster.team import TeamError
from raydp.driver.fitting import Fitter
from raydp.driver.interruption import interruptible
from raydp.driver.plan import Plan
from raydp.errors import InputError
from raydp.events import Compared
from raydp.report.progress import Display
from raydp.report.verdict import Check
from raydp.settings import Settings


def cases(plan: Plan) -> list[Settings]:
    """One for each way in which the job cuts a batch of some model, at the lowest learning rate."""
    found: dict[str, Settings] = {}
    several = [settings for settings in plan.grid if settings.devices > 1]
    for settings in sorted(several or plan.grid, key=lambda settings: settings.effective_lr):
        settings = dataclasses.replace(settings, devices=max(2, settings.devices))
        cut = settings.devices, settings.global_batch, settings.micro_batch
        found.setdefault(repr([cut, settings.args, settings.data, settings.accelerator, settings.collective]), settings)
    return list(found.values())


def run_verify(plan: Plan, address: str | None, steps: int) -> list[Check]:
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
            except (TeamError, Unavailable) as error:
                if isinstance(error, TeamError) and (error.blame == "input" or (not loaded and error.blame != "lost")):
                    raise InputError(str(error)) from None
                checks.append(Check(fitted.trial, None, str(error)))
            else:
                assert isinstance(compared, Compared)
                checks.append(Check(fitted.trial, compared, None))
    if not checks:
        raise InputError("No trial of this job can run here, so nothing was verified.")
    return checks
