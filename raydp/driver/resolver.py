"""Settles what a job left to the cluster, and finds the trials that the cluster cannot run."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from raydp.cluster.inventory import Inventory
from raydp.cluster.messages import Assignment
from raydp.cluster.placement import ResourceRequest, place
from raydp.core.events import StopRule
from raydp.core.records import Trial
from raydp.core.settings import Settings
from raydp.driver.resolved_job import ResolvedJob, too_few_micro_batches
from raydp.job.schema import accelerator_conflict


@dataclass(frozen=True)
class Settled:
    settings: Settings  # with no `auto` left
    need: ResourceRequest
    fault: tuple[str, str] | None  # the setting that cannot be met here, and why


@dataclass(frozen=True)
class Fitted:
    trial: Trial
    settings: Settings  # with its secrets, and its paths as the job has them
    assignment: Assignment
    need: ResourceRequest
    obstacle: str | None  # why it is skipped
    tags: dict[str, str] = field(default_factory=dict)


class Settler:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._answers: dict[ResourceRequest, tuple[str | None, bool]] = {}

    def settle(self, settings: Settings) -> Settled:
        need = self._inventory.need(settings)
        misfit, shares = self._fit(need)
        settings = dataclasses.replace(settings, accelerator=need.accelerator)
        faults = {"micro_batch": too_few_micro_batches(settings), "devices": misfit}
        if conflict := accelerator_conflict(settings):
            faults = {conflict.setting: conflict.problem} | faults
        if need.resource == "TPU" and settings.devices > 2 and settings.devices % 4:
            faults["devices"] = f"{settings.devices} TPU chips do not form a mesh. Use 1, 2, 4, or the whole slice."
        if shares and settings.collective == "nccl":
            faults["collective"] = "nccl refuses two replicas on one GPU. Use auto or gloo with share_devices."
        if settings.collective == "shm":
            spread = (need.devices_per_node or need.devices) < need.devices
            need = dataclasses.replace(need, devices_per_node=need.devices)
            if spread or self._fit(need)[0]:
                faults.setdefault("collective", f"shm needs all {need.devices} replicas on one node. Use gloo.")
        if settings.collective == "auto":
            native: dict[str, Any] = {"GPU": "gloo" if settings.share_devices else "nccl", "TPU": "xla", "CPU": "gloo"}
            settings = dataclasses.replace(settings, collective=native[need.resource])
        return Settled(settings, need, next(((name, problem) for name, problem in faults.items() if problem), None))

    def _fit(self, need: ResourceRequest) -> tuple[str | None, bool]:
        """Why it can never be met, if so, and whether replicas would share a device."""
        if need not in self._answers:
            layout = place(need, self._inventory.nodes)
            self._answers[need] = self._inventory.misfit(need), layout is not None and layout.sharing > 1
        return self._answers[need]


class Fitter:
    def __init__(self, plan: ResolvedJob, inventory: Inventory) -> None:
        self._plan, self._settler = plan, Settler(inventory)

    def fit(self, settings: Settings, stop_rule: StopRule | None = None) -> Fitted:
        settled, plan, stop_rule = self._settler.settle(settings), self._plan, stop_rule or StopRule()
        assignment = Assignment(plan.source, plan.for_replicas(settled.settings), stop_rule)
        trial = plan.timing(settled.settings) if stop_rule.timing else plan.trial(settled.settings)
        obstacle = str(plan.job.error(*settled.fault)) if settled.fault else None
        return Fitted(trial, settled.settings, assignment, settled.need, obstacle)

    def timing(self, settings: Settings) -> Fitted:
        return self.fit(settings, StopRule(timing=True))
