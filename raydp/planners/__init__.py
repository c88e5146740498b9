"""Planners, which choose the trials of a sweep. A new one is a subclass of `Planner` and a line in `PLANNERS`."""

from raydp.planners.factored import FactoredPlanner
from raydp.planners.grid import GridPlanner
from raydp.planners.planner import Planner
from raydp.planners.search import SearchPlanner

# By the job's `plan`. A job with a `search` gets the last one.
PLANNERS: dict[str, type[Planner]] = {"full": GridPlanner, "factored": FactoredPlanner, "search": SearchPlanner}
