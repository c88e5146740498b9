"""Whether a training on several devices is that of one device, and if it is not, the cause and the remedy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from raydp.core.settings import Settings

Cause = Literal[
    "batch_norm",
    "randomness",
    "unseeded",
    "mixed_samples",
    "loss",
    "batch_loss",
    "parameters",
    "state",
    "sharded",
    "unknown",
]

# Relative to a tensor's norm. In fp32, a ReLU input that rounds across zero changes a gradient by far more than an ulp.
TOLERANCES = {"fp64": 1e-9, "fp32": 2e-3}
DRAWS: frozenset[Cause] = frozenset({"randomness", "unseeded"})  # these change a training only as another seed would

CAUSES: dict[Cause, str] = {
    "batch_norm": "BatchNorm normalises each replica's part of the batch by itself.",
    "randomness": "Randomness (dropout or augmentation) is drawn for each replica's part of the batch.",
    "unseeded": "Randomness comes from a generator that raydp does not seed.",
    "mixed_samples": "The model's output for one sample depends on the other samples of its batch.",
    "loss": "The loss is not a mean over samples, but a sum or a weighted mean.",
    "batch_loss": "The loss looks at a batch as a whole, as a contrastive loss does, and a replica has only a part.",
    "parameters": "The forward pass changes parameters, so each replica sets them from its own part of the batch.",
    "state": "The model keeps state in a buffer that each replica updates from its own part of the batch.",
    "sharded": "Each replica reads its own shard of the stream, so a step's samples change with the device count.",
    "unknown": "The steps differ for a reason that raydp could not find.",
}
# The causes that are not listed here go away with `micro_batch`.
_CODE_REMEDIES: dict[Cause, str] = {
    "unseeded": "Draw from the global generator of torch, numpy.random or random.",
    "loss": "Make the loss return (sum, weight).",
    "parameters": "Change no parameter in forward. Set any that start from the data in model(), from a fixed batch.",
    "state": "Fill that buffer in model(), or train on one device.",
    "sharded": "For the same batches on any number of devices, remove shard_stream.",
    "unknown": "Look for code that reads the batch size, the rank or a counter, or train on one device.",
}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What is known of how a trial on several devices compares with one device. It is stored: see `formats.py`."""

    causes: tuple[Cause, ...] = ()  # why the steps differ; empty if no difference was found
    unchecked: str | None = None  # why the steps could not be compared, if they could not

    @property
    def same_but_for_draws(self) -> bool:
        """Whether the check ran, and found no difference beyond what another seed would make."""
        return self.unchecked is None and DRAWS.issuperset(self.causes)


def remedies(causes: Sequence[Cause], trials: Iterable[Settings]) -> list[str]:
    """Returns the sentences that say how to remove all of `causes`, in a way that suits every one of `trials`."""
    size = min(map(_largest_micro_batch, trials))
    micro_batch = f"Set micro_batch={size}, which splits every batch the same way on any number of devices."
    if "batch_loss" in causes:
        micro_batch += " The loss then sees only that many samples at a time, so it may have fewer negatives."
    if set(causes) == {"randomness"}:
        micro_batch += " That is needed only if you want identical results."
    return list(dict.fromkeys(_CODE_REMEDIES.get(cause, micro_batch) for cause in causes))


def explanation(verdict: Verdict, trials: Iterable[Settings]) -> str:
    """Returns the causes of a verdict and their remedies, as sentences."""
    return " ".join([*(CAUSES[cause] for cause in verdict.causes), *remedies(verdict.causes, trials)])


def _largest_micro_batch(settings: Settings) -> int:
    """Returns a micro-batch size that gives each device at least one micro-batch, and if possible only one."""
    batch, devices = settings.global_batch, settings.devices
    size = -(-batch // devices)
    return size if -(-batch // size) >= devices else max(1, batch // devices)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Which steps to compare, and how exactly."""

    steps: int  # the first so many that have a full batch
    short_batch: bool = True  # the epoch's last step too, whose batch may be short
    largest_batch: int = 0  # if it is above the steps' own, the loss of such a batch is compared with that of its parts
    fp64: bool = True  # where the workload can run in it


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

    precision: str = "fp32"
    tolerance: float = TOLERANCES["fp32"]
    steps: int = 0
    largest: tuple[Difference, ...] = ()  # one of each kind
    mismatch: Difference | None = None  # the first that is above the tolerance
    verdict: Verdict
