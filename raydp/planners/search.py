"""`search:`, which runs trials at the points that Optuna proposes."""

import dataclasses
import functools
import json
import math
import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from raydp.analysis.pruning import pruning_rule
from raydp.core.errors import InputError
from raydp.core.identity import speed_key
from raydp.core.plan import Plan, SweepState
from raydp.core.spec import TrialSpec
from raydp.job.schema import MAX_TRIALS
from raydp.planners.planner import Planner

if TYPE_CHECKING:
    from raydp.planners.search_space import SearchSpace

POINT_TAG = "raydp.point"  # on each searched trial's run: its number in the search, and its parameters
MAX_NOTES = 5

Params = dict[str, Any]  # a point, as Optuna and MLflow store it: plain, short and free of secrets
Points = dict[str, tuple[Params, TrialSpec]]  # by the trial's key, in the order that they were drawn


class SearchPlanner(Planner):
    """Draws one point at a time, and adds the timing runs that give each trial a scaling efficiency."""

    def ask(self, state: SweepState) -> Plan:
        """Returns the trials at the points so far, and a new one if none of those is waiting."""
        search, points, notes = self._space.search, self._earlier_points(state), list[str]()
        while all(state.has_begun(spec.key) for spec in self._trials(points, state)) and self._left(points, state):
            if not (point := self._draw(points, state, notes)):
                notes.append("The search has tried every point that can run here.")
                return Plan(trials=list(self._trials(points, state)), total=search.trials, notes=notes)
            points[point[1].key] = point
        corners = {spec.resources for spec in self.grid if not spec.skip_reason}
        largest_first = sorted(corners, key=lambda resources: -resources.devices)  # so that the largest stays warm
        expected = [largest_first[turn % len(corners)] for turn in range(self._left(points, state))]
        return Plan(trials=list(self._trials(points, state)), expected=expected, total=search.trials, notes=notes)

    @functools.cached_property
    def _space(self) -> "SearchSpace":
        from raydp.planners.search_space import SearchSpace  # Optuna is slow to import, and only a search needs it

        return SearchSpace(self.job)

    def _earlier_points(self, state: SweepState) -> Points:
        """Returns the points in the runs' tags, except those that an edit of the job has left behind."""
        tagged = [(json.loads(tags[POINT_TAG]), key) for key, tags in state.tags.items() if POINT_TAG in tags]
        ordered = ((point["params"], key) for point, key in sorted(tagged, key=lambda each: each[0]["number"]))
        return {key: (params, spec) for params, key in ordered if (spec := self._at(params, [])) and spec.key == key}

    def _trials(self, points: Points, state: SweepState) -> Iterator[TrialSpec]:
        """Yields the trial at each point, and after it a timing run if it has no baseline at the fewest devices."""
        search, counts = self._space.search, self.job.axes.get("devices", [])
        fewest, timed = min(counts) if len(counts) > 1 else 1, set()
        for number, (params, spec) in enumerate(points.values()):
            spec = dataclasses.replace(spec, tags={POINT_TAG: json.dumps({"number": number, "params": params})})
            if search.prune and not state.has_begun(spec.key):
                ended = [state.records[key] for key in points if key in state.records]
                rule = pruning_rule(ended, search.objective, self.job.target, spec.resources.devices)
                spec = dataclasses.replace(spec, stop_rule=rule)
            yield spec
            if (record := state.records.get(spec.key)) and record.speed and speed_key(spec.settings) not in timed:
                timed.add(speed_key(spec.settings))
                baseline = self.resolve_timing(dataclasses.replace(spec.settings, devices=fewest))
                # Where trials run side by side, a later one may have ended first, and have asked for it.
                if (spec.settings.devices > fewest and not baseline.skip_reason) or state.has_begun(baseline.key):
                    yield baseline

    def _left(self, points: Points, state: SweepState) -> int:
        """Returns how many more points to draw. Under a budget of time it is an estimate, and the first always runs."""
        search = self._space.search
        left = max(0, (search.trials or MAX_TRIALS) - len(points))
        if not search.minutes:
            return left
        seconds = 60 * search.minutes - state.seconds
        lengths = [state.records[key].wall_seconds or 0 for key in points if key in state.records]
        fit = math.ceil(seconds / max(statistics.fmean(lengths), 0.01)) if lengths else int(seconds > 0)
        return min(left, max(fit, 0 if points else 1))

    def _draw(self, points: Points, state: SweepState, notes: list[str]) -> tuple[Params, TrialSpec] | None:
        """Returns a point that has not been tried and can run, or None if there seems to be none."""
        results = [(params, state.records[key]) for key, (params, _) in points.items() if key in state.records]
        tried = [params for params, _ in points.values()]
        for params in self._space.proposals(len(points), results):
            if params not in tried:
                if (spec := self._at(params, notes)) and spec.key not in points:
                    return params, spec
                tried.append(params)
        return None

    def _at(self, params: Params, notes: list[str]) -> TrialSpec | None:
        """Returns the trial at a point. If it cannot run, this returns None and adds the reason to `notes`."""
        if (values := self._space.axis_values(params)) is None:
            return None
        try:
            spec = self.resolve(self.job.settings(values))
            if spec.skip_reason:
                raise InputError(spec.skip_reason)
        except InputError as error:
            if (note := f"The search passes over a point: {error}") not in notes and len(notes) < MAX_NOTES:
                notes.append(note)
            return None
        return spec
