"""What is known about a trial and a sweep once they have run. `formats.py` says how these are stored."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from raydp.core.budget import AutoInfo
from raydp.core.equivalence import Cause, Verdict
from raydp.core.events import Bucket, GpuUsage, RankInfo, TrialStarted
from raydp.core.network import Network
from raydp.core.script_facts import NOT_DATA_PARALLEL, ScriptFacts
from raydp.core.settings import Settings

Status = Literal["finished", "diverged", "pruned", "failed", "skipped", "interrupted"]
Caveat = Literal[
    "extrapolated",
    "derived",
    "simulated",
    "contended",
    "uneven",
    "restarted",
    "not_equivalent",
    "batch_mismatch",
    "socket_fallback",
]
Objective = Literal["accuracy", "time_to_target", "cost_to_target"]

WEIGHTS_FILE = "weights.pt"  # on the run of each trial that trained to its end
RESULTS: tuple[Status, ...] = ("finished", "diverged", "pruned")  # a resumed sweep does not run these again
_LOSSES = ("_loss", "_perplexity")
_CHANGE_THE_LOSS: set[Cause] = {"loss", "batch_loss", "mixed_samples", "unknown"}


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The identity of a trial, which is safe to print and to store."""

    key: str  # equal for the same settings and code, and for nothing else
    name: str
    settings: Settings  # with secrets hidden
    timing: bool = False  # it is a timing run: a few steps that only measure the speed of other trials


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The metrics on held-out data after `step` updates, and how many seconds it took to compute them."""

    step: int
    metrics: dict[str, float]
    seconds: float = 0.0
    samples: int | None = None  # that had been trained on, where they were counted


@dataclass(frozen=True, kw_only=True)
class Speed:
    """How fast a trial trained. Throughput is the base measure, and the other fields are there where they apply."""

    samples_per_sec: float
    sec_per_epoch: float | None = None
    epoch_seconds: tuple[float, ...] = ()  # of each epoch that was completed
    repeats: tuple[float, ...] = ()  # separate measurements of the seconds per epoch (per sample if there are none)
    warmup_seconds: float = 0.0
    step_ms: tuple[dict[str, float], ...] = ()  # the parts of a mean step, on each rank
    busiest_rank: int = 0
    straggler_ms: float = 0.0  # how much longer that rank computes than the median of the others
    block_rates: tuple[float, ...] = ()  # samples per second, in up to a hundred consecutive blocks of steady steps
    buckets: tuple[Bucket, ...] = ()
    tokens_per_sec: float | None = None  # where the loss is a mean over tokens

    @property
    def seconds_per_sample(self) -> list[float]:
        """Each of `repeats`, as the seconds that one sample takes."""
        samples = self.sec_per_epoch * self.samples_per_sec if self.sec_per_epoch else 1
        return [repeat / samples for repeat in self.repeats]


@dataclass(frozen=True, kw_only=True)
class TrialRecord:
    """All that is kept of a trial. Every table, answer and report is computed from these."""

    trial: Trial
    status: Status
    reason: str | None = None
    started: TrialStarted | None = None
    ranks: tuple[RankInfo, ...] = ()
    steps: int = 0
    evaluations: tuple[Evaluation, ...] = ()
    speed: Speed | None = None
    wall_seconds: float | None = None
    peak_memory_bytes: int | None = None
    compilations: int | None = None
    restarts: int = 0
    caveats: tuple[Caveat, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    sources: tuple[str, ...] = ()  # for a derived trial, the keys of the trials that gave its scores and its speed
    equivalence: Verdict | None = None  # None on one device, and where no check was made
    chance: float | None = None  # the value of the deciding metric for a model that has learnt nothing
    target_weights_step: int | None = None  # the step that the run's `weights_at_target.pt` is from, if it has one
    script: ScriptFacts | None = None  # for a trial of the user's own script
    gpus: tuple[GpuUsage, ...] = ()  # in its last attempt
    network: Network | None = None  # that NCCL chose

    @property
    def ran_with(self) -> Settings:
        """The trial's settings, with the batch that a script really had, and with its own lr if the job set none."""
        settings, facts = self.trial.settings, self.script or ScriptFacts()
        if facts.batch_size and not (settings.decides("batch_size") and facts.batch_size == settings.global_batch):
            settings = replace(settings, batch_size=facts.batch_size, batch_per_device=None)
        return replace(settings, lr=facts.lr) if facts.lr and not settings.decides("lr") else settings

    @property
    def scores(self) -> dict[str, float]:
        """The metrics of the last evaluation. A diverged trial has none, as the weights that they scored are gone."""
        return self.evaluations[-1].metrics if self.evaluations and self.status != "diverged" else {}

    @property
    def deciding_metric(self) -> str | None:
        """The name of the score by which the trial is judged."""
        return self.started.deciding_metric(self.scores) if self.started else None

    @property
    def quality(self) -> float | None:
        """The value of that score, negated where lower is better."""
        return self.started.quality(self.scores) if self.started else None

    @property
    def trained_key(self) -> str:
        """The key of the trial that was trained for these scores. That is another trial if this one is derived."""
        return self.sources[0] if self.sources else self.trial.key

    @property
    def causes(self) -> tuple[Cause, ...]:
        """Why the trial's steps are not those of one device. A record with no check knows only of BatchNorm."""
        if self.equivalence and not self.equivalence.unchecked:
            return self.equivalence.causes
        settings = self.trial.settings
        split = settings.devices > 1 and not settings.micro_batch and self.started and self.started.batch_norm
        return (self.equivalence and self.equivalence.causes) or (("batch_norm",) if split else ())

    @property
    def trains_as_one_device(self) -> bool:
        """Whether the trial is taken to be the training of one device, up to rounding and random draws."""
        if self.trial.settings.command:  # no check can tell that of a script
            return self.trial.settings.devices == 1
        return self.equivalence.same_but_for_draws if self.equivalence else not self.causes

    @property
    def ranks_work_apart(self) -> bool:
        """Whether a script's ranks did not share one training, so that neither its score nor its speedup is real."""
        return bool(self.script and NOT_DATA_PARALLEL.intersection(self.script.faults))

    @property
    def score_depends_on_devices(self) -> bool:
        """Whether the trial is judged by a loss whose value changes with the device count, even for the same model."""
        return str(self.deciding_metric).endswith(_LOSSES) and not _CHANGE_THE_LOSS.isdisjoint(self.causes)

    @property
    def score_depends_on_batch(self) -> bool:
        """Whether the trial is judged by a loss whose scale changes with the number of samples that it sees."""
        depends = (self.started and self.started.loss_depends_on_batch) or "batch_loss" in self.causes
        return str(self.deciding_metric).endswith(_LOSSES) and bool(depends)

    @property
    def ran_out_of_memory(self) -> bool:
        """Whether the trial failed for lack of memory. Both executors say so in its reason."""
        return self.status == "failed" and "out of memory" in (self.reason or "").lower()

    @property
    def hardware(self) -> tuple[str, ...]:
        """The device models that the trial ran on."""
        return tuple(sorted({rank.device for rank in self.ranks}))

    @property
    def device_seconds(self) -> float:
        """The device time that the trial held."""
        return (self.wall_seconds or 0) * len(self.ranks)

    @property
    def energy_wh(self) -> float | None:
        """The energy that the trial's GPUs used, if that was measured for all of it."""
        joules = _total(gpu.joules for gpu in self.gpus)
        return None if joules is None or self.restarts or self.sources else joules / 3600

    @property
    def gpu_watts(self) -> float | None:
        """The power that all of the trial's GPUs drew together while they trained."""
        return _total(gpu.watts for gpu in self.gpus)

    @property
    def gpu_utilization(self) -> float | None:
        """The mean fraction of the training time in which a GPU was running a kernel."""
        total = _total(gpu.utilization for gpu in self.gpus)
        return total and total / len(self.gpus)

    @property
    def epoch_samples(self) -> int | None:
        """The number of samples in an epoch, or None if the data has no epochs."""
        return self.started.train_samples if self.started else None

    def samples_by(self, step: int) -> int:
        """Returns the number of samples that the trial had trained on by `step`."""
        if counted := self._counted_samples.get(step):
            return counted
        return self.ran_with.samples_by(step, self.epoch_samples)

    @functools.cached_property
    def _counted_samples(self) -> dict[int, int | None]:
        return {each.step: each.samples for each in self.evaluations}

    def params(self) -> dict[str, Any]:
        """Returns the settings that ran, under their command-line names. A workload may have chosen some itself."""
        return self.trial.settings.params() | (self.started.own_settings if self.started else {})

    def metrics(self) -> dict[str, float]:
        """Returns the metrics that depend on this trial alone, under their names in MLflow."""
        metrics: dict[str, float | None] = {**self.scores, "wall_seconds": self.wall_seconds}
        metrics |= {"peak_memory_bytes": self.peak_memory_bytes, "compilations": self.compilations}
        metrics |= {"energy_wh": self.energy_wh, "gpu_watts": self.gpu_watts, "gpu_utilization": self.gpu_utilization}
        for number, gpu in enumerate(self.gpus):
            energy = None if self.energy_wh is None or gpu.joules is None else gpu.joules / 3600
            metrics |= {f"gpu/{number}/energy_wh": energy, f"gpu/{number}/utilization": gpu.utilization}
        if self.started:
            metrics |= {"effective_lr": self.trial.settings.effective_lr, "restarts": self.restarts}
        if facts := self.script:
            metrics |= {"steps": self.steps or None, "measured_batch_size": facts.batch_size, "effective_lr": facts.lr}
            metrics |= {name: value for name, value in vars(facts).items() if name.endswith("_seconds")}
        if speed := self.speed:
            metrics |= {"sec_per_epoch": speed.sec_per_epoch, "samples_per_sec": speed.samples_per_sec}
            metrics |= {"tokens_per_sec": speed.tokens_per_sec, "warmup_seconds": speed.warmup_seconds}
            if speed.step_ms:
                metrics |= {f"step_ms/{part}": value for part, value in speed.step_ms[speed.busiest_rank].items()}
            if len(speed.step_ms) > 1:
                metrics["straggler_ms"] = speed.straggler_ms
        return {name: value for name, value in metrics.items() if value is not None}


def _total(values: Iterable[float | None]) -> float | None:
    """Returns the sum of the values, or None if there are none or one is unknown."""
    listed = list(values)
    return sum(filter(None, listed)) if listed and None not in listed else None


@dataclass(frozen=True, kw_only=True)
class SweepInfo:
    """What a sweep set out to do. A report needs only this and the trials' records."""

    name: str
    workload: str = ""
    code_digest: str = ""
    axes: dict[str, list[Any]] = field(default_factory=dict)
    ranges: dict[str, bool] = field(default_factory=dict)  # axes given by their ends, and whether on a log scale
    target: float | None = None
    price: float | None = None  # in dollars per device-hour
    objective: Objective | None = None  # of a search, or of `plan: auto`
    command: tuple[str, ...] = ()  # the job file and the overrides, without the axes; empty for a job made in Python
    job_keys: dict[str, Any] = field(default_factory=dict)  # of a job made in Python, without the axes
    keys: tuple[str, ...] | None = None  # of its trials, once known; an edited job leaves other trials behind
    ended: bool = False
    script_folder: str | None = None  # where a script's command starts
    auto_micro_batch: bool = False  # its trials have the size that was found for them
    auto: AutoInfo | None = None  # with `plan: auto`
