"""What a sweep runs next. This one is the full grid; a factored plan and a search decide as results come."""

from collections import deque
from collections.abc import Iterable

from raydp.cluster.placement import ResourceRequest
from raydp.core.records import TrialRecord
from raydp.driver.resolver import Fitted


class Agenda:
    def __init__(self, trials: Iterable[Fitted], kept: dict[str, TrialRecord]) -> None:
        self.known = dict(kept)  # by key: what an earlier driver left, and what has ended since
        self.trials: dict[str, Fitted] = {}
        self._waiting: deque[Fitted] = deque()
        for fitted in trials:
            self._add(fitted)
        self.total: int | None = len(self.trials)

    def _add(self, fitted: Fitted) -> None:
        if fitted.trial.key not in self.trials and fitted.trial.key not in self.known:
            self._waiting.append(fitted)
        self.trials.setdefault(fitted.trial.key, fitted)

    def keys(self) -> list[str]:
        """Of the sweep's trials so far, in the order that they are shown."""
        return list(self.trials)

    def records(self) -> list[TrialRecord]:
        return [self.known[key] for key in self.keys() if key in self.known]

    def begin(self, sweep_id: str) -> None:
        """Called once the sweep has its run in MLflow."""

    def next(self) -> Fitted | None:
        """None while nothing can start. The sweep is over when nothing is running either."""
        return self._waiting.popleft() if self._waiting else None

    def ended(self, record: TrialRecord) -> None:
        self.known[record.trial.key] = record

    def derivable(self) -> list[TrialRecord]:
        """Records that follow from those known, and are not known themselves yet."""
        return []

    def coming(self) -> list[ResourceRequest]:
        """One for each trial that has yet to start, as far as that can be told."""
        return [fitted.need for fitted in self._waiting if not fitted.obstacle]

    def files(self) -> dict[str, bytes]:
        """To be stored with the sweep."""
        return {}
