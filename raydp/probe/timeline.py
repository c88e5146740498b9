"""Divides a script's time among the parts of a step. On a GPU it uses events, and never makes the host wait."""

import time
from collections.abc import Callable
from typing import Any

import torch

from .channel import PARTS

MAX_MARKS = 8192  # in one step; a long evaluation would otherwise hold an event for each of its batches
_COLUMNS = {part: column for column, part in enumerate(PARTS)}


class Laps:
    """The marks of one step, each with the part that began at it. They are times on the host, or CUDA events."""

    def __init__(self, marks: list[tuple[str, Any]]) -> None:
        self.marks = marks
        self.end = marks[-1][1]  # the mark after which the step's values are on the host

    def have_passed(self) -> bool:
        """Returns whether the device has reached the end of the step."""
        return isinstance(self.end, float) or bool(self.end.query())

    def seconds(self) -> list[float]:
        """Returns the time in each of `PARTS`. The laps must have passed."""
        totals, (part, start) = [0.0] * len(PARTS), self.marks[0]
        for following, end in self.marks[1:]:
            totals[_COLUMNS[part]] += end - start if isinstance(end, float) else start.elapsed_time(end) / 1000
            part, start = following, end
        return totals


class Timeline:
    """Follows the part that the script is in. One part ends where the next begins, so they add up to the wall time."""

    def __init__(self) -> None:
        self.part = "other"
        self._stream: torch.cuda.Stream | None = None
        self._mark: Callable[[], Any] = time.perf_counter
        self._marks = [(self.part, self._mark())]

    def enter(self, part: str) -> None:
        """Counts the time from now on towards `part`."""
        if part != self.part and len(self._marks) < MAX_MARKS and not (self._stream and self.is_capturing()):
            self._marks.append((part, self._mark()))
        self.part = part

    def rename(self, part: str) -> None:
        """Counts the current lap towards `part`."""
        self.part, self._marks[-1] = part, (part, self._marks[-1][1])

    def count_all_as(self, part: str) -> None:
        """Counts all the time since the last cut towards `part`, and the time from now on too."""
        self.part, self._marks = part, [(part, self._marks[0][1])]

    def cut(self, device: torch.device | None) -> Laps:
        """Returns the laps since the last cut. The next ones are timed on `device`, which is where the model is."""
        laps, self.part = Laps([*self._marks, ("other", self._mark())]), "other"
        self._marks = laps.marks[-1:]
        if self._stream is None and device and device.type == "cuda":
            # Always this one stream: work on others, such as an exchange that overlaps, counts only where it delays it.
            self._stream, self._mark = torch.cuda.current_stream(device), self._record_event
            laps.end = self._mark()
            self._marks = [(self.part, laps.end)]
        return laps

    def is_capturing(self) -> bool:
        """Returns whether the script is recording a CUDA graph, in which case nothing is really running."""
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def synchronize(self) -> None:
        """Waits for the GPU. It is for the end of the script alone."""
        if self._stream:
            self._stream.synchronize()

    def _record_event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event
