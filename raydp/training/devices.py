"""Holds all that differs between a CPU core, a CUDA GPU and an XLA device."""

import contextlib
import ctypes
import functools
import gc
import platform
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from raydp.collectives.waiting import waiting_for_peers
from raydp.core.errors import InputError
from raydp.core.hardware import from_proc, processor_name
from raydp.core.settings import Accelerator, Precision, Settings
from raydp.training.forks import protect_forks

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
EXACT = ("fp32", "fp64")  # the precisions in which no operation is rounded to fewer bits
NO_CONTEXT = contextlib.nullcontext()
_GLIBC = ctypes.CDLL(None) if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


class Device:
    """The CPU cores of one replica. `Cuda` and `Xla` override what they do differently."""

    target = torch.device("cpu")
    data_target = torch.device("cpu")  # where batches are gathered and transformed
    is_host = True  # the host can read a result without waiting for a device
    runs_behind = False  # the host queues work, and reads a result only some steps later
    first_bucket_bytes = 2**20  # small, as in DDP, so that the allreduce begins early in backward
    bucket_bytes = 4 * 2**20
    fused_dtypes: Sequence[torch.dtype] = (torch.float32, torch.float64)  # of the weights that fused optimizers take
    has_graphs = False  # that `torch.compile` can record, and replay with one launch
    lazy = False  # operations are traced and run later, so a step has no parts to time
    tunes_per_shape = False  # the first batch of each size is slow

    def __init__(self, threads: int) -> None:
        self.threads = threads
        protect_forks()

    @property
    def name(self) -> str:
        """Returns the model name of the processor."""
        return processor_name()

    def begin_trial(self, settings: Settings) -> None:
        """Sets the options of this process that a trial depends on, whatever an earlier trial left them at."""
        torch.set_num_threads(self.threads)
        if _GLIBC:
            # By default glibc returns each step's activations to the kernel and faults them back in.
            _GLIBC.mallopt(_M_MMAP_MAX, 0)
            _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)
            _GLIBC.mallopt(_M_TOP_PAD, 16 * 2**20)

    def release_memory(self) -> None:
        """Gives up the device memory that this process keeps for reuse. On a CPU, the next trial does that."""

    def reset_peak_memory(self) -> None:
        """Makes `peak_memory` count from now on."""
        return_freed_memory()  # what the last trial kept is not this trial's memory
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def peak_memory(self) -> int | None:
        """Returns the most bytes that were in use since the last reset, or None if that cannot be known."""
        kibibytes = from_proc("/proc/self/status", r"VmHWM:\s*(\d+)")
        return int(kibibytes) * 1024 if kibibytes else None

    def graph_memory(self) -> int:
        """Returns the bytes that recorded graphs work in, which `peak_memory` does not see in a replay."""
        return 0

    def holds(self, data_bytes: int) -> bool:
        """Returns whether a data set of this size may stay on the device."""
        return True

    def prefers_channels_last(self, precision: Precision) -> bool:
        """Returns whether convolutions are faster here in the `channels_last` memory format."""
        return precision != "fp64"

    def autocast(self, precision: Precision) -> contextlib.AbstractContextManager[Any]:
        """Returns the context in which the model runs at this precision."""
        if precision in HALF:
            return torch.autocast(self.target.type, HALF[precision])
        return NO_CONTEXT

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a host tensor's copy on `data_target`, without waiting for it to arrive."""
        return tensor

    @functools.lru_cache(maxsize=256)  # noqa: B019  (a device lasts as long as its process)
    def constant(self, value: float | tuple[float, ...], dtype: torch.dtype) -> torch.Tensor:
        """Returns a number or a tuple as a tensor on the device. It is uploaded once, so no caller may change it."""
        return self.upload(torch.tensor(value, dtype=dtype)).to(self.target)

    def download(self, rows: Sequence[torch.Tensor]) -> Callable[[], list[list[float]]]:
        """Starts to bring vectors of one length to the host, and returns a function that gives their values."""
        return lambda: [row.tolist() for row in rows]

    def note_shapes(self, kind: object, inputs: Any) -> None:
        """Compares a micro-batch's shapes with those of earlier ones of the same `kind`. Only a GPU needs that."""

    def seed(self, seed: int) -> None:
        """Seeds torch's generators for the host and for this device."""
        torch.default_generator.manual_seed(seed)

    def mark(self) -> Any:
        """Returns a marker of this point in the device's work, to be passed to `seconds`."""
        return time.perf_counter()

    def reach(self, marker: Any) -> None:
        """Waits until the device has got to a marker, and not for the work after it."""

    def seconds(self, start: Any, end: Any) -> float:
        """Returns the time between two markers. The device must have reached both."""
        return float(end - start)

    def launch(self) -> None:
        """Starts the work that has been traced so far. Only XLA traces work."""

    def synchronize(self) -> None:
        """Waits until the device has finished all of its work."""

    def compilations(self) -> int | None:
        """Returns the number of graphs that this process has compiled, or None if the device compiles none."""
        return None


