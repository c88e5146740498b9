"""All that differs between a CPU core, a CUDA GPU and an XLA device."""

import contextlib
import ctypes
import os
import platform
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch

from raydp.collectives.waiting import waiting_for_peers
from raydp.core.errors import InputError
from raydp.core.settings import Accelerator, Precision, Settings

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_GLIBC = ctypes.CDLL(None) if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


class Device:
    """A CPU. The others override what they do differently."""

    target = torch.device("cpu")
    data_target = torch.device("cpu")  # where batches are gathered and transformed
    is_host = True  # reading a result costs nothing
    bucket_bytes = 4 * 2**20
    fused_optimizers = False
    lazy = False  # operations are traced and run later, so a step has no parts to time
    tunes_per_shape = False  # the first batch of each size is slow

    def __init__(self, threads: int) -> None:
        self.threads = threads

    @property
    def name(self) -> str:
        found = _from_proc("/proc/cpuinfo", r"model name\s*: (.*)")
        return found or platform.processor() or platform.machine()

    def begin_trial(self, settings: Settings) -> None:
        torch.set_num_threads(self.threads)
        if _GLIBC:
            # By default glibc returns each step's activations to the kernel and faults them back in.
            _GLIBC.mallopt(_M_MMAP_MAX, 0)
            _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)
            _GLIBC.mallopt(_M_TOP_PAD, 16 * 2**20)

    def reset_peak_memory(self) -> None:
        return_freed_memory()  # what the last trial kept is not this trial's memory
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def peak_memory(self) -> int | None:
        kibibytes = _from_proc("/proc/self/status", r"VmHWM:\s*(\d+)")
        return int(kibibytes) * 1024 if kibibytes else None

    def holds(self, data_bytes: int) -> bool:
        """Whether a data set of this size may stay on the device."""
        return True

    def prefers_channels_last(self, precision: Precision) -> bool:
        return precision != "fp64"

    def autocast(self, precision: Precision) -> contextlib.AbstractContextManager[Any]:
        if precision in HALF:
            return torch.autocast(self.target.type, HALF[precision])
        return contextlib.nullcontext()

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """From the host to `data_target`, without waiting."""
        return tensor

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def mark(self) -> Any:
        """A point in the device's work, for `seconds`."""
        return time.perf_counter()

    def seconds(self, start: Any, end: Any) -> float:
        return float(end - start)

    def launch(self) -> None:
        """Starts the work traced so far."""

    def synchronize(self) -> None:
        """Waits for all work."""

    def compilations(self) -> int | None:
        return None


class Cuda(Device):
    is_host = False
    bucket_bytes = 25 * 2**20
    fused_optimizers = True
    tunes_per_shape = True

    def __init__(self, threads: int, index: int = 0) -> None:
        super().__init__(threads)
        if not torch.cuda.is_available():
            raise InputError(
                f"accelerator: torch {torch.__version__} finds no usable GPU on this node. "
                "Install a CUDA build of torch that suits the driver, or set accelerator: cpu."
            )
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read once, and needed for `deterministic`
        self.target = self.data_target = torch.device("cuda", index)
        torch.cuda.set_device(self.target)

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.target)

    def begin_trial(self, settings: Settings) -> None:
        super().begin_trial(settings)
        torch.set_float32_matmul_precision("high" if settings.precision == "tf32" else "highest")
        torch.backends.cudnn.allow_tf32 = settings.precision == "tf32"  # torch's default is not true fp32
        torch.backends.cudnn.benchmark = not settings.deterministic
        torch.backends.cudnn.deterministic = settings.deterministic
        torch.use_deterministic_algorithms(settings.deterministic)
        torch.cuda.empty_cache()

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.target)

    def peak_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated(self.target)

    def holds(self, data_bytes: int) -> bool:
        return bool(data_bytes <= torch.cuda.get_device_properties(self.target).total_memory // 8)

    def prefers_channels_last(self, precision: Precision) -> bool:
        return precision in ("tf32", "bf16", "fp16")  # it pays on tensor cores alone

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory().to(self.target, non_blocking=True) if tensor.is_cpu else tensor

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.cuda.manual_seed(seed)

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000)

    @waiting_for_peers()  # the device may be in an allreduce
    def synchronize(self) -> None:
        torch.cuda.synchronize(self.target)


class Xla(Device):
    """Batches are made on the host, so that every step is the same graph."""

    is_host = False
    bucket_bytes = 2**62
    lazy = True
    tunes_per_shape = True

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        try:
            import torch_xla
            import torch_xla.core.xla_model
            import torch_xla.debug.metrics
        except ImportError as error:
            raise InputError(
                f"accelerator: xla needs torch_xla on every node ({error}). Install raydp's `xla` extra."
            ) from None
        self._xla = torch_xla
        self.target = torch_xla.device()

    @property
    def name(self) -> str:
        kind = self._xla.core.xla_model.xla_device_kind(self.target)
        return f"XLA on {super().name}" if self._xla.runtime.device_type() == "CPU" else str(kind)

    def begin_trial(self, settings: Settings) -> None:
        super().begin_trial(settings)
        # A TPU's default multiplies fp32 in bf16.
        self._xla._XLAC._xla_set_mat_mul_precision("highest" if settings.precision == "fp32" else "default")

    def peak_memory(self) -> int | None:
        return None  # XLA's peak cannot be reset, so it may be an earlier trial's

    def prefers_channels_last(self, precision: Precision) -> bool:
        return False

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._xla.manual_seed(seed, str(self.target))

    def launch(self) -> None:
        self._xla.sync()

    @waiting_for_peers()
    def synchronize(self) -> None:
        self._xla.sync(wait=True)
        self._xla.core.xla_model.wait_device_ops()

    def compilations(self) -> int | None:
        return int(self._xla.debug.metrics.counter_value("UncachedCompile") or 0)


def return_freed_memory() -> None:
    """To the kernel, which `begin_trial` has told the allocator never to do by itself."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def open_device(accelerator: Accelerator, threads: int, gpu: int = 0) -> Device:
    if accelerator == "cuda":
        return Cuda(threads, gpu)
    return Xla(threads) if accelerator == "xla" else Device(threads)


def _from_proc(path: str, pattern: str) -> str | None:
    try:
        found = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return found[1] if found else None
