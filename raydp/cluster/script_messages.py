"""Defines the values that the driver exchanges with the actor that runs one rank of a script."""

from dataclasses import dataclass, field
from typing import Any

from raydp.core.events import Logged
from raydp.core.metric import Metric
from raydp.core.network import Network
from raydp.probe.channel import Step


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How to start one rank."""

    words: list[str]  # that follow `python`
    folder: str
    variables: dict[str, str | None]  # None removes one
    metric: Metric | None
    max_steps: int | None
    secrets: list[str]  # to hide in the output, besides those in the rank's own environment


@dataclass(frozen=True, kw_only=True)
class Exit:
    """How a rank's process ended."""

    status: int  # negative for a signal
    at: float  # in seconds since 1970
    last_lines: str


@dataclass(frozen=True, kw_only=True)
class RankReport:
    """What one rank has done since its last report."""

    steps: list[Step]
    values: list[tuple[int, float]]  # of the metric, each with the number of steps before it
    facts: dict[str, Any]  # all that the probe has told so far
    active: bool  # it has printed, loaded a batch or run its model
    lost_seconds: float  # for which other processes kept it off its core
    exit: Exit | None


@dataclass(frozen=True, kw_only=True)
class Whereabouts:
    """Where a rank is when its group has stopped making progress."""

    waiting: bool  # for the other ranks
    step: int
    text: str  # its last lines and its stack


@dataclass(frozen=True, kw_only=True)
class RankResult:
    """What is left of a rank once its processes have ended."""

    report: RankReport
    steps: int
    output: bytes
    names_seen: tuple[str, ...]
    metric_line: str | None
    logged: Logged = field(default_factory=Logged)  # to MLflow, by the script itself
    nccl_log: bytes = b""
    network: Network | None = None
