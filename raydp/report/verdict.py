"""What `raydp verify` found, in words and as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raydp.core.events import Cause, Equivalence
from raydp.core.records import Trial
from raydp.core.settings import Settings

_CAUSES: dict[Cause, str] = {
    "batch_norm": "BatchNorm normalises each replica's share of the batch by itself.",
    "randomness": "Randomness (dropout or augmentation) is drawn for each replica's share.",
    "mixed_samples": "The model's output for one sample depends on the other samples of its batch.",
    "loss": "The loss is not a mean over samples. For a sum, a token mean or class weights, return (sum, weight).",
    "unseeded": "Randomness comes from a generator that raydp does not seed. Draw from torch, numpy.random or random.",
    "state": "The model keeps state in a buffer that each replica updates from its own share.",
}
_CURED_BY_PIECES = {"batch_norm", "randomness", "mixed_samples"}


@dataclass(frozen=True)
class Check:
    trial: Trial
    compared: Equivalence | None
    error: str | None

    @property
    def equivalent(self) -> bool:
        return self.compared is not None and self.compared.steps > 0 and self.compared.fault is None

    def as_json(self) -> dict[str, Any]:
        compared = self.compared
        return {
            "params": self.trial.settings.params(),
            "equivalent": self.equivalent,
            "error": self.error,
            "fault": vars(compared.fault) if compared and compared.fault else None,
            "causes": list(compared.causes) if compared else [],
        }

    def lines(self) -> list[str]:
        compared = self.compared
        if compared is None:
            return [f"{self.trial.name}: could not be checked: {self.error}"]
        if compared.steps == 0:
            return [f"{self.trial.name}: could not be checked: the first step is not finite even on one replica."]
        basis = f"{compared.precision}, tolerance {compared.tolerance:g}"
        if (fault := compared.fault) is None:
            return [
                f"{self.trial.name}: the same as on one device, to rounding ({compared.steps} steps, {basis}).",
                *(f"  largest {each.kind} difference: {each.size:.1e} ({each.tensor})" for each in compared.largest),
            ]
        what = "the loss" if fault.kind == "loss" else f"the {fault.kind} of {fault.tensor}"
        lines = [
            f"{self.trial.name}: NOT the same as on one device.",
            f"  They part at step {fault.step}, where {what} differs by {fault.size:.1e} of its size ({basis}).",
            *(f"  Cause: {_CAUSES[cause]}" for cause in compared.causes),
        ]
        if not compared.causes:
            lines.append("  No usual cause shows. Look for code that reads the batch's size, the rank or a counter.")
        return lines


def verdict_lines(checks: Sequence[Check]) -> list[str]:
    lines = [line for check in checks for line in check.lines()]
    if any(check.compared and _CURED_BY_PIECES & set(check.compared.causes) for check in checks):
        piece = min(_largest_piece(check.trial.settings) for check in checks)
        lines.append(f"Remedy: set micro_batch={piece}, which cuts batches the same way on any number of devices.")
    return lines


def _largest_piece(settings: Settings) -> int:
    """The one that gives each device a piece, and if possible just one."""
    batch, devices = settings.global_batch, settings.devices
    piece = -(-batch // devices)
    return piece if -(-batch // piece) >= devices else max(1, batch // devices)
