"""Expresses losses and scores as `(sum, weight)`, which adds up exactly over micro-batches and replicas."""

import math
from collections.abc import Callable, Collection
from typing import Any, Protocol

import torch

from raydp.collectives.protocol import Collective, gather
from raydp.core.errors import InputError
from raydp.training.batches import BatchResult, MicroBatch

Weighted = tuple[torch.Tensor, torch.Tensor | float]


class Metric(Protocol):
    """A measure of a held-out set. Each rank updates it with its own micro-batches, and all compute it together."""

    def update(self, batch: MicroBatch, result: BatchResult) -> None:
        """Adds one micro-batch."""

    def compute(self, collective: Collective) -> float | None:
        """Returns the value over all ranks, or None if the metric does not apply to this workload."""


class MeanMetric:
    """A weighted mean over micro-batches. It has no value if `function` returns None for any of them."""

    def __init__(self, function: Callable[[MicroBatch, BatchResult], Weighted | None]) -> None:
        self._function = function
        self._values: list[tuple[Any, Any] | None] = []

    def update(self, batch: MicroBatch, result: BatchResult) -> None:
        """Adds one micro-batch, without making the host wait for a device."""
        value = self._function(batch, result)
        value = value and (value[0].detach(), value[1])
        # On a CPU, a tensor that is kept would pin a whole batch's freed memory in the heap.
        self._values.append((float(value[0]), float(value[1])) if value and value[0].is_cpu else value)

    def compute(self, collective: Collective) -> float | None:
        """Returns the sum over all ranks, divided by the weight."""
        rows = [[*map(float, value), 0.0] if value else [0.0, 0.0, 1.0] for value in self._values]
        sums = sum(torch.tensor(rows, dtype=torch.float64), torch.zeros(3, dtype=torch.float64))
        collective.host.allreduce(sums)
        total, weight, missing = sums.tolist()
        return total / weight if weight and not missing else None


class Accuracy(MeanMetric):
    """The share of right answers among the samples whose label is a class, and is not one of `ignored`.

    Once it has been computed, `chance` is the accuracy of always answering with the most common class.
    """

    def __init__(self, ignored: Collection[int]) -> None:
        super().__init__(self._right_answers)
        self._ignored = ignored
        self._counts: torch.Tensor | None = None  # of each class among the labels
        self.chance: float | None = None

    def _right_answers(self, batch: MicroBatch, result: BatchResult) -> Weighted | None:
        if not is_classification(outputs := result.outputs, result.targets):
            return None
        labels, classes = result.targets.long(), outputs.shape[1]
        counted = (labels >= 0) & (labels < classes)
        for label in self._ignored:
            counted &= labels != label
        known = labels.new_zeros(0) if self._counts is None else self._counts
        counts = torch.nn.functional.pad(known, (0, max(0, classes - len(known))))
        self._counts = counts.index_add(0, labels * counted, counted.long())
        return ((outputs.argmax(1) == labels) & counted).sum(), counted.sum()

    def compute(self, collective: Collective) -> float | None:
        """Returns the accuracy over all ranks, and sets `chance`."""
        own = [] if self._counts is None else self._counts.tolist()
        counts = torch.zeros(int(gather(collective, [len(own)]).max()) + 1, dtype=torch.float64)
        counts[: len(own)] = torch.tensor(own)
        collective.host.allreduce(counts)
        accuracy = super().compute(collective)
        self.chance = None if accuracy is None else float(counts.max() / counts.sum())
        return accuracy


def weighted(value: Any, samples: int, name: str = "loss") -> Weighted:
    """Returns `(sum, weight)` for a `value` that is a batch's mean, one value per sample, or such a pair already."""
    if isinstance(value, (tuple, list)) and len(value) == 2 and _is_number(value[0]) and _is_number(value[1]):
        total, weight = value
        return _scalar(_wide(total)), _scalar(weight.detach()) if isinstance(weight, torch.Tensor) else weight
    if _is_number(value) or (torch.is_tensor(value) and value.shape[0] == samples):
        return _wide(value).mean() * samples, samples
    found = f"shape {tuple(value.shape)}" if torch.is_tensor(value) else f"a {type(value).__name__}"
    raise InputError(
        f"Workload: {name} returned {found} for {samples} samples. "
        "Return the batch's mean, one value per sample, or (sum, weight)."
    )


def perplexity(loss: float) -> float:
    """Returns the exponential of a loss. Above 88 it is infinite, as in fp32, so that no statistic overflows."""
    return math.inf if loss > 88 else math.exp(loss)


def is_classification(outputs: Any, targets: Any) -> bool:
    """Returns whether there is one row of class scores and one class index per sample.

    With more dimensions, only the user knows how they line up.
    """
    if not (torch.is_tensor(outputs) and outputs.is_floating_point() and outputs.dim() == 2 and outputs.shape[1] > 1):
        return False
    is_index = torch.is_tensor(targets) and targets.dtype in (torch.int64, torch.uint8)
    return is_index and targets.shape == outputs.shape[:1]


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, (int, float))


def _scalar(value: torch.Tensor) -> torch.Tensor:
    return value.reshape(()) if value.dim() else value  # a needless reshape would be one more node for backward


def _wide(value: torch.Tensor | float) -> torch.Tensor:
    """Returns the value as a tensor of at least 32 bits, because a sum overflows in half precision."""
    tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
