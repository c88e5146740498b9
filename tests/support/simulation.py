"""Runs the real `plan: auto` on a made-up or recorded problem, with no cluster and on a simulated clock."""

import dataclasses
import math
import random
from pathlib import Path

from raydp.analysis.findings import Findings
from raydp.core.budget import Amount
from raydp.core.equivalence import Verdict
from raydp.core.events import RankInfo, TrialStarted
from raydp.core.identity import identify
from raydp.core.plan import SweepState
from raydp.core.records import Evaluation, Speed, SweepInfo, TrialRecord
from raydp.core.resources import ResourceRequest
from raydp.core.spec import Source, StopRule, TrialSpec, timing_steps
from raydp.core.standing import Standing
from raydp.job.document import Document
from raydp.job.job import JobSpec
from raydp.planners.auto.planner import AutoPlanner

SOURCE = Source(module="simulated", function="build", digest="0")
RANK = RankInfo(host="host", address="127.0.0.1", node_id="node", device="simulated", threads=1, cores=1)


class Problem:
    """What a trial would do. A subclass gives the times and the scores."""

    higher_is_better = True
    train_samples = None
    start_seconds = 0.0

    def step_seconds(self, batch, devices):
        """Returns the time of a step, or None if the layout does not exist. It may raise MemoryError."""
        raise NotImplementedError

    def failure(self, settings):
        """Returns the reason why a trial fails although its timing run did not, if it does."""

    def scores(self, settings):
        """Returns the step and the score of each evaluation, or None if there is no such trial. NaN diverges."""
        raise NotImplementedError


class Simulation:
    """One sweep. `run` may be called again, with other keys, to resume it."""

    def __init__(self, problem, **keys):
        self.problem, self.keys, self.state, self.order = problem, keys, SweepState(), []

    def run(self, runs=math.inf, **changes):
        """Runs until the planner is done, or for that many runs, and returns the findings."""
        self.keys |= changes
        job = JobSpec(Document({"workload": "simulated.py:build", "plan": "auto"} | self.keys, {(): "Job"}), Path())
        self.job = job
        planner = AutoPlanner(job=job, grid=[], resolve=self._resolve, resolve_timing=lambda s: self._resolve(s, True))
        kept = {key: each for key, each in self.state.records.items() if each.status not in ("interrupted", "failed")}
        state = self.state = SweepState(records=kept, spent=self.state.spent)
        while (waiting := (plan := planner.ask(state)).waiting(state)) and runs:
            record = waiting[0] if isinstance(waiting[0], TrialRecord) else self._execute(waiting[0])
            state.records[record.trial.key], runs = record, runs - 1
            self.order.append(record)
        auto = dataclasses.replace(job.auto, spent=state.spent, shortfall=plan.shortfall)
        facts = {"axes": job.axes, "ranges": job.ranges, "target": job.target, "price": job.price, "auto": auto}
        info = SweepInfo(name="job", objective=job.objective, command=("job.yaml",), ended=not waiting, **facts)
        return Findings(info, plan.records(state))

    def _resolve(self, settings, timing=False):
        try:
            exists = self.problem.step_seconds(settings.global_batch, settings.devices) is not None
        except MemoryError:
            exists = True
        exists = exists and (timing or self.problem.scores(settings) is not None)
        return TrialSpec(
            trial=identify(settings, self.job.axes, SOURCE, timing),
            settings=settings,
            source=SOURCE,
            resources=ResourceRequest(devices=settings.devices),
            stop_rule=StopRule(timing=timing),
            skip_reason=None if exists else "The problem has no such run.",
        )

    def _execute(self, spec):
        """Returns the run's record. As the driver does, it cuts the run short where the budget ends."""
        record, devices = self._whole_run(spec), spec.settings.devices
        left = self.job.budget.seconds_left(self.state.spent, devices)
        if record.wall_seconds > left:
            self.state.out_of_budget = True
            record = TrialRecord(trial=spec.trial, status="interrupted", ranks=record.ranks, wall_seconds=left)
        self.state.spent += Amount.on(devices, record.wall_seconds)
        return record

    def _whole_run(self, spec):
        problem, settings, batch = self.problem, spec.settings, spec.settings.global_batch
        common = {"trial": spec.trial, "ranks": (RANK,) * settings.devices}
        try:
            seconds = problem.step_seconds(batch, settings.devices)
        except MemoryError:
            return TrialRecord(status="failed", reason="Out of memory.", wall_seconds=problem.start_seconds, **common)
        if reason := not spec.trial.timing and problem.failure(settings):
            return TrialRecord(status="failed", reason=reason, wall_seconds=problem.start_seconds, **common)
        facts = {"higher_is_better": problem.higher_is_better, "train_samples": problem.train_samples}
        started = TrialStarted(total_steps=None, metrics=("score",), metric_is_named=True, **facts)
        standing, evaluations, status = Standing(settings, started, spec.stop_rule), [], "finished"
        steps, scores = timing_steps(settings.max_steps), [] if spec.trial.timing else problem.scores(settings)
        for steps, score in scores:
            if math.isnan(score):
                status = "diverged"
                break
            evaluations.append(Evaluation(step=steps, metrics={"score": score}, samples=steps * batch))
            progress, is_last = settings.progress(steps, steps * batch, problem.train_samples), steps == scores[-1][0]
            standing.add({"score": score}, progress=progress, seconds=0, samples=steps * batch, is_last=is_last)
            if standing.stops:
                status = "pruned" if standing.pruned else status
                break
        return TrialRecord(
            status=status,
            started=started,
            steps=steps,
            evaluations=tuple(evaluations),
            speed=None if status == "diverged" else Speed(samples_per_sec=batch / seconds),
            wall_seconds=problem.start_seconds + steps * seconds,
            equivalence=Verdict() if settings.devices > 1 else None,
            chance=getattr(problem, "chance", None),
            **common,
        )


