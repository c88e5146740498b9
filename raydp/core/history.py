"""Folds a trial's events into its history."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from raydp.core import events
from raydp.core.equivalence import Cause
from raydp.core.records import Evaluation
from raydp.core.series import as_series

GROWING = ("progress", "timing_windows", "evaluations")  # with every epoch; checkpoints rely on this order


@dataclass(frozen=True, kw_only=True)
class History:
    """What a trial has shown so far. It is saved with each checkpoint, and a restart goes back to that copy."""

    steps: int = 0
    progress: Sequence[events.Progress] = ()  # to be sent again, as MLflow may have missed it when a node was lost
    timing_windows: Sequence[events.StepTimings] = ()
    first_attempt_steps: int | None = None  # the step of the first restart; later warm-up is not in `warmup_seconds`
    evaluations: Sequence[Evaluation] = ()
    ranks: tuple[events.RankInfo, ...] = ()
    simulated: bool = False  # this and the next become the caveats of the same names
    contended: bool = False
    differences: tuple[Cause, ...] = ()  # that were found between the replicas
    wall_seconds: float = 0.0
    restarts: int = 0

    # Each attempt reports these anew, so they are not stored.
    versions: dict[str, str] = field(default_factory=dict)
    started: events.TrialStarted | None = None
    paused_at: float = 0.0  # the wall time at which the last timing window ended
    outcome: events.TrialFinished | events.TrialFailed | None = None

    def __post_init__(self) -> None:
        for name in GROWING:
            object.__setattr__(self, name, as_series(getattr(self, name)))


def fold(history: History, event: events.Event, wall_seconds: float) -> History:
    """Returns `history` with `event` added, which came `wall_seconds` after the trial began."""
    history = replace(history, wall_seconds=wall_seconds)
    match event:
        case events.RanksPlaced():
            if _conditions(history.ranks) != _conditions(event.ranks):  # the timings so far are of other hardware
                history = replace(history, timing_windows=(), first_attempt_steps=None)
                history = replace(history, simulated=False, contended=False)
            simulated = history.simulated or event.simulated
            return replace(history, ranks=event.ranks, versions=event.versions, simulated=simulated)
        case events.Contended():
            return replace(history, contended=True)
        case events.ReplicasDiffer():
            return replace(history, differences=tuple(dict.fromkeys((*history.differences, *event.causes))))
        case events.TrialStarted():
            return replace(history, started=event)
        case events.Progress() if event.losses:
            progress = as_series(history.progress).plus(event)
            return replace(history, steps=event.first_step + len(event.losses), progress=progress)
        case events.StepTimings():
            return replace(
                history, timing_windows=as_series(history.timing_windows).plus(event), paused_at=wall_seconds
            )
        case events.Evaluated():
            seconds = wall_seconds - history.paused_at if event.ends_pause else 0.0
            evaluation = Evaluation(step=event.step, metrics=event.metrics, seconds=seconds, samples=event.samples)
            return replace(history, evaluations=as_series(history.evaluations).plus(evaluation))
        case events.TrialFinished() | events.TrialFailed():
            return replace(history, outcome=event)
    return history


def _conditions(ranks: tuple[events.RankInfo, ...]) -> object:
    return [(rank.device, rank.threads) for rank in ranks], len({rank.node_id for rank in ranks})
