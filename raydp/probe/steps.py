"""What the probe keeps of a step until it reports it.

At a step's end the probe copies only what the script could still change. It works out many steps' reports together.
"""

from dataclasses import dataclass

from .channel import Step
from .passes import StepPasses
from .tensors import Number
from .timeline import Laps


@dataclass(kw_only=True)
class Counts:
    """How often the script has so far done each thing that may take a step off the clock."""

    forwards: int
    inferences: int
    saves: int
    compiled: int


@dataclass(kw_only=True)
class EndedStep:
    """A step that the host has finished, and whose times and values the device may not have computed yet."""

    laps: Laps
    passes: StepPasses
    before: Counts
    after: Counts
    rates: list[float]
    weights_checksum: list[Number]
    ended_at: float

    def report(self) -> Step:
        """Returns the report on the step. Its laps must have passed."""
        batches = self.passes.batches()
        losses = [float(each.loss) for each in self.passes.in_gradient if each.loss is not None]
        checksums = {"inputs": [each for batch in batches for each in batch.checksum], "weights": self.weights_checksum}
        return Step(
            seconds=self.laps.seconds(),
            samples=sum(batch.samples for batch in batches),
            batches=len(batches),
            synced=sum(each.synced for each in self.passes.of_one_model()),
            forwards=self.after.forwards - self.before.forwards,
            inferences=self.after.inferences - self.before.inferences,
            saves=self.after.saves - self.before.saves,
            compiled=self.after.compiled - self.before.compiled,
            rates=self.rates,
            ended_at=self.ended_at,
            loss=sum(losses) if losses else None,
            checksums={name: sum(map(float, values)) for name, values in checksums.items() if values},
        )
