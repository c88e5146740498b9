"""`search:`: trials at the points that Optuna proposes, and the timings that give them a scaling efficiency."""

import dataclasses
import json
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from raydp.analysis.pruning import stop_rule
from raydp.analysis.scaling import family
from raydp.cluster.placement import ResourceRequest
from raydp.core.errors import InputError
from raydp.core.home import home
from raydp.core.records import TrialRecord
from raydp.driver.resolved_job import ResolvedJob
from raydp.driver.resolver import Fitted, Fitter
from raydp.job.schema import MAX_TRIALS
from raydp.planners.grid import Agenda
from raydp.planners.search_space import Params, Space
from raydp.planners.study import Sampler, StudyFile

POINT_TAG = "raydp.point"
STUDY_FILE = "study.log"


class Searching(Agenda):
    def __init__(
        self,
        plan: ResolvedJob,
        corners: Sequence[Fitted],
        kept: dict[str, TrialRecord],
        tags: Mapping[str, Mapping[str, str]],
        fitter: Fitter,
        tell: Callable[[str], None],
    ) -> None:
        """`tags` are those of an earlier driver's runs, by key."""
        super().__init__((), kept)
        assert plan.job.search
        self._plan, self._search, self._fitter, self._tell = plan, plan.job.search, fitter, tell
        self.total = self._search.trials
        self._space = Space(plan.job)
        self._sampler = Sampler(self._space, self._search, plan.info(), plan.grid[0].seed)
        self._file: StudyFile | None = None
        self._params: dict[str, Params] = {}  # by key
        self._needs = sorted({each.need for each in corners if not each.obstacle}, key=lambda need: -need.devices)
        counts = plan.job.axes.get("devices", [])
        self._fewest = min(counts) if len(counts) > 1 else 1
        self._timed: set[str] = set()  # the families that have a trial or a timing at the fewest devices
        self._said: set[str] = set()
        self._exhausted = False
        earlier = [(json.loads(each[POINT_TAG]), key) for key, each in tags.items() if POINT_TAG in each]
        for point, key in sorted(earlier, key=lambda each: each[0]["number"]):
            if (fitted := self._fitted(point["params"])) and fitted.trial.key == key:
                self._take(fitted, point["params"])
        self._began = time.monotonic()

    def begin(self, sweep_id: str) -> None:
        self._file = StudyFile(home() / "studies" / f"{sweep_id}.log", self._space, self._plan.info())
        for record in self.records():
            self.ended(record)
        spent = sum(record.wall_seconds or 0 for record in self.records())
        self._began = time.monotonic() - spent / self._plan.job.max_concurrent

    def next(self) -> Fitted | None:
        if not self._waiting and self._trials_left():
            self._draw()
        fitted = super().next()
        if fitted and self._search.prune and not fitted.trial.timing:
            limit = stop_rule(
                self.records(), self._search.objective, fitted.settings.target_accuracy, fitted.need.devices
            )
            return dataclasses.replace(fitted, assignment=dataclasses.replace(fitted.assignment, stop_rule=limit))
        return fitted

    def ended(self, record: TrialRecord) -> None:
        super().ended(record)
        if (params := self._params.get(record.trial.key)) is None or record.status == "interrupted":
            return
        assert self._file
        self._sampler.tell(params, record)
        self._file.add(params, record)
        settings = self.trials[record.trial.key].settings
        if record.speed and family(settings) not in self._timed:
            timing = self._fitter.timing(dataclasses.replace(settings, devices=self._fewest))
            self._timed.add(family(settings))
            if settings.devices > self._fewest and not timing.obstacle:
                self._add(timing)

    def coming(self) -> list[ResourceRequest]:
        left = self._trials_left()
        return [*super().coming(), *(self._needs[turn % len(self._needs)] for turn in range(left))]

    def files(self) -> dict[str, bytes]:
        return {STUDY_FILE: self._file.path.read_bytes()} if self._file and self._file.path.exists() else {}

    def _trials_left(self) -> int:
        """Under a budget of time, an estimate. A trial that has started always gets to end."""
        left = 0 if self._exhausted else max(0, (self._search.trials or MAX_TRIALS) - len(self._params))
        if self._search.minutes and left:
            seconds = 60 * self._search.minutes - (time.monotonic() - self._began)
            lengths = [self.known[key].wall_seconds or 0 for key in self._params if key in self.known]
            fit = math.ceil(seconds / max(statistics.fmean(lengths), 0.01)) if lengths else int(seconds > 0)
            left = min(left, max(fit, not self._params, 0))
        return left

    def _draw(self) -> None:
        spent = {repr(params) for params in self._params.values()}
        for params in self._sampler.proposals(len(self._params)):
            if repr(params) not in spent and (fitted := self._fitted(params)) and fitted.trial.key not in self.trials:
                self._take(fitted, params)
                if self._waiting:
                    return
                self.ended(self.known[fitted.trial.key])  # the sweep ran it before it was a search
                if not self._trials_left():
                    return
            spent.add(repr(params))
        self._exhausted = True
        self._tell("The search has tried every point that can run here.")

    def _fitted(self, params: Params) -> Fitted | None:
        """None for a point that cannot run, which costs none of the budget."""
        if (point := self._space.point(params)) is None:
            return None
        try:
            fitted = self._fitter.fit(self._plan.settings(point))
        except InputError as error:
            problem = str(error)
        else:
            if not (problem := fitted.obstacle or ""):
                return fitted
        if problem not in self._said and len(self._said) < 5:
            self._said.add(problem)
            self._tell(f"The search passes over a point: {problem}")
        return None

    def _take(self, fitted: Fitted, params: Params) -> None:
        point = json.dumps({"number": len(self._params), "params": params})
        self._params[fitted.trial.key] = params
        self._add(dataclasses.replace(fitted, tags={POINT_TAG: point}))
