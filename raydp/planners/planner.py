"""The interface of a planner."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raydp.core.plan import Plan, SweepState
from raydp.core.settings import Settings
from raydp.core.spec import TrialSpec
from raydp.job.job import JobSpec


@dataclass(frozen=True, kw_only=True)
class Planner(abc.ABC):
    """Chooses the trials of a sweep. A subclass implements `ask`."""

    job: JobSpec
    grid: Sequence[TrialSpec]  # one for each combination of the axes' values; a range contributes only its two ends
    resolve: Callable[[Settings], TrialSpec]  # makes any other settings into a trial for this cluster
    resolve_timing: Callable[[Settings], TrialSpec]  # or into a timing run

    @abc.abstractmethod
    def ask(self, state: SweepState) -> Plan:
        """Returns the sweep's trials as far as they follow from `state`. The driver asks whenever one could start.

        It changes nothing, and gives the same answer for the same state. So resuming needs no code of its own.
        """
