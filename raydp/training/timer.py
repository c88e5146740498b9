"""Times each part of each step without making the host wait for the device."""

from collections.abc import Callable
from typing import Any

import torch

from raydp.collectives.protocol import Collective, gather
from raydp.core.events import STEP_PARTS, StepTimings
from raydp.training.contention import core_usage, lost_seconds
from raydp.training.data import BatchLoader
from raydp.training.devices import Device

Lap = Callable[[str], None]  # as `StepTimer.lap`

_COLUMN = {part: column for column, part in enumerate(STEP_PARTS)}


def no_lap(part: str) -> None:
    """Stands for `StepTimer.lap` where nothing is timed."""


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
        self._old_laps = 0  # those that were taken before the last call of `tidy`
        self._loading = [self._loader.busy_seconds]  # at the start, and after each step
        self._usage = core_usage(self._loader.workers.pids)
        self._last = self._device.mark()

    def lap(self, part: str) -> None:
        """Counts the time since the last lap towards `part`, which is one of `STEP_PARTS`."""
        self._laps.append((self._steps[-1], _COLUMN[part], self._device.mark()))

    def begin_step(self, samples: int) -> None:
        """Begins a step that trains on `samples` samples over all ranks."""
        self._samples.append(samples)

    def end_step(self, steady: bool) -> None:
        """Ends the step."""
        self._steady.append(steady)
        self._loading.append(self._loader.busy_seconds)
        self._steps.append([0.0] * len(STEP_PARTS))

    def tidy(self) -> None:
        """Turns the markers from before the last call into seconds. The device has had some steps to reach them."""
        self._read_laps(self._old_laps)
        self._old_laps = len(self._laps)

    def _settle(self) -> None:
        """Waits for the device, and turns all the markers into seconds."""
        self._device.synchronize()
        self._read_laps(len(self._laps))

    def _read_laps(self, count: int) -> None:
        due, self._laps = self._laps[:count], self._laps[count:]
        if due:
            self._device.reach(due[-1][2])
        for row, column, mark in due:
            row[column] += self._device.seconds(self._last, mark)
            self._last = mark

    def stop(self, collective: Collective, tokens: float | None = None) -> StepTimings:
        """Ends the window, and returns its timings on the slowest rank. Every rank must call this."""
        self._settle()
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


class LazyStepTimer(StepTimer):
    """Times steps on XLA, where the host queues many steps and no marker tells when one of them has run.

    All that can be measured is the time between two waits for the device, so the steps between them share it equally.
    It waits wherever a step may differ from the one before, so that no slow step is charged to the others.
    """

    def start(self, step: int) -> None:
        """Begins a timing window at `step`."""
        super().start(step)
        self._settled = 0  # the steps that have their time

    def lap(self, part: str) -> None:
        """Does nothing, as a traced step has no parts."""

    def begin_step(self, samples: int) -> None:
        """Begins a step, after a wait if its batch has another size than the last."""
        if self._samples[-1:] != [samples]:
            self._settle()
        super().begin_step(samples)

    def end_step(self, steady: bool) -> None:
        """Ends the step, with a wait if it was not steady."""
        super().end_step(steady)
        if not steady:
            self._settle()

    def tidy(self) -> None:
        """Waits for the device, and gives the steps so far their time."""
        self._settle()

    def _settle(self) -> None:
        if steps := range(self._settled, len(self._steady)):
            self._device.synchronize()
            began, self._last = self._last, self._device.mark()
            steady = all(self._steady[steps.start :])
            for step in steps:
                self._steps[step][_COLUMN["other"]] = self._device.seconds(began, self._last) / len(steps)
                self._steady[step] = steady
            self._settled = steps.stop