class Cuda(Device):
    """One CUDA GPU. The host queues work on it, and reading any result makes the host wait."""

    is_host = False
    runs_behind = True
    bucket_bytes = 25 * 2**20
    fused_dtypes = (torch.float32, torch.float64, *HALF.values())
    has_graphs = True
    tunes_per_shape = True
    _tuned_shapes: dict[object, list[torch.Size]] | None = None  # by kind of micro-batch, while cuDNN tunes

    def __init__(self, threads: int, index: int = 0) -> None:
        super().__init__(threads)
        if not torch.cuda.is_available():
            raise InputError(
                f"accelerator: torch {torch.__version__} finds no usable GPU on this node. "
                "Install a CUDA build of torch that suits the driver, or set accelerator: cpu."
            )
        self.target = self.data_target = torch.device("cuda", index)
        torch.cuda.set_device(self.target)
        self._stream = torch.cuda.current_stream()  # looking it up takes longer than recording an event
        self._repeats_every_draw = True

    @property
    def name(self) -> str:
        """Returns the model name of the GPU."""
        return torch.cuda.get_device_name(self.target)

    def begin_trial(self, settings: Settings) -> None:
        """Also sets TF32, cuDNN's tuning and determinism as the trial asks, and empties the memory cache."""
        super().begin_trial(settings)
        torch.set_float32_matmul_precision("high" if settings.precision == "tf32" else "highest")
        torch.backends.cudnn.allow_tf32 = settings.precision not in EXACT  # which is torch's own default
        torch.backends.cudnn.benchmark = not settings.deterministic
        self._tuned_shapes = None if settings.deterministic else {}
        torch.backends.cudnn.deterministic = settings.deterministic
        torch.use_deterministic_algorithms(settings.deterministic)
        torch.cuda.empty_cache()
        torch.cuda.manual_seed(settings.seed)
        self._repeats_every_draw = settings.deterministic or settings.micro_batch is not None

    def release_memory(self) -> None:
        """Empties torch's cache, which neither NCCL nor another replica on this GPU can allocate from."""
        gc.collect()
        with contextlib.suppress(torch.AcceleratorError):  # after a failed kernel, this process is about to be ended
            torch.cuda.empty_cache()

    def reset_peak_memory(self) -> None:
        """Resets the statistics of torch's GPU allocator."""
        torch.cuda.reset_peak_memory_stats(self.target)

    def peak_memory(self) -> int | None:
        """Returns the most bytes that tensors have taken on the GPU."""
        return torch.cuda.max_memory_allocated(self.target)

    def graph_memory(self) -> int:
        """Returns what no tensor takes of the allocator's private pools. A replay keeps its activations there."""
        private = (each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))
        return sum(each["total_size"] - each["allocated_size"] for each in private)

    def holds(self, data_bytes: int) -> bool:
        """Returns whether the data takes at most an eighth of the GPU's memory."""
        return bool(data_bytes <= torch.cuda.get_device_properties(self.target).total_memory // 8)

    def prefers_channels_last(self, precision: Precision) -> bool:
        """Returns whether this precision runs on tensor cores, where alone the format is faster."""
        return precision not in EXACT

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Starts a copy from pinned memory, and returns the tensor on the GPU."""
        return tensor.pin_memory().to(self.target, non_blocking=True) if tensor.is_cpu else tensor

    def download(self, rows: Sequence[torch.Tensor]) -> Callable[[], list[list[float]]]:
        """Queues one copy to pinned memory. The returned function waits for that, and not for any later work."""
        on_host, copied = torch.stack(list(rows)).to("cpu", non_blocking=True), self.mark()

        def values() -> list[list[float]]:
            self.reach(copied)
            return on_host.tolist()

        return values

    def note_shapes(self, kind: object, inputs: Any) -> None:
        """Ends cuDNN's tuning once shapes vary, as with padding. Each new shape would take as long as many steps."""
        if self._tuned_shapes is not None:
            leaves = [inputs] if torch.is_tensor(inputs) else tree_leaves(inputs)
            shapes = [leaf.shape for leaf in leaves if torch.is_tensor(leaf)]
            if self._tuned_shapes.setdefault(kind, shapes) != shapes:
                torch.backends.cudnn.benchmark, self._tuned_shapes = False, None

    def seed(self, seed: int) -> None:
        """Seeds the generators of the host and of the GPU.

        Seeding the GPU's default generator makes cuDNN rebuild the dropout state of recurrent layers, which is slow and
        waits for the GPU. Seeding a second generator with the same state does not, so it is used where it is enough.
        """
        super().seed(seed)
        default = torch.cuda.default_generators[self.target.index]
        (default if self._repeats_every_draw else default.graphsafe_get_state()).manual_seed(seed)

    def mark(self) -> Any:
        """Returns a CUDA event that is recorded after the work queued so far."""
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    @waiting_for_peers()
    def reach(self, marker: Any) -> None:
        """Waits for a CUDA event, which may come after an allreduce that waits for other ranks."""
        marker.synchronize()

    def seconds(self, start: Any, end: Any) -> float:
        """Returns the time between two CUDA events."""
        return float(start.elapsed_time(end) / 1000)

    @waiting_for_peers()
    def synchronize(self) -> None:
        """Waits for the GPU, which may itself be waiting for other ranks in an allreduce."""
        torch.cuda.synchronize(self.target)


class Xla(Device):
    """One XLA device, such as a TPU chip. Batches are made on the host, so that every step is the same graph."""

    is_host = False
    first_bucket_bytes = bucket_bytes = 2**62
    fused_dtypes = ()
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
        """Returns the kind of chip, or the processor's name for XLA's CPU device."""
        kind = self._xla.core.xla_model.xla_device_kind(self.target)
        return f"XLA on {super().name}" if self._xla.runtime.device_type() == "CPU" else str(kind)

    def begin_trial(self, settings: Settings) -> None:
        """Also asks for true fp32 where the trial does. By default, a TPU multiplies fp32 values in bf16."""
        super().begin_trial(settings)
        self._xla._XLAC._xla_set_mat_mul_precision("highest" if settings.precision == "fp32" else "default")

    def peak_memory(self) -> int | None:
        """Returns None. XLA's peak cannot be reset, so it may be that of an earlier trial."""
        return None

    def prefers_channels_last(self, precision: Precision) -> bool:
        """Returns False, because XLA's compiler chooses the memory formats."""
        return False

    def seed(self, seed: int) -> None:
        """Seeds the generators of the host and of the XLA device."""
        super().seed(seed)
        self._xla.manual_seed(seed, str(self.target))

    def launch(self) -> None:
        """Ends the traced graph, and starts to run it."""
        self._xla.sync()

    @waiting_for_peers()
    def synchronize(self) -> None:
        """Runs the traced graph and waits for it, which may mean waiting for other ranks in an allreduce."""
        self._xla.sync(wait=True)
        self._xla.core.xla_model.wait_device_ops()

    def compilations(self) -> int | None:
        """Returns the number of graphs that were not found in XLA's cache."""
        return int(self._xla.debug.metrics.counter_value("UncachedCompile") or 0)


def return_freed_memory() -> None:
    """Gives freed memory back to the kernel, which `begin_trial` has told the allocator never to do by itself."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def open_device(accelerator: Accelerator, threads: int, gpu: int = 0) -> Device:
    """Returns this process's device. `gpu` is its index among the GPUs that the process can see."""
    if accelerator == "cuda":
        return Cuda(threads, gpu)
    return Xla(threads) if accelerator == "xla" else Device(threads)
