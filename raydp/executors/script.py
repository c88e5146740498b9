"""Runs a trial as the user's own script, with one process for each rank."""

import dataclasses
import math
import uuid
from collections import deque
from collections.abc import Generator, Iterator, Sequence

from raydp.cluster.pool import ReplicaPool
from raydp.cluster.replica_group import ReplicaGroup
from raydp.cluster.script_group import ScriptGroup
from raydp.cluster.script_messages import RankReport, RankResult
from raydp.core.events import Contended, Evaluated, Event, Logged, TrialFailed, TrialFinished, TrialStarted
from raydp.core.home import home
from raydp.core.network import network_of_group
from raydp.core.spec import OPEN_TIMING_STEPS, TrialSpec
from raydp.core.standing import Standing
from raydp.executors.group import attempt_on_group
from raydp.executors.script_findings import script_facts, shared_files, unmeasured
from raydp.executors.script_steps import ScriptSteps

POLL_SECONDS = 1.0  # each poll takes a few milliseconds from cores that the ranks may be using
STOPPING_POLL_SECONDS = 0.25  # where a score may end the trial


class ScriptExecutor:
    """Takes actors from the pool, has each start its rank, and turns their reports into events."""

    def __init__(self, pool: ReplicaPool) -> None:
        self._pool = pool

    def run(self, spec: TrialSpec, checkpoint: bytes | None) -> Generator[Event, None, None]:
        """Yields the events of one attempt. A script has no checkpoint, so every attempt starts it afresh."""
        return attempt_on_group(self._pool, spec, lambda group: self._run_ranks(group, spec))

    def _run_ranks(self, group: ReplicaGroup, spec: TrialSpec) -> Generator[Event, None, None]:
        ranks = ScriptGroup(group, home() / "scripts" / f"{spec.key}-{uuid.uuid4().hex[:6]}")
        try:
            for event in _Attempt(spec, ranks).events():
                if isinstance(event, TrialFinished) and self._pool.is_contended(group):
                    yield Contended()
                yield event
        except BaseException:
            ranks.abandon()
            raise


