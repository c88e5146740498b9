"""Executors, each of which is a way to run a trial."""

from collections.abc import Generator
from typing import Protocol

from raydp.core.events import Event
from raydp.core.spec import TrialSpec


class TrialExecutor(Protocol):
    """Runs one attempt at a trial. The driver does the rest: restarts, checkpoints on disk, records and MLflow."""

    def run(self, spec: TrialSpec, checkpoint: bytes | None) -> Generator[Event, None, None]:
        """Trains from the start, or on from the state of an earlier `Checkpointed`, and yields what happens.

        The events are `RanksPlaced`, `TrialStarted`, any others, and last `TrialFinished` or `TrialFailed`. Trials
        that run side by side call this from separate threads.
        """
