"""Times each part of each step without making the host wait for the device."""

from typing import Any

import torch

from raydp.collectives.protocol import Collective, gather
from raydp.core.events import STEP_PARTS, StepTimings
from raydp.training.contention import core_usage, lost_seconds
from raydp.training.data import BatchLoader
from raydp.training.devices import Device

_COLUMN = {part: column for column, part in enumerate(STEP_PARTS)}


class StepTimer:
    """Times the parts of each step. Laps follow each other with no gap, so they add up to the wall time."""

    def __init__(self, device: Device, loader: BatchLoader) -> None:
        self._device, self._loader = device, loader
        self.start(0)

    def start(self, step: int) -> None:
        """Begins a timing window at `step`."""
        self._first_step = step
        self._steps: list[list[float]] = [[0.0] * len(STEP_PARTS)]
        self._samples: list[int] = []
        self._steady: list[bool] = []
        self._laps: list[tuple[list[float], int, Any]] = []
        self._loading = [self._loader.busy_seconds]  # at the start, and after each step
        self._usage = core_usage(self._loader.workers.pids)
        self._last = self._device.mark()

    def lap(self, part: str) -> None:
        """Counts the time since the last lap towards `part`, which is one of `STEP_PARTS`."""
        self._laps.append((self._steps[-1], _COLUMN[part], self._device.mark()))

    def end_step(self, samples: int, steady: bool) -> None:
        """Ends a step that trained on `samples` samples over all ranks."""
        self._samples.append(samples)
        self._steady.append(steady)
        self._loading.append(self._loader.busy_seconds)
        self._steps.append([0.0] * len(STEP_PARTS))

    def read_laps(self) -> None:
        """Waits for the device, and turns the markers of the laps so far into seconds."""
        self._device.synchronize()
        if self._device.lazy and self._samples:  # the wait was the last step's work
            self._laps.append((self._steps[-2], _COLUMN["optimizer"], self._device.mark()))
        for row, column, mark in self._laps:
            row[column] += self._device.seconds(self._last, mark)
            self._last = mark
        self._laps = []

    def stop(self, collective: Collective, tokens: float | None = None) -> StepTimings:
        """Ends the window, and returns its timings on the slowest rank. Every rank must call this."""
        self.read_laps()
        lost = lost_seconds(self._usage, core_usage(self._loader.workers.pids))
        parts = torch.tensor(self._steps[:-1], dtype=torch.float64)
        warming = torch.tensor(self._steady).logical_not().double()
        collective.host.allreduce(warming)  # a step in which any rank compiled is slow on all
        steady = warming == 0
        # Batches that were prefetched before the steady steps are a head start, which a long run would not have.
        head_start = torch.tensor(self._loading, dtype=torch.float64).diff()[steady].sum() - parts[steady].sum()
        parts[steady, _COLUMN["data"]] += head_start.clamp(min=0) / steady.sum()
        totals, lost_by_rank = gather(collective, [*parts[steady].sum(0).tolist(), lost]).split(len(STEP_PARTS), dim=1)
        slowest = int(totals.sum(1).argmax())
        seconds = parts.sum(1) if collective.rank == slowest else torch.zeros_like(warming)
        collective.host.allreduce(seconds)
        return StepTimings(
            first_step=self._first_step,
            seconds=tuple(seconds.tolist()),
            samples=tuple(self._samples),
            steady=tuple(steady.tolist()),
            parts=() if self._device.lazy else tuple(map(tuple, totals.tolist())),
            tokens=tokens,
            lost_seconds=float(lost_by_rank.max()),
        )
