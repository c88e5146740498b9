"""`search:`, which runs trials at the points that Optuna proposes."""

import contextlib
import dataclasses
import functools
import json
import math
import statistics
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from raydp.analysis.best import scored
from raydp.analysis.findings import Findings
from raydp.analysis.pruning import pruning_rule
from raydp.core.errors import InputError
from raydp.core.identity import derived, speed_key, training_key
from raydp.core.plan import POINT_TAG, Plan, SweepState
from raydp.core.records import SweepInfo, TrialRecord
from raydp.core.spec import TrialSpec
from raydp.job.schema import MAX_TRIALS
from raydp.planners.factored import derive, may_derive
from raydp.planners.planner import Planner

if TYPE_CHECKING:
    from raydp.planners.search_space import SearchSpace

Params = dict[str, Any]  # a point, as Optuna and MLflow store it: plain, short and free of secrets


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Point:
    """A point of the search, with its trial and the timing runs that could complete that trial's scaling curve."""

    number: int
    params: Params
    spec: TrialSpec
    baseline: TrialSpec  # at the fewest devices
    layouts: dict[int, tuple[TrialSpec, TrialSpec]]  # by device count: the same training there, and its timing run


Points = dict[str, _Point]  # by the trial's key, in the order that they were drawn


class SearchPlanner(Planner):
    """Draws one point at a time, and adds the timing runs that give each trial a scaling efficiency.

    The sampler picks a point's device count as it picks any other value, so the best point may have a poor one. In the
    end, the best point is therefore timed on the job's other device counts, and derived on the one that suits it.
    """

    def ask(self, state: SweepState) -> Plan:
        """Returns the trials at the points so far, and a new one if none of those is waiting."""
        total, points, refusals = self._space.search.trials, self._earlier_points(state), list[str]()
        trials, notes = list(self._trials(points, state)), list[str]()
        while not notes and all(state.has_begun(spec.key) for spec in trials) and self._points_left(points, state):
            if point := self._draw(points, state, refusals):
                points[point.spec.key] = point
                trials = list(self._trials(points, state))
            else:
                notes.append("The search has tried every point that can run here.")
        if notes or not self._points_left(points, state):
            runs = self._with_timing_runs(trials, points, state)
            ended = all(run.key in state.records for run in runs)
            last = self._best_layout([state.records[run.key] for run in runs], points, state) if ended else []
            total = total and total + sum(isinstance(each, TrialRecord) for each in last)
            return Plan(trials=[*runs, *last], total=total, notes=notes, refusals=refusals)
        corners = {spec.resources for spec in self.grid if not spec.skip_reason}
        largest_first = sorted(corners, key=lambda resources: -resources.devices)  # so that the largest stays warm
        expected = [largest_first[turn % len(corners)] for turn in range(self._points_left(points, state))]
        return Plan(trials=trials, expected=expected, total=total, refusals=refusals)

    @functools.cached_property
    def _space(self) -> "SearchSpace":
        from raydp.planners.search_space import SearchSpace  # Optuna is slow to import, and only a search needs it

        return SearchSpace(self.job)

    @functools.cached_property
    def _point(self) -> Callable[[str], _Point | str]:
        """`_resolve_point` with a cache, as each call of `ask` needs all the earlier points again."""
        return functools.cache(self._resolve_point)

    def _resolve_point(self, tag: str) -> _Point | str:
        """Returns the point that a run's tag describes, or else the reason why it cannot run."""
        stored, counts = json.loads(tag), self.job.axes.get("devices", [])
        if (values := self._space.axis_values(stored["params"])) is None:
            return "it lies outside the job's axes."
        try:
            spec = dataclasses.replace(self.resolve(self.job.settings(values)), tags={POINT_TAG: tag})
        except InputError as error:
            return str(error)
        baseline = self.resolve_timing(dataclasses.replace(spec.settings, devices=min(counts) if counts[1:] else 1))
        layouts = {}
        for count in counts:
            with contextlib.suppress(InputError):
                other = self.resolve(self.job.settings(values | {"devices": count}))
                if not other.skip_reason and training_key(other.settings) == training_key(spec.settings):
                    layouts[count] = other, self.resolve_timing(other.settings)
        return spec.skip_reason or _Point(**stored, spec=spec, baseline=baseline, layouts=layouts)

    def _earlier_points(self, state: SweepState) -> Points:
        """Returns the points in the runs' tags, numbered anew without those that an edit of the job has left behind."""
        tagged = ((key, self._point(tags[POINT_TAG])) for key, tags in state.tags.items() if POINT_TAG in tags)
        kept = [point for key, point in tagged if isinstance(point, _Point) and point.spec.key == key]
        ordered = enumerate(sorted(kept, key=lambda point: point.number))
        numbered = (point if point.number == n else self._point(_tag(n, point.params)) for n, point in ordered)
        return {point.spec.key: point for point in numbered if isinstance(point, _Point)}

    def _trials(self, points: Points, state: SweepState) -> Iterator[TrialSpec]:
        """Yields the trial at each point, and after it a timing run if it has no baseline at the fewest devices."""
        search, ended = self._space.search, [state.records[key] for key in points if key in state.records]
        timed = {record.trial.key: points[record.trial.key].baseline for record in ended if record.speed}
        needless = {run.key for key, run in timed.items() if points[key].spec.settings.devices == run.settings.devices}
        listed = set()
        for key, point in points.items():
            if search.prune and not state.has_begun(key):
                rule = pruning_rule(ended, search.objective, self.job.target, point.spec.resources.devices)
                yield dataclasses.replace(point.spec, stop_rule=rule)
            else:
                yield point.spec
            if (run := timed.get(key)) and run.key not in listed:
                listed.add(run.key)
                if state.has_begun(run.key) or not (run.key in needless or run.skip_reason):
                    yield run

    def _with_timing_runs(self, trials: list[TrialSpec], points: Points, state: SweepState) -> list[TrialSpec]:
        """Returns `trials` with the timing runs that have begun for whichever point was the best."""
        timings = (timing for point in points.values() for _, timing in point.layouts.values())
        runs = {spec.key: spec for spec in trials}
        return [
            *trials,
            *{run.key: run for run in timings if state.has_begun(run.key) and run.key not in runs}.values(),
        ]

    def _best_layout(
        self, records: list[TrialRecord], points: Points, state: SweepState
    ) -> list[TrialSpec | TrialRecord]:
        """Returns the next timing run that the best point needs, or else its record on a better device count.

        Every point competes on each device count at which its speed is known.
        """
        timed = sorted((each for each in records if each.speed), key=lambda each: -len(each.caveats))
        sources = {(speed_key(each.trial.settings), each.trial.settings.devices): each for each in timed}
        keys, candidates, missing = {each.trial.key for each in records}, [], dict[str, TrialSpec]()
        for record in (each for each in scored(records) if each.trains_as_one_device and each.trial.key in points):
            for count, (spec, timing) in points[record.trial.key].layouts.items():
                source = sources.get((speed_key(spec.trial.settings), count))
                if not source and not keys & {spec.key, timing.key}:
                    missing.setdefault(record.trial.key, timing)
                checked = source and (record.equivalence or source.equivalence)  # an earlier release made no check
                if source and checked and spec.key not in keys and may_derive(record, source):
                    trial = derived(spec.trial)
                    candidates.append(state.records.get(trial.key) or derive(trial, record, source))
        if not (chosen := self._recommended([*records, *candidates])):
            return []
        needed = missing.get(chosen.trained_key)
        return [needed] if needed else [each for each in candidates if each is chosen]

    def _recommended(self, records: list[TrialRecord]) -> TrialRecord | None:
        job = self.job
        info = SweepInfo(name=job.name, axes=dict(job.axes), target=job.target, objective=self._space.search.objective)
        return Findings(info, records).recommended

    def _points_left(self, points: Points, state: SweepState) -> int:
        """Returns how many more points to draw. Under a budget of time it is an estimate, and the first always runs."""
        search = self._space.search
        left = max(0, (search.trials or MAX_TRIALS) - len(points))
        if not search.minutes:
            return left
        seconds = 60 * search.minutes - state.seconds
        lengths = [state.records[key].wall_seconds or 0 for key in points if key in state.records]
        affordable = math.ceil(seconds / max(statistics.fmean(lengths), 0.01)) if lengths else int(seconds > 0)
        return min(left, max(affordable, 0 if points else 1))

    def _draw(self, points: Points, state: SweepState, refusals: list[str]) -> _Point | None:
        """Returns a new point that can run, or None. For each one that cannot, it adds the reason to `refusals`."""
        results = [(point.params, state.records[key]) for key, point in points.items() if key in state.records]
        tried = [point.params for point in points.values()]
        for params in self._space.proposals(len(points), results):
            if params not in tried:
                if isinstance(point := self._point(_tag(len(points), params)), str):
                    refusals.append(f"The search passes over a point: {point}")
                elif point.spec.key not in points:
                    return point
                tried.append(params)
        return None


def _tag(number: int, params: Params) -> str:
    return json.dumps({"number": number, "params": params})
