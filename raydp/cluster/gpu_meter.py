"""Reads a GPU's energy and utilisation through NVML, in a thread of the actor that holds the GPU."""

import contextlib
import os
import threading
import time
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import pynvml

from raydp.core.events import GpuUsage

SAMPLE_SECONDS = 0.2  # NVML's own counters change five to ten times a second

Span = tuple[float, float]  # its start and its end, each in seconds before now


class GpuMeter:
    """Samples one GPU from now until `usage` is called. Whatever NVML cannot tell is absent from the result."""

    def __init__(self, gpu: str) -> None:
        """`gpu` is the index or the UUID by which Ray knows the GPU."""
        self._times, self._joules, self._busy_seconds = array("d"), array("d"), array("d")
        self._stopped, self._uuid = threading.Event(), ""
        self._thread = threading.Thread(target=self._run, args=[gpu], name="gpu-meter", daemon=True)
        self._thread.start()

    def usage(self, training: Sequence[Span]) -> GpuUsage | None:
        """Stops, and returns the energy of the whole time with the means over the spans of `training`."""
        now = time.monotonic()
        self._stopped.set()
        self._thread.join(5)
        if self._thread.is_alive() or len(self._times) < 2:
            return None
        ends = now - np.array(training).reshape(-1, 2)

        def mean_rate(totals: Sequence[float]) -> float | None:
            grown = np.diff(np.interp(ends, self._times, totals)).sum()
            return _known(grown / np.diff(ends).sum()) if training else None

        return GpuUsage(
            uuid=self._uuid,
            joules=_known(self._joules[-1] - self._joules[0]),
            watts=mean_rate(self._joules),
            utilization=mean_rate(self._busy_seconds),
        )

    def _run(self, gpu: str) -> None:
        try:
            pynvml.nvmlInit()
            handle = _handle(gpu)
            self._uuid = pynvml.nvmlDeviceGetUUID(handle)
        except pynvml.NVMLError:
            return
        self._sample(handle)
        while not self._stopped.wait(SAMPLE_SECONDS):
            self._sample(handle)
        self._sample(handle)

    def _sample(self, handle: Any) -> None:
        """Adds a reading. A GPU before Volta has no energy counter, and one with MIG no utilisation."""
        joules = busy = np.nan
        with contextlib.suppress(pynvml.NVMLError):
            joules = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000
        with contextlib.suppress(pynvml.NVMLError):
            busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        now = time.monotonic()
        self._busy_seconds.append(self._busy_seconds[-1] + busy * (now - self._times[-1]) if self._times else 0)
        self._joules.append(joules)
        self._times.append(now)


def _handle(gpu: str) -> Any:
    """Returns NVML's handle of the GPU. It raises if an index may mean another GPU to NVML than it does to CUDA."""
    if not gpu.isdigit():
        return pynvml.nvmlDeviceGetHandleByUUID(gpu)
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    # NVML numbers the GPUs by their place on the bus. CUDA does too, but by default puts faster models first.
    if len(set(map(pynvml.nvmlDeviceGetName, handles))) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return pynvml.nvmlDeviceGetHandleByIndex(int(gpu))


def _known(value: float) -> float | None:
    return float(value) if value >= 0 else None  # NaN stands for a reading that failed
