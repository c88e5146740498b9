"""What is known about a trial. These are stored with each run, so a new field needs a default."""

from dataclasses import dataclass, field
from typing import Literal

from raydp.events import Started
from raydp.settings import Settings

Status = Literal["finished", "diverged", "pruned", "failed", "skipped", "interrupted"]
Caveat = Literal["extrapolated", "derived", "simulated", "contended", "uneven", "restarted"]
RESULTS: tuple[Status, ...] = ("finished", "diverged", "pruned")  # running these again would tell nothing new


@dataclass(frozen=True)
class Trial:
    key: str  # the same for the same settings and code, and for nothing else
    name: str
    settings: Settings  # with secrets hidden


@dataclass(frozen=True)
class Seat:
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


@dataclass(frozen=True)
class TrialRecord:
    trial: Trial
    status: Status
    reason: str | None = None
    started: Started | None = None
    seats: tuple[Seat, ...] = ()
    steps: int = 0
    evaluations: tuple[Evaluation, ...] = ()
    speed: Speed | None = None
    wall_seconds: float | None = None
    peak_memory_bytes: int | None = None
    compilations: int | None = None
    restarts: int = 0
    caveats: tuple[Caveat, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def scores(self) -> dict[str, float]:
        """The last evaluation. A diverged trial has none: its earlier ones describe weights that are gone."""
        return self.evaluations[-1].metrics if self.evaluations and self.status != "diverged" else {}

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
