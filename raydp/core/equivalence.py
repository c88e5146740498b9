"""The result of comparing a group's training steps with those of one replica."""

from dataclasses import dataclass
from typing import Literal

Cause = Literal["batch_norm", "randomness", "unseeded", "mixed_samples", "loss", "state"]


@dataclass(frozen=True, kw_only=True)
class Difference:
    """How far one tensor of the group is from the same tensor of one replica, after one step."""

    step: int
    kind: str  # loss, gradient, parameter or buffer
    tensor: str
    size: float  # the norm of the difference, divided by the norm of the tensor


@dataclass(frozen=True, kw_only=True)
class Equivalence:
    """How a group's steps compare with those of one replica."""

    precision: str
    tolerance: float
    steps: int
    largest: tuple[Difference, ...]  # one of each kind
    mismatch: Difference | None  # the first that is above the tolerance
    causes: tuple[Cause, ...]
