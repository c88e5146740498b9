"""What is known about a trial and a sweep. These are stored with the runs, so a new field needs a default."""

from dataclasses import dataclass, field
from typing import Any, Literal

from raydp.core.events import Bucket, TrialStarted, deciding_metric
from raydp.core.settings import Settings

Status = Literal["finished", "diverged", "pruned", "failed", "skipped", "interrupted"]
Caveat = Literal["extrapolated", "derived", "simulated", "contended", "uneven", "restarted"]
Objective = Literal["accuracy", "time_to_target", "cost_to_target"]
RESULTS: tuple[Status, ...] = ("finished", "diverged", "pruned")  # running these again would tell nothing new


@dataclass(frozen=True)
class Trial:
    key: str  # the same for the same settings and code, and for nothing else
    name: str
    settings: Settings  # with secrets hidden
    timing: bool = False  # a few steps, run for other trials' sake


@dataclass(frozen=True)
class RankInfo:
    """Where one rank ran."""

    host: str
    address: str
    node_id: str
    device: str
    threads: int
    cores: int  # that the replica's process may run on


@dataclass(frozen=True)
class Evaluation:
    step: int
    metrics: dict[str, float]
    seconds: float = 0.0


@dataclass(frozen=True)
class Speed:
    samples_per_sec: float
    sec_per_epoch: float
    epoch_seconds: tuple[float, ...]  # of each epoch that was completed
    repeats: tuple[float, ...]  # seconds per epoch, from separate stretches of the trial
    warmup_seconds: float
    step_ms: tuple[dict[str, float], ...]  # the parts of a mean step, on each rank
    busiest_rank: int
    straggler_ms: float  # how much longer that rank computes than the median of the others
    pace: tuple[float, ...] = ()  # samples per second, in up to a hundred consecutive blocks of steady steps
    buckets: tuple[Bucket, ...] = ()


@dataclass(frozen=True)
class TrialRecord:
    trial: Trial
    status: Status
    reason: str | None = None
    started: TrialStarted | None = None
    seats: tuple[RankInfo, ...] = ()
    steps: int = 0
    evaluations: tuple[Evaluation, ...] = ()
    speed: Speed | None = None
    wall_seconds: float | None = None
    peak_memory_bytes: int | None = None
    compilations: int | None = None
    restarts: int = 0
    caveats: tuple[Caveat, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    sources: tuple[str, ...] = ()  # of a derived trial, the keys of those that gave its accuracy and its speed

    @property
    def scores(self) -> dict[str, float]:
        """The last evaluation. A diverged trial has none: its earlier ones describe weights that are gone."""
        return self.evaluations[-1].metrics if self.evaluations and self.status != "diverged" else {}

    @property
    def deciding_metric(self) -> str | None:
        return deciding_metric(self.scores)

    @property
    def quality(self) -> float | None:
        return self.started.quality(self.scores) if self.started else None

    @property
    def hardware(self) -> tuple[str, ...]:
        return tuple(sorted({seat.device for seat in self.seats}))

    def metrics(self) -> dict[str, float]:
        """The trial's own figures, under their names in MLflow."""
        figures: dict[str, float | None] = {
            **self.scores,
            "wall_seconds": self.wall_seconds,
            "peak_memory_bytes": self.peak_memory_bytes,
            "compilations": self.compilations,
        }
        if self.started:
            figures |= {"effective_lr": self.trial.settings.effective_lr, "restarts": self.restarts}
        if speed := self.speed:
            figures |= {
                "sec_per_epoch": speed.sec_per_epoch,
                "samples_per_sec": speed.samples_per_sec,
                "warmup_seconds": speed.warmup_seconds,
            }
            if speed.step_ms:
                figures |= {f"step_ms/{part}": value for part, value in speed.step_ms[speed.busiest_rank].items()}
            if len(speed.step_ms) > 1:
                figures["straggler_ms"] = speed.straggler_ms
        return {name: value for name, value in figures.items() if value is not None}


@dataclass(frozen=True)
class SweepInfo:
    """What a sweep set out to do. With its trials' records, that is all that a report needs."""

    name: str
    workload: str = ""
    code_digest: str = ""
    axes: dict[str, list[Any]] = field(default_factory=dict)
    ranges: dict[str, bool] = field(default_factory=dict)  # axes given by their ends, and whether on a log scale
    target: float | None = None
    price: float | None = None
    objective: Objective | None = None  # of a search
    command: tuple[str, ...] = ()  # its job and overrides, less the axes; none for a job made in Python
    job_keys: dict[str, Any] = field(default_factory=dict)  # of a job made in Python, less the axes
    keys: tuple[str, ...] | None = None  # of its trials, where they are known; an edited job leaves others behind
    ended: bool = False
