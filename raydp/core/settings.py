"""The settings of one trial. Their rules are in `job/schema.py`, and `docs/job-file.md` describes each one."""

import decimal
import enum
import hashlib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from raydp.core.command import filled, placeholders_in
from raydp.core.secrets import HIDDEN

Accelerator = Literal["cpu", "cuda", "xla"]
CollectiveName = Literal["auto", "gloo", "nccl", "xla", "shm"]
Precision = Literal["fp32", "stock", "tf32", "fp64", "bf16", "fp16"]

BUILT_IN_DATA = ("fashion-mnist", "mnist", "cifar10", "synthetic")
# A workload's own optimizer replaces the first of these, and its own scheduler the second.
OPTIMIZER_SETTINGS = ("optimizer", "momentum", "nesterov", "weight_decay", "betas", "eps", "no_decay")
SCHEDULE_SETTINGS = ("schedule", "min_lr_ratio", "warmup_epochs", "warmup_steps", "warmup_ratio")
# All that a job with a `command` may set. Those in the first line reach the script only through a placeholder.
SCRIPT_SETTINGS = (
    *("batch_size", "batch_per_device", "lr", "lr_scaling", "base_batch_size", "seed", "epochs", "steps", "args"),
    *("command", "accelerator", "devices", "cpus_per_device", "devices_per_node", "share_devices", "env", "max_steps"),
    *("metric", "higher_is_better", "target_accuracy", "stop_at_target", "price_per_device_hour"),
    *("timeout_seconds", "max_restarts"),
)
DEFAULT_DATA = {"lenet": "fashion-mnist", "resnet18": "fashion-mnist", "resnet50": "synthetic"}


class Affects(enum.Flag):
    """What a setting can change. `identity.py` derives every comparison of settings from this."""

    TRAINING = enum.auto()  # the losses and the scores
    SPEED = enum.auto()  # the time of a step
    SPEED_IF_SET = enum.auto()  # the time of a step, by being on or off but not by its size
    DATA = enum.auto()  # what the workload's function loads
    JUDGING = enum.auto()  # how the sweep's results are judged
    OPERATION = enum.auto()  # how the trial is looked after


