"""`plan: factored`, which measures speed and accuracy separately."""

import dataclasses
import functools
from typing import Any

from raydp.core.identity import derived, group_by_training
from raydp.core.plan import Plan, SweepState
from raydp.core.records import RESULTS, Trial, TrialRecord
from raydp.core.spec import TrialSpec
from raydp.planners.planner import Planner


class FactoredPlanner(Planner):
    """Times each layout briefly, and then runs each training once, on the layout that was the fastest.

    The records of its other layouts are derived from that training and from their own timing runs. Where the
    device count turns out to change the training, or that could not be checked, they are trained too.
    """

    def ask(self, state: SweepState) -> Plan:
        """Returns the timing runs, and once those have ended, the trainings and what can be derived from them."""
        timings: dict[str, TrialSpec] = {}
        for key, timing in self._timing_runs.items():
            if key not in state.records or timing.key in state.records:  # a trained trial needs none
                timings.setdefault(timing.key, timing)
        if not timings.keys() <= state.records.keys():
            settled = [spec for spec in self.grid if spec.skip_reason or spec.key in state.records]
            largest = [max(group, key=lambda spec: spec.resources.devices).resources for group in self._groups]
            return Plan(trials=[*settled, *timings.values()], expected=largest, total=len(self.grid))

        trials: dict[str, TrialSpec | TrialRecord] = {spec.key: spec for spec in self.grid}
        for group in self._groups:
            trained = max(group, key=lambda spec: self._preference(spec, state))
            for spec in (spec for spec in group if spec is not trained and spec.key not in state.records):
                trial, timing_record = self._derived[spec.key], state.records[self._timing_runs[spec.key].key]
                if not (training := state.records.get(trained.key)):
                    del trials[spec.key]
                elif trial.key in state.records or may_derive(training, timing_record):
                    trials[spec.key] = state.records.get(trial.key) or derive(trial, training, timing_record)
        return Plan(trials=[*trials.values(), *timings.values()], total=len(self.grid))

    @functools.cached_property
    def _groups(self) -> list[list[TrialSpec]]:
        """The trials that can run, grouped where they differ in their layout alone."""
        return group_by_training((spec.settings, spec) for spec in self.grid if not spec.skip_reason)

    @functools.cached_property
    def _timing_runs(self) -> dict[str, TrialSpec]:
        """The timing run of each trial whose training has several layouts, by the trial's key."""
        rivals = {spec.key for group in self._groups if len(group) > 1 for spec in group}
        by_rate = sorted(self.grid, key=lambda spec: spec.settings.effective_lr)  # the lowest is the last to diverge
        return {spec.key: self.resolve_timing(spec.settings) for spec in by_rate if spec.key in rivals}

    @functools.cached_property
    def _derived(self) -> dict[str, Trial]:
        """The identity that each trial has if it is derived, by the trial's key."""
        return {spec.key: derived(spec.trial) for spec in self.grid}

    def _preference(self, spec: TrialSpec, state: SweepState) -> tuple[bool, float, int]:
        """Orders the layouts of a training: one that has run already, then the fastest, then the largest."""
        timing = None if spec.key in state.records else self._timing_runs.get(spec.key)
        speed = state.records[timing.key].speed if timing else None
        return spec.key in state.records, speed.samples_per_sec if speed else 0, spec.resources.devices


def may_derive(training: TrialRecord, timing: TrialRecord) -> bool:
    """Returns whether the scores of `training` hold on the layout of `timing`, random draws aside.

    A record on several devices has no verdict only if an earlier release made it.
    """
    if training.trial.settings.devices == timing.trial.settings.devices:
        return True
    if training.trial.settings.command:  # for a script it is an assumption, which another batch would refute
        alike = training.ran_with.global_batch == timing.ran_with.global_batch
        return alike and all(each.speed and not each.ranks_work_apart for each in (training, timing))
    return all(each.equivalence is None or each.equivalence.same_but_for_draws for each in (training, timing))


def derive(trial: Trial, training: TrialRecord, timing: TrialRecord) -> TrialRecord:
    """Returns a record with the scores of `training` and the speed of `timing`."""
    if broken := next((each for each in (timing, training) if each.status not in RESULTS), None):
        reason = f"{broken.trial.name} gave no result. {broken.reason}"
        return TrialRecord(trial=trial, status="failed", reason=reason, caveats=("derived",))
    assert training.started and timing.started
    judged: dict[str, Any] = {
        "metrics": training.started.metrics,
        "higher_is_better": training.started.higher_is_better,
    }
    return dataclasses.replace(
        timing,
        trial=trial,
        status=training.status,
        reason=training.reason,
        started=dataclasses.replace(timing.started, total_steps=training.started.total_steps, **judged),
        steps=training.steps,
        evaluations=training.evaluations,
        speed=timing.speed if training.status == "finished" else None,
        wall_seconds=None,
        chance=training.chance,
        caveats=("derived", *timing.caveats),
        sources=(training.trial.key, timing.trial.key),
    )