class _Attempt:
    """Follows the ranks from their start to their end, and stops them early where the trial says so."""

    def __init__(self, spec: TrialSpec, ranks: ScriptGroup) -> None:
        assert spec.source.script
        self._spec, self._script, self._ranks = spec, spec.source.script, ranks
        settings, timing = spec.settings, spec.stop_rule.timing
        self._max_steps = settings.max_steps
        if timing:
            self._max_steps = min(settings.max_steps or OPEN_TIMING_STEPS, OPEN_TIMING_STEPS)
        self._metric = None if timing else self._script.metric
        self._started = TrialStarted(
            total_steps=self._max_steps or settings.steps,
            metrics=(self._metric.name,) if self._metric else (),
            higher_is_better=self._metric.higher_is_better if self._metric else True,
            metric_is_named=True,
        )
        self._steps = ScriptSteps(settings.devices)
        self._values: list[list[tuple[int, float]]] = [[] for _ in range(settings.devices)]
        self._unreported = deque[tuple[int, float]]()  # rank 0's values, until every rank has reported their step
        self._loader_length: int | None = None
        self._standing, self._stopping = Standing(settings, self._started, spec.stop_rule), False

    def events(self) -> Iterator[Event]:
        """Yields all the events after `RanksPlaced`."""
        rule, settings = self._spec.stop_rule, self._spec.settings
        may_stop = self._max_steps or settings.stop_at_target or rule.may_prune
        self._ranks.start(self._spec, self._script, self._max_steps)
        yield self._started
        while True:
            reports = self._ranks.reports(STOPPING_POLL_SECONDS if may_stop else POLL_SECONDS)
            yield from self._take(reports)
            failure = self._ranks.failure(reports) or self._cannot_stop(reports)
            if failure or all(report.exit or report.facts.get("stopped") for report in reports):
                break
            if not self._stopping and (self._standing.stops or self._steps.diverged):
                self._stopping = True
                self._ranks.stop_together()
        results = self._ranks.end()
        yield from self._take([each.report for each in results], last_step=results[0].steps)
        yield self._logged(results)
        if failure:
            yield TrialFailed(reason=failure)
        else:
            yield from self._finish(results)

    def _cannot_stop(self, reports: Sequence[RankReport]) -> str | None:
        broken = next(filter(None, (report.facts.get("broken") for report in reports if not report.exit)), None)
        if broken and (self._max_steps or self._stopping):
            return f"The script cannot be stopped at a step, because the probe had to turn itself off: {broken}."
        return None

    def _take(self, reports: Sequence[RankReport], last_step: int | None = None) -> Iterator[Event]:
        """Yields the losses, timings and evaluations in the ranks' reports."""
        self._steps.has_loader |= bool(reports[0].facts.get("has_loader"))
        self._loader_length = reports[0].facts.get("loader_length")
        yield from self._steps.add([each.steps for each in reports], [each.lost_seconds for each in reports])
        for values, report in zip(self._values, reports, strict=True):
            values += report.values
        self._unreported += reports[0].values
        if last_step is not None and not self._values[0]:  # some scripts print on their last rank
            self._unreported += next(filter(None, self._values), [])
        known = len(self._steps) if last_step is None else math.inf
        while self._metric and self._unreported and self._unreported[0][0] <= known:
            step, value = self._unreported.popleft()
            if (step or last_step == 0) and not self._standing.stops:
                yield self._evaluated(step, {self._metric.name: value}, is_last=step == last_step)

    def _evaluated(self, step: int, scores: dict[str, float], is_last: bool) -> Evaluated:
        samples = self._steps.samples_by(step)
        _, epoch_samples = self._steps.epoch(self._loader_length) or (None, 1)
        seconds = self._steps.training_seconds
        progress = self._spec.settings.progress(step, samples, epoch_samples)
        self._standing.add(scores, progress=progress, seconds=seconds, samples=samples, is_last=is_last)
        return Evaluated(step=step, metrics=scores, samples=samples, ends_pause=False)

    def _logged(self, results: Sequence[RankResult]) -> Logged:
        """Returns each rank's output, with what the first rank that logs to MLflow has logged."""
        logged = next((each.logged for each in results if each.logged != Logged()), Logged())
        output = {f"output/rank-{rank}.log": each.output for rank, each in enumerate(results)}
        output |= {f"output/rank-{rank}.nccl.log": each.nccl_log for rank, each in enumerate(results) if each.nccl_log}
        tags = logged.tags | {"output_dir": str(self._ranks.output_dir)}
        return dataclasses.replace(logged, files=logged.files | output, tags=tags)

    def _finish(self, results: Sequence[RankResult]) -> Iterator[Event]:
        """Yields the last timings, the start again with all that is now known of it, and the end."""
        steps, settings, told = self._steps, self._spec.settings, results[0].report.facts
        if any(each.report.facts.get("broken") for each in results):  # a part of the steps would give wrong figures
            steps = ScriptSteps(settings.devices)
        yield from steps.window()
        facts = script_facts(settings, steps, results, [values[-1][1] for values in self._values if values])
        steps_per_epoch, train_samples = steps.epoch(self._loader_length) or (None, None)
        measured = {"batch_size": facts.batch_size, "lr": facts.lr}
        yield dataclasses.replace(
            self._started,
            total_steps=len(steps),
            train_samples=train_samples,
            steps_per_epoch=steps_per_epoch,
            parameters=told.get("parameters"),
            gradient_bytes=told.get("gradient_bytes"),
            notes=(*unmeasured(steps, results), *shared_files(self._ranks.changed_originals)),
            own_settings={name: value for name, value in measured.items() if value and not settings.decides(name)},
        )
        printed, never_finite = next(filter(None, self._values), []), 0 < len(steps) == steps.blown_up
        yield TrialFinished(
            step=len(steps),
            diverged=steps.diverged or never_finite or any(math.isnan(value) for _, value in printed[-1:]),
            pruned=self._standing.pruned,
            chance=printed[0][1] if printed[1:] and printed[0][0] == 0 else None,
            peak_memory_bytes=max(each.report.facts.get("peak_memory_bytes", 0) for each in results) or None,
            script=facts,
            network=network_of_group(each.network for each in results) if results[1:] else None,
        )
