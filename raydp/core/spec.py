"""A trial that is ready to run: its settings, its code, the devices that it needs, and when it may stop early."""

import math
from dataclasses import dataclass, field

from raydp.core.records import Trial
from raydp.core.resources import ResourceRequest
from raydp.core.settings import Settings


@dataclass(frozen=True, kw_only=True)
class SourceFile:
    """The text of one of the user's modules, and where it was read."""

    path: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Source:
    """The function that makes the workload, with a snapshot of the user's modules for the replicas."""

    module: str
    function: str
    digest: str  # changes when the code does
    shares_digest: bool = False  # with the other modules of its package, or with one that imports it in turn
    folder: str | None = None
    files: dict[str, SourceFile] = field(default_factory=dict, compare=False)  # by module name


@dataclass(frozen=True, kw_only=True)
class StopRule:
    """What may end a trial early. Every rank applies it to the same numbers, so they all stop at the same step."""

    timing: bool = False  # run only `timing_steps`, with no evaluation, checkpoint or weights
    thresholds: tuple[tuple[float, float], ...] = ()  # from so many epochs (or else samples) on, prune below this
    seconds: float = math.inf  # prune after training for this long, unless the target has been reached


def timing_steps(trial_steps: int) -> int:
    """Returns the length of a timing run: 10 steps of warm-up, and a tenth of the trial, from 30 to 200 steps."""
    return min(trial_steps, 10 + min(max(trial_steps // 10, 30), 200))


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    """All that an executor needs to run one trial on this cluster."""

    trial: Trial
    settings: Settings  # with its secrets, and with no `auto` left
    source: Source
    resources: ResourceRequest
    data: str | None = None  # the setting `data`, with a path made absolute
    stop_rule: StopRule = StopRule()
    skip_reason: str | None = None  # why this cluster cannot run it
    tags: dict[str, str] = field(default_factory=dict)  # a planner's own notes, which are stored with the run

    @property
    def key(self) -> str:
        """The trial's key."""
        return self.trial.key
