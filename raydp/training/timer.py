"""Times each part of each step without making the host wait for the device."""

from typing import Any

import torch

from raydp.collectives.protocol import Collective, gather
from raydp.core.events import STEP_PARTS, StepTimings
from raydp.training.devices import Device

_COLUMN = {part: column for column, part in enumerate(STEP_PARTS)}


class StepTimer:
    """Times the parts of each step. Laps follow each other with no gap, so they add up to the wall time."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.start(0)

    def start(self, step: int) -> None:
        """Begins a timing window at `step`."""
        self._first_step = step
        self._steps: list[list[float]] = [[0.0] * len(STEP_PARTS)]
        self._samples: list[int] = []
        self._steady: list[bool] = []
        self._laps: list[tuple[list[float], int, Any]] = []
        self._last = self._device.mark()

    def lap(self, part: str) -> None:
        """Counts the time since the last lap towards `part`, which is one of `STEP_PARTS`."""
        self._laps.append((self._steps[-1], _COLUMN[part], self._device.mark()))

    def end_step(self, samples: int, steady: bool) -> None:
        """Ends a step that trained on `samples` samples over all ranks."""
        self._samples.append(samples)
        self._steady.append(steady)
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

    def stop(self, collective: Collective) -> StepTimings:
        """Ends the window, and returns its timings on the slowest rank. Every rank must call this."""
        self.read_laps()
        parts = torch.tensor(self._steps[:-1], dtype=torch.float64)
        warming = torch.tensor(self._steady).logical_not().double()
        collective.host.allreduce(warming)  # a step in which any rank compiled is slow on all
        steady = warming == 0
        totals = gather(collective, parts[steady].sum(0).tolist())
        slowest = int(totals.sum(1).argmax())
        seconds = parts.sum(1) if collective.rank == slowest else torch.zeros_like(warming)
        collective.host.allreduce(seconds)
        return StepTimings(
            first_step=self._first_step,
            seconds=tuple(seconds.tolist()),
            samples=tuple(self._samples),
            steady=tuple(steady.tolist()),
            parts=() if self._device.lazy else tuple(map(tuple, totals.tolist())),
        )