@dataclasses.dataclass(kw_only=True)
class Textbook(Problem):
    """A model that follows S(B) = S_min + E_min / B, and whose score is 0.9 once it has had the samples that it needs.

    The best lr is `lr` at a batch of 64, and grows with the batch by `lr_exponent`. Four times as much diverges.
    """

    critical: float = 256
    lr: float = 0.1
    lr_exponent: float = 0.5
    least_samples: float = 50_000
    noise: float = 0.0
    memory: float = math.inf  # in samples on one device
    sync_seconds: float = 0.004
    start_seconds: float = 0.5
    train_samples: int = 1_000_000
    chance: float = 0.1

    def step_seconds(self, batch, devices):
        if batch / devices > self.memory:
            raise MemoryError
        return 0.005 + 0.001 * batch / devices + self.sync_seconds * math.log2(devices)

    def best_lr(self, batch):
        return self.lr * (batch / 64) ** self.lr_exponent

    def needed(self, batch, lr):
        return self.least_samples * (1 + batch / self.critical) * math.cosh(math.log(lr / self.best_lr(batch)))

    def score(self, settings, samples, luck):
        if settings.lr > 4 * self.best_lr(settings.global_batch):
            return math.nan
        return 1 - 0.9 / (1 + 8 * samples / self.needed(settings.global_batch, settings.lr) / luck)

    def scores(self, settings):
        batch, count = settings.global_batch, round(settings.evals_per_epoch * settings.epochs)
        luck = random.Random(f"{batch} {settings.lr} {settings.seed}").lognormvariate(0, self.noise)
        steps = {math.ceil(settings.total_steps(self.train_samples) * turn / count) for turn in range(1, count + 1)}
        return [(step, self.score(settings, step * batch, luck)) for step in sorted(steps)]

    def seconds(self, batch, devices, lr=None):
        """Returns the true time to a score of 0.9, by default at the best lr."""
        return self.needed(batch, lr or self.best_lr(batch)) / batch * self.step_seconds(batch, devices)
