"""`plan: factored`: a short timing for each layout, then each training once, on the layout that was fastest."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from raydp.cluster.placement import ResourceRequest
from raydp.core.records import RESULTS, Trial, TrialRecord
from raydp.core.settings import LAYOUT
from raydp.driver.resolver import Fitted, Fitter
from raydp.planners.grid import Agenda


def same_trainings(cells: Sequence[Fitted]) -> list[list[Fitted]]:
    """The cells that can run, grouped where they differ in their layout alone."""
    groups: dict[str, list[Fitted]] = defaultdict(list)
    for cell in (cell for cell in cells if not cell.obstacle):
        groups[cell.settings.without(LAYOUT)].append(cell)
    return list(groups.values())


class Factored(Agenda):
    def __init__(self, cells: Sequence[Fitted], kept: dict[str, TrialRecord], fitter: Fitter) -> None:
        super().__init__((cell for cell in cells if cell.obstacle), kept)
        self.total, self._cells = len(cells), cells
        self._unchosen = same_trainings(cells)
        self._trained_by: dict[str, str] = {}  # by a cell's key, that of the trial that gives its accuracy
        self._timed_by: dict[str, str] = {}
        shared = {cell.trial.key for group in self._unchosen if len(group) > 1 for cell in group}
        for cell in sorted(cells, key=lambda cell: cell.settings.effective_lr):  # the lowest is the last to diverge
            if cell.trial.key in shared and cell.trial.key not in kept:
                self._add(timing := fitter.timing(cell.settings))
                self._timed_by[cell.trial.key] = timing.trial.key
            elif cell.trial.key in shared and (timing := fitter.timing(cell.settings)).trial.key in kept:
                self._add(timing)
        self._choose()

    def _choose(self) -> None:
        def preference(cell: Fitted) -> tuple[bool, float, int]:
            timing = self.known.get(self._timed_by.get(cell.trial.key, ""))
            rate = timing.speed.samples_per_sec if timing and timing.speed else 0
            return cell.trial.key in self.known, rate, cell.need.devices

        if self._unchosen and all(key in self.known for key in self._timed_by.values()):
            for group in self._unchosen:
                self._add(chosen := max(group, key=preference))
                for cell in group:
                    if cell.trial.key in self.known:
                        self._add(cell)
                    elif cell is not chosen:
                        self._trained_by[cell.trial.key] = chosen.trial.key
            self._unchosen = []

    def keys(self) -> list[str]:
        cells = (_derived_key(cell) if cell.trial.key in self._trained_by else cell.trial.key for cell in self._cells)
        return [*cells, *(key for key, fitted in self.trials.items() if fitted.trial.timing)]

    def ended(self, record: TrialRecord) -> None:
        super().ended(record)
        self._choose()

    def derivable(self) -> list[TrialRecord]:
        return [
            _derive(cell, training, self.known[self._timed_by[cell.trial.key]])
            for cell in self._cells
            if (training := self.known.get(self._trained_by.get(cell.trial.key, "")))
            and _derived_key(cell) not in self.known
        ]

    def coming(self) -> list[ResourceRequest]:
        return [*super().coming(), *(max(group, key=lambda cell: cell.need.devices).need for group in self._unchosen)]


def _derived_key(cell: Fitted) -> str:
    """Not the cell's own, which a full plan would train."""
    return f"{cell.trial.key}-derived"


def _derive(cell: Fitted, training: TrialRecord, timing: TrialRecord) -> TrialRecord:
    trial = Trial(_derived_key(cell), f"{cell.trial.name} (derived)", cell.trial.settings)
    if broken := next((each for each in (timing, training) if each.status not in RESULTS), None):
        return TrialRecord(
            trial, "failed", f"{broken.trial.name} gave no result. {broken.reason}", caveats=("derived",)
        )
    assert training.started and timing.started
    return dataclasses.replace(
        timing,
        trial=trial,
        status=training.status,
        reason=training.reason,
        started=dataclasses.replace(timing.started, total_steps=training.started.total_steps),
        steps=training.steps,
        evaluations=training.evaluations,
        speed=timing.speed if training.status == "finished" else None,
        wall_seconds=None,
        caveats=("derived", *timing.caveats),
        sources=(training.trial.key, timing.trial.key),
    )
