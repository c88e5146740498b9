"""Brings each step's loss to the host without holding up the device, and notices divergence."""

import time
from collections import deque
from collections.abc import Callable, Iterator

import torch

from raydp.core.events import Progress
from raydp.core.spec import has_blown_up
from raydp.training.totals import Vector
from raydp.training.trainer import Trainer

REPORT_EVERY_SECONDS = 1.0


class LossLog:
    """Holds the losses that have not been reported yet, and notices divergence. All ranks see the same losses."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._unread: list[torch.Tensor] = []
        self._downloads = deque[Callable[[], list[list[float]]]]()
        self._losses: list[float | None] = []
        self._rates: list[float] = []
        self._weight = 0.0  # of the losses that have been read in this timing window
        self.next_step = 0
        self._first_loss: float | None = None
        self._reported_at = time.monotonic()
        self.diverged = False
        self.save_due = False  # a rank has asked for a checkpoint, in a step that has been read

    def add(self, totals: Vector) -> None:
        """Keeps what `Trainer.step` has returned. On a CPU, that is read at once."""
        if isinstance(totals, torch.Tensor):
            self._unread.append(totals)
        else:
            self._take(*totals)
        self._rates.append(float(self._trainer.optimizer.param_groups[0]["lr"]))

    def read(self, all_of_them: bool) -> None:
        """Starts to bring the kept losses to the host, and checks those that are due.

        Unless `all_of_them` are wanted, a GPU's are due at the next call. It then has work queued while the host reads.
        """
        device = self._trainer.device
        if self._unread:
            self._downloads.append(device.download(self._unread))
            self._unread = []
        while len(self._downloads) > (1 if device.runs_behind and not all_of_them else 0):
            for totals in self._downloads.popleft()():
                self._take(*totals)

    def _take(self, loss_sum: float, weight: float, asking_to_save: float) -> None:
        self._losses.append(loss_sum / weight if weight else None)
        self._weight += weight
        self.save_due |= asking_to_save > 0
        if weight:
            self.check(loss_sum / weight)

    def take_tokens(self) -> float | None:
        """Returns the tokens of the steps since the last call, if those are what the loss is a mean over."""
        weight, self._weight = self._weight, 0.0
        return weight if self._trainer.workload.facts.counts_tokens else None

    def check(self, loss: float) -> None:
        """Sets `diverged` if the loss is not finite, or has grown far beyond the first one."""
        if self._first_loss is None:
            self._first_loss = loss
        self.diverged |= has_blown_up(loss, self._first_loss)

    def report(self) -> Progress:
        """Returns the losses that have been read since the last report."""
        count = len(self._losses)
        progress = Progress(
            first_step=self.next_step, losses=tuple(self._losses), learning_rates=tuple(self._rates[:count])
        )
        self.next_step += count
        self._losses, self._rates = [], self._rates[count:]
        self._reported_at = time.monotonic()
        return progress

    def report_if_due(self) -> Iterator[Progress]:
        """Yields a report if the last one is a second old. Even an empty one shows that the trial is alive."""
        if time.monotonic() - self._reported_at >= REPORT_EVERY_SECONDS:
            yield self.report()

    def state(self) -> float | None:
        """Returns the first loss, which is all that a checkpoint has to keep."""
        return self._first_loss

    def load_state(self, state: float | None) -> None:
        """Restores what `state` returned."""
        self._first_loss = state
