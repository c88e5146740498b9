"""A trial that is ready to run: its settings, its code, the devices that it needs, and when it may stop early."""

import math
from dataclasses import dataclass, field

from raydp.core.metric import Metric
from raydp.core.records import Trial
from raydp.core.resources import ResourceRequest
from raydp.core.settings import Settings

MAX_WARMUP_STEPS = 10
DIVERGENCE_FACTOR = 1e6  # times the first loss; dead ReLUs can keep a ruined model's loss finite
OPEN_TIMING_STEPS = 60  # in a timing run, if nothing tells how long its trial is


@dataclass(frozen=True, kw_only=True)
class SourceFile:
    """The text of one of the user's modules, and where it was read."""

    path: str
    text: str


@dataclass(frozen=True, kw_only=True)
class ScriptFolder:
    """A snapshot of the files that a script needs. Its paths start from `root`, a folder on the driver's machine."""

    root: str
    start: str  # the folder in which the command starts
    script: str | None  # seen from there; None for a module
    files: dict[str, tuple[bytes, bool]]  # the content of each, and whether it is executable
    folders: tuple[str, ...]  # that have none of those files
    # A copy has these only on the nodes that have the same folder: what is left out inside it, and what lies around it.
    ignored: tuple[str, ...]
    beside: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Script:
    """A user's own script, with the metric to look for in its output."""

    folder: ScriptFolder
    metric: Metric | None


@dataclass(frozen=True, kw_only=True)
class Source:
    """The function that makes the workload, with a snapshot of the user's modules for the replicas, or a script."""

    module: str
    function: str
    digest: str  # changes when the code does
    shares_digest: bool = False  # with the other modules of its package, or with one that imports it in turn
    folder: str | None = None
    files: dict[str, SourceFile] = field(default_factory=dict, compare=False)  # by module name
    script: Script | None = field(default=None, compare=False)
    # A workload or its function that was given as an object, and the text of the notebook cells that defined it.
    pickled: bytes | None = field(default=None, compare=False, repr=False)
    cells: tuple[SourceFile, ...] = field(default=(), compare=False)


@dataclass(frozen=True, kw_only=True)
class StopRule:
    """What may end a trial early. Every rank applies it to the same numbers, so they all stop at the same step."""

    timing: bool = False  # run only `timing_steps`, with no evaluation, checkpoint or weights
    thresholds: tuple[tuple[float, float], ...] = ()  # from this `Settings.progress` on, prune below this quality
    seconds: float = math.inf  # prune after training for this long, unless the target has been reached
    samples: float = math.inf  # or after training on this many samples

    @property
    def may_prune(self) -> bool:
        """Whether the rule can end a trial at an evaluation."""
        return bool(self.thresholds) or min(self.seconds, self.samples) < math.inf

    def prunes(self, best: float, *, progress: float, seconds: float, samples: int) -> bool:
        """Returns whether a trial whose `best` quality is that, at that progress and time, is too far behind."""
        too_late = seconds > self.seconds or samples >= self.samples
        return too_late or any(best < quality for due, quality in self.thresholds if progress >= due)


def warmup_steps(steps: int) -> int:
    """Returns how many steps at the start of a run of that length are warm-up, and so are not timed."""
    return min(MAX_WARMUP_STEPS, max(1, steps // 4))


def has_blown_up(loss: float, first_loss: float) -> bool:
    """Returns whether a loss is not finite, or has grown far beyond the trial's first one."""
    return not math.isfinite(loss) or loss > DIVERGENCE_FACTOR * max(1.0, abs(first_loss))


def timing_steps(trial_steps: int | None) -> int:
    """Returns the length of a timing run: 10 steps of warm-up, and a tenth of the trial, from 30 to 200 steps."""
    if trial_steps is None:
        return OPEN_TIMING_STEPS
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
