"""The events that an executor yields while it runs a trial. They are all that the driver learns of the trial."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raydp.core.equivalence import Cause
from raydp.core.network import Network
from raydp.core.run_update import MetricPoint
from raydp.core.script_facts import ScriptFacts

STEP_PARTS = ("data", "forward", "loss", "backward", "allreduce", "optimizer", "other")

# The files that a finished trial may have beside its `weights`, each with a saved state dict.
LOSS_WEIGHTS_FILE = "loss_weights.pt"  # of a loss module that has parameters
TARGET_WEIGHTS_FILE = "weights_at_target.pt"  # of the model when it first reached a target that it then lost
TARGET_LOSS_WEIGHTS_FILE = "loss_weights_at_target.pt"  # of the loss module at that time

# A bucket of gradients: its size in bytes, and the fraction of the backward pass after which it can be sent.
Bucket = tuple[int, float]


@dataclass(frozen=True, kw_only=True)
class RankInfo:
    """Where one rank ran, and on what."""

    host: str
    address: str
    node_id: str
    device: str
    threads: int
    cores: int  # that the replica's process may run on


@dataclass(frozen=True, kw_only=True)
class RanksPlaced:
    """An attempt has got its devices."""

    ranks: tuple[RankInfo, ...]
    versions: dict[str, str] = field(default_factory=dict)  # of Python and the packages
    simulated: bool = False  # replicas share a device


@dataclass(frozen=True)
class Contended:
    """Other work holds resources on one of the trial's nodes, so its timings may be too slow."""


@dataclass(frozen=True)
class ReplicasDiffer:
    """The replicas were found not to hold the same model."""

    causes: tuple[Cause, ...]


@dataclass(frozen=True, kw_only=True)
class TrialStarted:
    """The trial has its model and its data. A fact that the executor cannot know is None.

    An executor that learns its facts only as the trial runs sends this again at the end.
    """

    total_steps: int | None
    metrics: tuple[str, ...] = ()  # that may judge the trial; the first one that an evaluation has decides
    higher_is_better: bool = True  # for those metrics, except that a name ending in `_loss` is better when lower
    metric_is_named: bool = False  # by the job, so its name makes no such exception, and a target applies to a loss too
    train_samples: int | None = None  # None, as is the next, for data of unknown size
    steps_per_epoch: int | None = None
    test_samples: int | None = None
    validation_samples: int | None = None
    parameters: int | None = None
    gradient_bytes: int | None = None
    batch_norm: bool = False
    loss_depends_on_batch: bool = False  # its scale changes with the size of a micro-batch, even for the same model
    uneven: bool = False  # some replicas get more of a batch than others
    data_feed: str | None = None
    channels_last: bool | None = None
    threads: int | None = None
    notes: tuple[str, ...] = ()
    own_settings: dict[str, Any] = field(default_factory=dict)  # what the workload decided in place of the job

    def deciding_metric(self, scores: Mapping[str, float]) -> str | None:
        """Returns the name of the metric in `scores` by which the trial is judged."""
        return next((name for name in self.metrics if name in scores), None)

    def quality(self, scores: Mapping[str, float]) -> float | None:
        """Returns the value of the deciding metric, negated where lower is better, so that more is always better."""
        name = self.deciding_metric(scores)
        if name is None or not math.isfinite(scores[name]):
            return None
        return scores[name] if self.is_better_when_higher(name) else -scores[name]

    def is_better_when_higher(self, name: str) -> bool:
        """Returns which way is better for one of `metrics`."""
        return self.higher_is_better and not self._is_a_fallback(name)

    def reaches(self, scores: Mapping[str, float], target: float | None) -> bool:
        """Returns whether the deciding metric is as good as `target`."""
        quality = self.quality(scores)
        if target is None or quality is None or self._is_a_fallback(str(self.deciding_metric(scores))):
            return False
        return quality >= (target if self.higher_is_better else -target)

    def _is_a_fallback(self, name: str) -> bool:
        """Returns whether the metric is a loss that judges only for lack of the score that the job speaks of."""
        return name.endswith("_loss") and not self.metric_is_named


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The training losses of the steps from `first_step` on. With no losses, it only shows that the trial is alive."""

    first_step: int
    losses: tuple[float | None, ...] = ()  # None where every target of the batch was ignored
    learning_rates: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class StepTimings:
    """The times of a timing window, which is a run of steps with no evaluation or checkpoint between them."""

    first_step: int
    seconds: tuple[float, ...]  # of each step, on the slowest rank
    samples: tuple[int, ...]  # of each step, over all ranks
    steady: tuple[bool, ...]  # False for steps of warm-up or compilation
    parts: tuple[tuple[float, ...], ...] = ()  # for each rank, the steady steps' seconds in each of the parts
    part_names: tuple[str, ...] = STEP_PARTS
    tokens: float | None = None  # that count in the loss, over all steps and ranks, if it is a mean over tokens
    lost_seconds: float = 0.0  # for which other processes kept a rank off its cores, on the worst rank


@dataclass(frozen=True, kw_only=True)
class Evaluated:
    """The model has been scored on held-out data, after `step` updates."""

    step: int
    metrics: dict[str, float]
    samples: int | None = None  # that have been trained on, if the settings do not tell
    ends_pause: bool = True  # the time since the last timing window went into this evaluation


@dataclass(frozen=True, kw_only=True)
class Logged:
    """Things to store with the trial's run that raydp does not use itself, such as a script's output."""

    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    points: list[MetricPoint] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Checkpointed:
    """The executor can go on from `step` if it is given `state` again."""

    step: int
    state: bytes


@dataclass(frozen=True, kw_only=True)
class GpuUsage:
    """What NVML has told of one GPU during an attempt."""

    uuid: str
    joules: float | None = None  # of the whole attempt
    watts: float | None = None  # this and the next are means over the training after its warm-up
    utilization: float | None = None  # the fraction of the time in which a kernel was running


@dataclass(frozen=True, kw_only=True)
class TrialFinished:
    """The training has ended, at its last step or because it diverged or was pruned."""

    step: int
    diverged: bool = False
    pruned: bool = False
    weights: bytes = b""  # a saved state dict
    files: dict[str, bytes] = field(default_factory=dict)  # further state dicts, by the names of their files
    target_weights_step: int | None = None  # the step that TARGET_WEIGHTS_FILE is from, if it is among them
    chance: float | None = None  # the value of the deciding metric for a model that has learnt nothing
    notes: tuple[str, ...] = ()  # on what showed only during the training
    peak_memory_bytes: int | None = None
    compilations: int | None = None
    buckets: tuple[Bucket, ...] = ()
    script: ScriptFacts | None = None
    gpus: tuple[GpuUsage, ...] = ()  # in the order of their ranks; empty unless every one could be read
    network: Network | None = None  # None without NCCL, and where the user has taken its log


@dataclass(frozen=True, kw_only=True)
class TrialFailed:
    """The attempt has failed. It is `retryable` if the cause lay with the cluster, and not with the job."""

    reason: str
    retryable: bool = False
    out_of_memory: bool = False


_Training = TrialStarted | Progress | StepTimings | Evaluated | Logged | Checkpointed | TrialFinished
Event = RanksPlaced | Contended | ReplicasDiffer | _Training | TrialFailed
