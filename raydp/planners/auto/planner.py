"""Turns the steps that the method wants into trials, as far as the budget allows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from raydp.analysis.findings import Findings
from raydp.analysis.pruning import pruning_rule
from raydp.core.budget import Amount, Shortfall
from raydp.core.errors import InputError
from raydp.core.identity import derived, trial_name
from raydp.core.messages import counted
from raydp.core.plan import Plan, SweepState
from raydp.core.records import SweepInfo, TrialRecord
from raydp.core.spec import StopRule, TrialSpec
from raydp.job.auto import START_SECONDS
from raydp.planners.auto.evidence import Evidence, recipe_of
from raydp.planners.auto.method import Method
from raydp.planners.auto.space import Point, Space, point_of
from raydp.planners.auto.steps import Step
from raydp.planners.factored import derive, may_derive
from raydp.planners.planner import Planner

MAX_TRAININGS = 100
TIMING_SECONDS = 0.5  # that the steps of a timing run should last
MIN_TIMING_STEPS, MAX_TIMING_STEPS = 16, 200
LEEWAY = 1.05  # on the estimate of a run, as one that the budget cuts short gives no result
LEAST_SECONDS = 2.0  # that have to be left for any run to start


class AutoPlanner(Planner):
    """Runs one trial or timing run at a time, each chosen from the records of all before it."""

    def ask(self, state: SweepState) -> Plan:
        """Returns the runs so far and the next one. It raises `InputError` if no trial can ever run."""
        past = self._past(state)
        records = [state.records[spec.key] for spec in past]
        findings = Findings(self._info, [record for record in records if record.status != "interrupted"])
        space, refused, reasons = Space(self.job, findings.records), set[tuple[Point, bool]](), list[str]()
        while True:
            evidence = Evidence(findings, space, refused)
            method = Method(space, evidence, self.job.budget)
            if not (step := next(self._affordable(method, evidence, state), None)):
                break
            if isinstance(spec := self._spec(step.point, step.timing), str):
                refused.add((step.point, step.timing))
                reasons.append(spec)
                continue
            trials = [*past, self._with_stop_rule(spec, step, evidence)]
            warm = max((each.resources for each in trials), key=lambda resources: resources.devices)
            refusals = [f"The planner passes over a point: {reason}" for reason in reasons]
            return Plan(trials=trials, expected=[warm], refusals=refusals, open_ended=True)
        wanted = next(method.steps(), None) if len(findings.trials) < MAX_TRAININGS else None
        shortfall = self._shortfall(wanted, evidence) if wanted else None
        if all(record.trial.timing for record in records):
            wanted = next((step for step in method.steps() if not step.timing), wanted)
            raise self._too_small(wanted, evidence, state) if wanted else self._nothing_runs(evidence, reasons)
        return Plan(trials=[*past, *self._derived_best(evidence, state)], shortfall=shortfall, open_ended=True)

    @functools.cached_property
    def _info(self) -> SweepInfo:
        job = self.job
        axes = dict(job.axes)
        return SweepInfo(
            name=job.name, axes=axes, target=job.target, price=job.price, objective=job.objective, auto=job.auto
        )

    @functools.cached_property
    def _spec(self) -> Callable[[Point, bool], TrialSpec | str]:
        """Returns the trial or the timing run at a point, or else why it cannot run. Each `ask` needs them again."""
        space = Space(self.job)

        def spec(point: Point, timing: bool) -> TrialSpec | str:
            try:
                found = (self.resolve_timing if timing else self.resolve)(self.job.settings(space.axis_values(point)))
            except InputError as error:
                return str(error)
            return found.skip_reason or found

        return functools.cache(spec)

    def _past(self, state: SweepState) -> list[TrialSpec]:
        """Returns the runs that have ended, without those that an edit of the job has left behind."""
        space, past = Space(self.job), []
        for key, record in sorted(state.records.items()):
            point, timing = point_of(record), record.trial.timing
            if not record.sources and space.has(point, timing):
                spec = self._spec(point, timing)
                past += [spec] if isinstance(spec, TrialSpec) and spec.key == key else []
        return past

    def _affordable(self, method: Method, evidence: Evidence, state: SweepState) -> Iterator[Step]:
        """Yields the steps that the budget allows. A trial has to leave enough to confirm the best option."""
        if state.out_of_budget or len(evidence.findings.trials) >= MAX_TRAININGS:
            return

        most_devices = max((each.trial.settings.devices for each in evidence.findings.records), default=math.inf)

        def fits(step: Step, reserve: Amount) -> bool:
            seconds = (self._needs(step, evidence) or Amount()).seconds
            seconds += START_SECONDS if step.point.devices > most_devices else 0
            left = self.job.budget.seconds_left(state.spent + reserve, step.point.devices)
            return max(LEEWAY * seconds, LEAST_SECONDS) <= left

        confirmation = next((step for step in method.confirmation() if fits(step, Amount())), None)
        reserve = (confirmation and self._needs(confirmation, evidence)) or Amount()
        yield from (step for step in method.steps() if fits(step, reserve.times(0 if step.supersedes else LEEWAY)))

    def _needs(self, step: Step, evidence: Evidence) -> Amount | None:
        """Returns what a step is expected to take. Until a target has been reached, that is the job's full length.

        A first trial is the exception, as it may reach the target at its first evaluation.
        """
        batch, devices = step.point.batch, step.point.devices
        if step.timing:
            seconds = evidence.likely_step_seconds(batch, devices)
            return evidence.holding(devices, seconds * self._timing_steps(step, evidence), True) if seconds else None
        is_first = self._is_of_unknown_length(step, evidence)
        if not (samples := step.samples or (evidence.before_an_evaluation if is_first else evidence.length)(batch)):
            return None
        return evidence.holding(devices, evidence.at_best(samples, batch, devices).seconds, False)

    def _is_of_unknown_length(self, step: Step, evidence: Evidence) -> bool:
        return self.job.target is not None and not (step.timing or evidence.configurations)

    def _timing_steps(self, step: Step, evidence: Evidence) -> int:
        seconds = evidence.likely_step_seconds(step.point.batch, step.point.devices) or TIMING_SECONDS
        return min(max(math.ceil(TIMING_SECONDS / seconds), MIN_TIMING_STEPS), MAX_TIMING_STEPS)

    def _with_stop_rule(self, spec: TrialSpec, step: Step, evidence: Evidence) -> TrialSpec:
        """Returns the run with what ends it early. That is no part of its key."""
        if step.timing:
            steps = min(self._timing_steps(step, evidence), spec.settings.max_steps or MAX_TIMING_STEPS)
            return dataclasses.replace(spec, settings=dataclasses.replace(spec.settings, max_steps=steps))
        if step.is_new and not evidence.frontier.to_target:
            fitting = [each.source for each in evidence.options.values() if evidence.frontier.excess(each.amount) == 1]
            rule = pruning_rule([each.typical for each in fitting], "accuracy", None, step.point.devices)
            return dataclasses.replace(spec, stop_rule=rule)
        return dataclasses.replace(spec, stop_rule=StopRule(samples=step.limit))

    def _shortfall(self, step: Step, evidence: Evidence) -> Shortfall:
        labels = self.job.settings(Space(self.job).axis_values(step.point)).labels(self.job.axes)
        shown = {name: text for name, text in labels.items() if not step.timing or name in ("devices", "batch")}
        needs = None if self._is_of_unknown_length(step, evidence) else self._needs(step, evidence)
        return Shortfall(purpose=step.purpose, run=trial_name(shown), needs=needs)

    def _too_small(self, step: Step, evidence: Evidence, state: SweepState) -> InputError:
        problem = "is too small for one trial, so none was started."
        if not (step.timing or state.out_of_budget) and (needs := self._needs(step, evidence)):
            problem += f" At batch={step.point.batch} on {counted(step.point.devices, 'device')}, one takes at least"
            problem += f" {_in_units(needs)}."
        return self.job.error("budget", f"{problem} The sweep has used {_in_units(state.spent)} so far. Raise it.")

    def _nothing_runs(self, evidence: Evidence, reasons: list[str]) -> InputError:
        failed = [f"{each.trial.name}: {each.reason or 'too few steps to time'}" for each in evidence.findings.timings]
        causes = [*failed, *reasons, "No batch size suits the device counts."]
        return InputError(f"plan: auto found no layout that runs. {causes[0]}")

    def _derived_best(self, evidence: Evidence, state: SweepState) -> list[TrialRecord]:
        """Returns a derived record of the best option that one may stand for, if no real trial has confirmed it."""
        frontier, candidates = evidence.frontier, {}
        for option in frontier.options:
            training = option.source.reached[0] if option.source.reached else option.source.typical
            checked = training.trial.settings.command or training.equivalence or option.point.measured[0].equivalence
            if option.own or (checked and may_derive(training, option.point.measured[0])):
                candidates[option] = training
        if not (best := frontier.best(list(candidates))) or best.own:
            return []
        (batch, lr), training = recipe_of(best), candidates[best]
        spec = self._spec(Point(batch=batch, devices=best.devices, lr=lr, seed=training.trial.settings.seed), False)
        if isinstance(spec, str):
            return []
        trial = derived(spec.trial)
        return [state.records.get(trial.key) or derive(trial, training, best.point.measured[0])]


def _in_units(amount: Amount) -> str:
    """Returns an amount in the units of a budget."""
    return f"{amount.seconds / 60:,.2f} min and {amount.device_seconds / 3600:,.3f} device-hours"
