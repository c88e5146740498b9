"""`plan: full`, the default."""

from raydp.core.plan import Plan, SweepState
from raydp.planners.planner import Planner


class GridPlanner(Planner):
    """Trains every combination of the axes' values."""

    def ask(self, state: SweepState) -> Plan:
        """Returns the whole grid, whatever has run."""
        return Plan(trials=self.grid, total=len(self.grid))
