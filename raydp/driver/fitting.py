"""Settles what a job left to the cluster, and finds the trials that the cluster cannot run."""

import dataclasses
from dataclasses import dataclass

from raydp.cluster.inventory import Inventory
from raydp.cluster.messages import Assignment
from raydp.cluster.placement import Need, place
from raydp.driver.plan import Plan, too_few_pieces
from raydp.job.schema import accelerator_conflict
from raydp.records import Trial
from raydp.settings import Settings


@dataclass(frozen=True)
class Fitted:
    trial: Trial
    assignment: Assignment
    need: Need
    obstacle: str | None  # why it is skipped


class Fitter:
    def __init__(self, plan: Plan, inventory: Inventory) -> None:
        self._plan, self._inventory = plan, inventory
        self._answers: dict[Need, tuple[str | None, bool]] = {}

    def fit(self, settings: Settings) -> Fitted:
        need = self._inventory.need(settings)
        if need not in self._answers:
            layout = place(need, self._inventory.nodes)
            self._answers[need] = self._inventory.misfit(need), layout is not None and layout.sharing > 1
        misfit, shares = self._answers[need]
        settings = dataclasses.replace(settings, accelerator=need.accelerator)
        faults = {"micro_batch": too_few_pieces(settings), "devices": misfit}
        if conflict := accelerator_conflict(settings):
            faults = {conflict.setting: conflict.problem} | faults
        if need.resource == "TPU" and settings.devices > 2 and settings.devices % 4:
            faults["devices"] = f"{settings.devices} TPU chips do not form a mesh. Use 1, 2, 4, or the whole slice."
        if shares and settings.collective == "nccl":
            faults["collective"] = "nccl refuses two replicas on one GPU. Use auto or gloo with share_devices."
        if settings.collective == "auto":
            native = {"GPU": "gloo" if settings.share_devices else "nccl", "TPU": "xla"}
            settings = dataclasses.replace(settings, collective=native.get(need.resource, "gloo"))  # type: ignore[arg-type]
        obstacles = (str(self._plan.job.error(name, problem)) for name, problem in faults.items() if problem)
        assignment = Assignment(self._plan.source, self._plan.for_replicas(settings))
        return Fitted(self._plan.trial(settings), assignment, need, next(obstacles, None))