_TRAINING, _SPEED = Affects.TRAINING, Affects.SPEED
_BOTH = _TRAINING | _SPEED


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of one trial, under their keys in the job file.

    Stored trial keys leave out the settings that have their default. So adding a setting is safe, but renaming one
    or changing its default would make a resumed sweep train everything again.
    """

    command: Annotated[str | None, _BOTH | Affects.DATA] = None
    args: Annotated[dict[str, Any], _BOTH | Affects.DATA] = field(default_factory=dict)
    data: Annotated[str | None, _BOTH | Affects.DATA] = None
    train_samples: Annotated[int | None, _BOTH | Affects.DATA] = None
    test_samples: Annotated[int | None, _TRAINING | Affects.DATA] = None
    loader_workers: Annotated[int | None, _BOTH] = None
    shard_stream: Annotated[bool | None, _BOTH] = None

    accelerator: Annotated[Accelerator | Literal["auto"], _BOTH] = "auto"
    devices: Annotated[int, _SPEED] = 1
    cpus_per_device: Annotated[int | None, _SPEED] = None
    devices_per_node: Annotated[int | None, _SPEED] = None
    share_devices: Annotated[bool, _SPEED] = False
    collective: Annotated[CollectiveName, _SPEED] = "auto"
    env: Annotated[dict[str, str], _BOTH] = field(default_factory=dict)

    batch_size: Annotated[int | None, _BOTH] = None
    batch_per_device: Annotated[int | None, _BOTH] = None
    micro_batch: Annotated[int | None, _BOTH] = None

    lr: Annotated[float, _TRAINING] = 0.01
    lr_scaling: Annotated[Literal["none", "linear", "sqrt"], _TRAINING] = "none"
    base_batch_size: Annotated[int | None, _TRAINING] = None
    warmup_epochs: Annotated[float, _TRAINING] = 0.0
    warmup_steps: Annotated[int | None, _TRAINING] = None
    warmup_ratio: Annotated[float | None, _TRAINING] = None
    schedule: Annotated[Literal["constant", "step", "cosine", "linear"], _TRAINING] = "constant"
    min_lr_ratio: Annotated[float | None, _TRAINING] = None

    optimizer: Annotated[Literal["sgd", "adam", "adamw"], _BOTH] = "sgd"
    momentum: Annotated[float, _TRAINING | Affects.SPEED_IF_SET] = 0.0
    nesterov: Annotated[bool, _BOTH] = False
    weight_decay: Annotated[float, _TRAINING | Affects.SPEED_IF_SET] = 0.0
    betas: Annotated[list[float] | None, _TRAINING] = None
    eps: Annotated[float | None, _TRAINING] = None
    no_decay: Annotated[bool | None, _TRAINING] = None
    grad_clip: Annotated[float | None, _TRAINING | Affects.SPEED_IF_SET] = None

    precision: Annotated[Precision, _BOTH] = "fp32"
    deterministic: Annotated[bool, _BOTH] = False
    compile: Annotated[bool, _BOTH] = False

    epochs: Annotated[int | float, _TRAINING] = 1
    steps: Annotated[int | None, _TRAINING] = None
    samples: Annotated[int | None, _TRAINING] = None
    max_steps: Annotated[int | None, _TRAINING] = None
    seed: Annotated[int, _TRAINING] = 0
    evals_per_epoch: Annotated[int, _TRAINING] = 1
    eval_steps: Annotated[int | None, _TRAINING] = None
    # A trial's record holds what judged it, so another metric makes another trial.
    metric: Annotated[str | None, _TRAINING] = None
    higher_is_better: Annotated[bool | None, _TRAINING] = None
    target_accuracy: Annotated[float | None, Affects.JUDGING] = None
    stop_at_target: Annotated[bool, _TRAINING] = False
    price_per_device_hour: Annotated[float | None, Affects.JUDGING] = None

    checkpoint_seconds: Annotated[float, Affects.OPERATION] = 300.0
    timeout_seconds: Annotated[float, Affects.OPERATION] = 600.0
    max_restarts: Annotated[int, Affects.OPERATION] = 3

    @property
    def global_batch(self) -> int:
        """The number of samples in one optimizer step, over all devices."""
        if self.batch_per_device:
            return self.batch_per_device * self.devices
        return self.batch_size or 128

    @property
    def local_batch(self) -> int:
        """The largest per-device batch when the global batch is divided evenly."""
        return math.ceil(self.global_batch / self.devices)

    @property
    def forward_batch(self) -> int:
        """The largest number of samples that go through the model at once."""
        return min(self.micro_batch or self.local_batch, self.global_batch)

    @property
    def effective_lr(self) -> float:
        """The peak learning rate, after `lr_scaling`."""
        exponent = {"none": 0.0, "linear": 1.0, "sqrt": 0.5}[self.lr_scaling]
        return float(self.lr * (self.global_batch / (self.base_batch_size or self.global_batch)) ** exponent)

    def scheduled_steps(self, train_samples: int | None) -> int | None:
        """Returns the number of optimizer steps that the schedule spans. For a stream's epochs, that is not known."""
        if self.steps:
            return self.steps
        if self.samples:
            epochs, rest = divmod(self.samples, train_samples) if train_samples else (0, self.samples)
            return epochs * math.ceil((train_samples or 0) / self.global_batch) + math.ceil(rest / self.global_batch)
        return train_samples and rounded_up(self.epochs * math.ceil(train_samples / self.global_batch))

    def total_steps(self, train_samples: int | None) -> int | None:
        """Returns the most optimizer steps that the trial takes, or None if only its stream's end limits them."""
        return min(filter(None, (self.scheduled_steps(train_samples), self.max_steps)), default=None)

    def progress(self, step: int, samples: int, train_samples: int | None) -> float:
        """Returns how far a trial has got, in the unit in which it is compared with others.

        That is steps if they are its length, and otherwise epochs, or samples if its data has no known size.
        """
        return step if self.steps else samples / (train_samples or 1)

    def changed(self, names: Iterable[str]) -> list[str]:
        """Returns those of the named settings that are neither unset, nor zero, nor at their default."""
        return [name for name in names if getattr(self, name) and getattr(self, name) != getattr(Settings, name)]

    def samples_by(self, step: int, train_samples: int | None) -> int:
        """Returns the number of samples trained on by `step`. An epoch's last batch may be short."""
        if train_samples is None:
            return step * self.global_batch
        epochs, within = divmod(step, math.ceil(train_samples / self.global_batch))
        return epochs * train_samples + within * self.global_batch

    def decides(self, name: str) -> bool:
        """Returns whether the setting applies. What a command has no placeholder for is the script's own business."""
        if self.command is None:
            return name != "epochs" or not (self.steps or self.samples)
        if name == "batch_size":
            return bool(self.batch_size or self.batch_per_device)
        if name in ("lr", "lr_scaling", "seed", "epochs"):
            return name.removesuffix("_scaling") in placeholders_in(self.command)
        return name in SCRIPT_SETTINGS

    @property
    def script_threads(self) -> int | None:
        """The threads of a script's rank, where the job decides them. A CPU device is one core unless it says more."""
        return self.cpus_per_device or (1 if self.accelerator == "cpu" else None)

    def command_words(self, nodes: int, output_dir: str) -> list[str]:
        """Returns the words of the trial's command, with its placeholders filled in."""
        values = self.params() | {"batch_per_device": self.local_batch, "lr": self.effective_lr}
        values |= {"nodes": nodes, "output_dir": output_dir}
        return filled(self.command or "", {name: _argument(value) for name, value in values.items()})

    def params(self) -> dict[str, Any]:
        """Returns the settings that apply, under their command-line names. `batch_size` is always the global batch."""
        values: dict[str, Any] = vars(self) | {"batch_size": self.global_batch}
        flat = {name: value for name, value in values.items() if value is not None and self.decides(name)}
        for group in ("args", "env"):
            flat |= {f"{group}.{name}": value for name, value in flat.pop(group).items()}
        return flat

    def labels(self, axes: Iterable[str]) -> dict[str, str]:
        """Returns the devices, batch, learning rate and other `axes` as short text, for names and tables."""
        values = vars(self) | self.params()
        chosen: dict[str, Any] = {"devices": self.devices}
        chosen |= {label: values[name] for label, name in (("batch", "batch_size"), ("lr", "lr")) if self.decides(name)}
        chosen |= {axis: values.get(axis) for axis in axes if axis not in ("batch_size", *chosen)}
        return {name: _label(value) for name, value in chosen.items()}


def rounded_up(steps: float) -> int:
    """Returns a product such as 1.1 × 50 as a whole number of steps, which its rounding error must not raise."""
    return math.ceil(steps * (1 - 1e-14))


def number_text(value: float) -> str:
    """Returns the shortest text that reads back as the same float, such as `0.1`, `1e6` or `2.5e-5`."""
    if not math.isfinite(value) or value == 0 or 1e-4 <= abs(value) < 1e5:
        return json.dumps(value)
    short = min(repr(value), f"{decimal.Decimal(repr(value)).normalize():e}", key=len)
    return re.sub(r"e\+?(-?)0*", r"e\1", short)


def _argument(value: Any) -> str:
    """Returns a value as a word of a command. `True` and `None` are spelt as in Python, and lists as in JSON."""
    if isinstance(value, float):
        return number_text(value)
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def _label(value: Any) -> str:
    if isinstance(value, float):
        return number_text(value)
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    if len(text) <= 60:
        return text
    # The cut may remove the mark that tells one hidden value from another.
    mark = f" ({hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]})" if HIDDEN in text[:-39] else ""
    return f"{text[:20]}…{text[-39:]}{mark}"
