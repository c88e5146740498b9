"""Planners, which choose the trials of a sweep. A new one is a subclass of `Planner` and a line in `PLANNERS`.

Its name also goes into the choices of `plan` in `job/schema.py`, which checks jobs without importing the planners.
"""

from raydp.planners.auto.planner import AutoPlanner
from raydp.planners.factored import FactoredPlanner
from raydp.planners.grid import GridPlanner
from raydp.planners.planner import Planner
from raydp.planners.search import SearchPlanner

# The keys are the values of a job's `plan`, except that a job with a `search` section gets "search".
PLANNERS: dict[str, type[Planner]] = {
    "full": GridPlanner,
    "factored": FactoredPlanner,
    "search": SearchPlanner,
    "auto": AutoPlanner,
}
