"""Tells the steady steps of a trial from the others, for its timings and for its peak memory."""

from collections import Counter

from torch._dynamo.utils import counters

from raydp.core.spec import warmup_steps
from raydp.training.devices import Device
from raydp.training.trainer import Trainer


class Warmup:
    """Decides which steps are steady: all but the first few, and those that compiled or tuned something."""

    def __init__(self, trainer: Trainer, steps: range) -> None:
        self._device = trainer.device
        self.last_step = steps.start + warmup_steps(len(steps)) - 1
        per_shape = self._device.tunes_per_shape or trainer.settings.compile
        # A CUDA graph is recorded at the second batch of its size.
        self._slow_per_shape = 2 if trainer.uses_graphs else 1 if per_shape else 0
        self._sizes_seen = Counter[int]()
        self._count, self._recompiling_steps = self._compiled_so_far(), 0
        self.compilations = None if self._device.compilations() is None else 0

    def is_steady(self, step: int, samples: int) -> bool:
        """Returns whether the step that has just ended was steady."""
        self._sizes_seen[samples] += 1
        new_shape = self._sizes_seen[samples] <= self._slow_per_shape
        compiled = self.skip_compilations()
        if self.compilations is not None:
            self.compilations += compiled
        expected = step <= self.last_step or new_shape
        if compiled and not expected and not self._device.lazy:
            self._recompiling_steps += 1
        return not (expected or compiled)

    def notes(self) -> tuple[str, ...]:
        """Returns a note if `torch.compile` compiled again after the first steps."""
        note = (
            "torch.compile compiled again during training, as it does for each new input shape. That time is in "
            "warmup_seconds, not in sec_per_epoch. To see the reasons, set env.TORCH_LOGS=recompiles."
        )
        return (note,) if self._recompiling_steps else ()

    def skip_compilations(self) -> int:
        """Returns the number of compilations since the last call, so that they count against no later step."""
        before, self._count = self._count, self._compiled_so_far()
        return max(0, self._count - before)

    def _compiled_so_far(self) -> int:
        """Counts the device's graphs and the frames of `torch.compile`, which the model may also call itself."""
        return (self._device.compilations() or 0) + int(counters["frames"]["total"])


class PeakMemory:
    """Tracks peak memory. On a GPU only steady steps count, as cuDNN's tuning tries workspaces of gigabytes."""

    def __init__(self, device: Device) -> None:
        self._device, self._tunes, self._steady_bytes = device, device.tunes_per_shape and not device.lazy, 0

    def after_step(self, steady: bool, read: bool = False) -> None:
        """Forgets the peak after a step that was not steady, and otherwise takes it down if `read` is set."""
        if self._tunes and not steady:
            self._device.reset_peak_memory()
        elif self._tunes and read:
            self._steady_bytes = max(self._steady_bytes, self._device.peak_memory() or 0)

    def bytes(self) -> int:
        """Returns the peak, or 0 if it is not known."""
        if not self._tunes:
            return self._device.peak_memory() or 0
        return self._steady_bytes + self._device.graph_memory() if self._steady_bytes else 0
