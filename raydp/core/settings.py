"""One trial's settings, as a replica reads them. Their rules are in `job/schema.py`."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Accelerator = Literal["cpu", "cuda", "xla"]
Precision = Literal["fp32", "tf32", "fp64", "bf16", "fp16"]
BUILT_IN_DATA = ("fashion-mnist", "mnist", "cifar10", "synthetic")


@dataclass(frozen=True, kw_only=True)
class Settings:
    args: dict[str, Any] = field(default_factory=dict)
    data: str | None = None
    train_samples: int | None = None
    test_samples: int | None = None
    loader_workers: int | None = None

    accelerator: Accelerator | Literal["auto"] = "auto"
    devices: int = 1
    cpus_per_device: int | None = None
    devices_per_node: int | None = None
    share_devices: bool = False
    collective: Literal["auto", "gloo", "nccl", "xla", "shm"] = "auto"
    env: dict[str, str] = field(default_factory=dict)

    batch_size: int | None = None
    batch_per_device: int | None = None
    micro_batch: int | None = None

    lr: float = 0.01
    lr_scaling: Literal["none", "linear", "sqrt"] = "none"
    base_batch_size: int | None = None
    warmup_epochs: float = 0.0
    schedule: Literal["constant", "step", "cosine"] = "constant"

    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    grad_clip: float | None = None

    precision: Precision = "fp32"
    deterministic: bool = False
    compile: bool = False

    epochs: int = 1
    max_steps: int | None = None
    seed: int = 0

    evals_per_epoch: int = 1
    target_accuracy: float | None = None
    stop_at_target: bool = False
    price_per_device_hour: float | None = None

    checkpoint_seconds: float = 300.0
    timeout_seconds: float = 600.0
    max_restarts: int = 3

    @property
    def global_batch(self) -> int:
        if self.batch_per_device:
            return self.batch_per_device * self.devices
        return self.batch_size or 128

    @property
    def effective_lr(self) -> float:
        """The peak learning rate, after `lr_scaling`."""
        exponent = {"none": 0.0, "linear": 1.0, "sqrt": 0.5}[self.lr_scaling]
        return float(self.lr * (self.global_batch / (self.base_batch_size or self.global_batch)) ** exponent)

    def steps(self, train_samples: int) -> int:
        whole = self.epochs * -(-train_samples // self.global_batch)
        return min(whole, self.max_steps or whole)

    def samples_by(self, step: int, train_samples: int) -> int:
        """How many samples have been trained on after so many steps."""
        epochs, within = divmod(step, -(-train_samples // self.global_batch))
        return epochs * train_samples + within * self.global_batch

    def without(self, names: Iterable[str]) -> str:
        """Text that is equal for trials that differ in `names` alone. The batch counts as the global one."""
        return repr(vars(self) | {"batch_size": self.global_batch, "batch_per_device": None} | dict.fromkeys(names))

    def params(self) -> dict[str, Any]:
        """The settings under their command-line names, with `batch_size` always the global batch."""
        flat = {name: value for name, value in vars(self).items() if value is not None}
        for group in ("args", "env"):
            flat |= {f"{group}.{name}": value for name, value in flat.pop(group).items()}
        return flat | {"batch_size": self.global_batch}

    def labels(self, axes: Iterable[str]) -> dict[str, str]:
        """What tells this trial from the others of its sweep, as short text."""
        values = vars(self) | self.params()
        chosen: dict[str, Any] = {"devices": self.devices, "batch": self.global_batch, "lr": self.lr}
        chosen |= {axis: values.get(axis) for axis in axes if axis not in ("batch_size", *chosen)}
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in chosen.items()}
        return {name: text if len(text) <= 60 else f"{text[:20]}…{text[-39:]}" for name, text in texts.items()}


# These decide how a trial is looked after, never what it computes or how fast.
OPERATIONAL = frozenset({"checkpoint_seconds", "timeout_seconds", "max_restarts"})
# These say how a sweep's results are judged.
GOALS = frozenset({"target_accuracy", "price_per_device_hour"})
# These change a trial's speed, and never its training.
LAYOUT = frozenset({"devices", "devices_per_node", "cpus_per_device", "share_devices", "collective"})
