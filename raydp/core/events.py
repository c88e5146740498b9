"""What a replica is told of when to stop, and what it reports while it trains."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

STEP_PARTS = ("data", "forward", "loss", "backward", "allreduce", "optimizer")
Bucket = tuple[int, float]  # its bytes, and the part of the last backward pass that is over when it can be sent


@dataclass(frozen=True)
class StopRule:
    """What may end a trial early. Every rank applies it to the same figures, so they all stop at one step."""

    timing: bool = False  # a few steps for their speed alone: no evaluation, checkpoint or weights
    thresholds: tuple[tuple[float, float], ...] = ()  # from an epoch on, the quality below which it is pruned
    seconds: float = math.inf  # of training, after which it is pruned unless it has reached its target


def timing_steps(trial_steps: int) -> int:
    """How long a timing is: ten steps of warm-up, and a tenth of the trial that it stands for, within bounds."""
    return min(trial_steps, 10 + min(max(trial_steps // 10, 30), 200))


def deciding_metric(scores: Mapping[str, float]) -> str | None:
    """Validation before test, and the workload's score or accuracy before its loss."""
    names = (f"{split}_{kind}" for split in ("validation", "test") for kind in ("score", "accuracy", "loss"))
    return next((name for name in names if name in scores), None)


@dataclass(frozen=True)
class TrialStarted:
    """What the trial turned out to be, once its data and model were there."""

    train_samples: int
    test_samples: int
    steps_per_epoch: int
    total_steps: int
    parameters: int
    gradient_bytes: int
    batch_norm: bool
    uneven: bool
    higher_is_better: bool
    data_feed: str
    channels_last: bool
    threads: int
    notes: tuple[str, ...] = ()
    validation_samples: int | None = None

    def quality(self, scores: Mapping[str, float]) -> float | None:
        """The deciding metric, signed so that more is better."""
        name = deciding_metric(scores)
        if name is None or not math.isfinite(scores[name]):
            return None
        return scores[name] if self.higher_is_better and not name.endswith("_loss") else -scores[name]

    def reaches(self, scores: Mapping[str, float], target: float | None) -> bool:
        quality = self.quality(scores)
        if target is None or quality is None or str(deciding_metric(scores)).endswith("_loss"):
            return False
        return quality >= (target if self.higher_is_better else -target)


@dataclass(frozen=True)
class Progress:
    """The training losses from `first_step` on. With none, it says only that the trial is alive."""

    first_step: int
    losses: tuple[float | None, ...] = ()  # None where every target of the batch was ignored
    learning_rates: tuple[float, ...] = ()


@dataclass(frozen=True)
class StepTimings:
    """A stretch of steps that ran with no evaluation or checkpoint between them."""

    first_step: int
    seconds: tuple[float, ...]  # of each step, on the slowest rank
    samples: tuple[int, ...]
    steady: tuple[bool, ...]  # False for warm-up and compilation
    parts: tuple[tuple[float, ...], ...]  # for each rank, the steady steps' seconds in each of STEP_PARTS


@dataclass(frozen=True)
class Evaluated:
    step: int  # the number of updates made
    metrics: dict[str, float]


@dataclass(frozen=True)
class Checkpointed:
    step: int
    state: bytes  # empty except on rank 0


@dataclass(frozen=True)
class TrialFinished:
    step: int
    diverged: bool
    weights: bytes  # empty except on rank 0
    peak_memory_bytes: int | None
    compilations: int | None
    pruned: bool
    buckets: tuple[Bucket, ...]


Event = TrialStarted | Progress | StepTimings | Evaluated | Checkpointed | TrialFinished

Cause = Literal["batch_norm", "randomness", "unseeded", "mixed_samples", "loss", "state"]


@dataclass(frozen=True)
class Difference:
    step: int
    kind: str  # loss, gradient, parameter or buffer
    tensor: str
    size: float  # the norm of the difference, over the tensor's norm


@dataclass(frozen=True)
class Equivalence:
    """How a group's steps compare with those of one replica."""

    precision: str
    tolerance: float
    steps: int
    largest: tuple[Difference, ...]  # one of each kind
    fault: Difference | None  # the first above the tolerance
    causes: tuple[Cause, ...]
