"""What a replica reports while it trains."""

from dataclasses import dataclass
from typing import Literal

STEP_PARTS = ("data", "forward", "loss", "backward", "allreduce", "optimizer")


@dataclass(frozen=True)
class Started:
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
    data_path: str
    channels_last: bool
    threads: int
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Progress:
    """The training losses from `first_step` on. With none, it says only that the trial is alive."""

    first_step: int
    losses: tuple[float | None, ...] = ()  # None where every target of the batch was ignored
    rates: tuple[float, ...] = ()


@dataclass(frozen=True)
class Timed:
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
class Finished:
    step: int
    diverged: bool
    weights: bytes  # empty except on rank 0
    peak_memory_bytes: int | None
    compilations: int | None


Event = Started | Progress | Timed | Evaluated | Checkpointed | Finished

Cause = Literal["batch_norm", "randomness", "unseeded", "mixed_samples", "loss", "state"]


@dataclass(frozen=True)
class Difference:
    step: int
    kind: str  # loss, gradient, parameter or buffer
    tensor: str
    size: float  # the norm of the difference, over the tensor's norm


@dataclass(frozen=True)
class Compared:
    """How a group's steps compare with those of one replica."""

    precision: str
    tolerance: float
    steps: int
    largest: tuple[Difference, ...]  # one of each kind
    fault: Difference | None  # the first above the tolerance
    causes: tuple[Cause, ...]
