"""`plan: full`, the default."""

import functools

from raydp.core.plan import Plan, SweepState
from raydp.core.spec import TrialSpec
from raydp.planners.planner import Planner


class GridPlanner(Planner):
    """Trains every combination of the axes' values."""

    def ask(self, state: SweepState) -> Plan:
        """Returns the whole grid, and those of its timing runs that another plan has made in this sweep."""
        was_timed = any(record.trial.timing for record in state.records.values())
        timings = [run for key, run in self._timing_runs.items() if key in state.records] if was_timed else []
        return Plan(trials=[*self.grid, *timings], total=len(self.grid))

    @functools.cached_property
    def _timing_runs(self) -> dict[str, TrialSpec]:
        runs = (self.resolve_timing(spec.settings) for spec in self.grid if not spec.skip_reason)
        return {run.key: run for run in runs}
