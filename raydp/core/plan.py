"""What a planner is told, what it answers, and the listeners that follow a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from raydp.core.budget import Amount, Shortfall
from raydp.core.events import Event
from raydp.core.records import Trial, TrialRecord
from raydp.core.resources import ResourceRequest
from raydp.core.spec import TrialSpec

POINT_TAG = "raydp.point"  # on each searched trial's run: its number in the search, and its parameters


@dataclass(kw_only=True)
class SweepState:
    """What has happened in a sweep so far, before a resume as well. Only the driver changes it."""

    records: dict[str, TrialRecord] = field(default_factory=dict)  # by key, of the trials that will not run again
    running: set[str] = field(default_factory=set)
    tags: dict[str, Mapping[str, str]] = field(default_factory=dict)  # by key, of the trials that have been planned
    seconds: float = 0.0  # of wall time that the sweep has used
    spent: Amount = field(default_factory=Amount)  # of its budget, on trials and on all else that held devices
    out_of_budget: bool = False  # the driver had to cancel work, so no more can start

    def has_begun(self, key: str) -> bool:
        """Returns whether the trial with that key is running or has a record."""
        return key in self.records or key in self.running


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A planner's answer: the sweep's trials as far as they are known, with those that have run, in order.

    The driver runs each `TrialSpec` that has not begun. A `TrialRecord` is a result that needs no training.
    """

    trials: Sequence[TrialSpec | TrialRecord]
    expected: Sequence[ResourceRequest] = ()  # for each trial that will come but is not known yet, as an estimate
    total: int | None = None  # the most trials that there can be, without timing runs; None if there is no limit
    notes: Sequence[str] = ()  # for the user; the driver logs each one once
    refusals: Sequence[str] = ()  # why trials that cannot run were left out; the driver logs the first few of a sweep
    open_ended: bool = False  # nothing tells how many trials will follow, and `expected` only keeps replicas warm
    shortfall: Shortfall | None = None  # what the planner leaves undone for lack of budget

    def waiting(self, state: SweepState) -> list[TrialSpec | TrialRecord]:
        """Returns the trials that have not begun, with those that need no training first."""
        waiting = (each for each in self.trials if not state.has_begun(each.trial.key))
        return sorted(waiting, key=lambda each: isinstance(each, TrialSpec))

    def pending_resources(self, state: SweepState) -> list[ResourceRequest]:
        """Returns the resources that each trial needs that has yet to start. For a search, this is an estimate."""
        specs = (each for each in self.waiting(state) if isinstance(each, TrialSpec) and not each.skip_reason)
        return [*(spec.resources for spec in specs), *self.expected]

    def records(self, state: SweepState) -> list[TrialRecord]:
        """Returns the records of the plan's trials that have ended."""
        return [state.records[each.trial.key] for each in self.trials if each.trial.key in state.records]


class Listener:
    """Follows a sweep. A subclass overrides the calls that it needs. It never sees a trial's secrets."""

    def on_plan(self, plan: Plan, state: SweepState) -> None:
        """Is called each time that the planner has answered, which includes after the last trial."""

    def on_start(self, trial: Trial, tags: Mapping[str, str]) -> None:
        """Is called when a trial begins, also one that is skipped or derived."""

    def on_events(self, trial: Trial, *events: Event) -> None:
        """Is called from the trial's own thread with each event, and with the earlier ones when it is resumed."""

    def on_end(self, record: TrialRecord) -> None:
        """Is called when a trial has ended, with any status."""

    def files(self) -> dict[str, bytes]:
        """Returns files to store with the sweep's run, by name. It is called once, after the last trial."""
        return {}
