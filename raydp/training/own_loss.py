"""Reads the loss that a model or a `step` returns, and finds the weight that makes such means add up exactly.

A model returns a mean, and does not say over what. So it is watched once, to see which labels reach PyTorch's
cross-entropy, and whether they were shifted on the way.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from raydp.core.errors import InputError
from raydp.training.batches import BatchResult, MicroBatch
from raydp.training.metrics import weighted


@dataclass(frozen=True, kw_only=True)
class Labels:
    """The labels that a model's own loss is a mean over."""

    key: str  # in the batch
    shifted: bool  # each position predicts the next label, as in a causal language model
    ignore_index: int

    def of(self, batch: Mapping[str, Any]) -> torch.Tensor:
        """Returns a batch's labels, each at the position of the logits that predict it."""
        labels: torch.Tensor = batch[self.key]
        return F.pad(labels[..., 1:], (0, 1), value=self.ignore_index) if self.shifted else labels


class WatchedLabels(torch.overrides.TorchFunctionMode):
    """Notes the targets of each mean cross-entropy inside the block."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.cross_entropy, F.nll_loss) and kwargs["reduction"] == "mean":
            self._seen.append((args[1].flatten(), kwargs["ignore_index"]))
        return function(*args, **kwargs or {})

    def among(self, batch: Any) -> Labels | None:
        """Returns which of a batch's tensors all those targets were, or None if they were not one of them."""
        if not (isinstance(batch, Mapping) and self._seen):
            return None
        found = {next(_matches(batch, targets, ignore_index), None) for targets, ignore_index in self._seen}
        return found.pop() if len(found) == 1 else None


def _matches(batch: Mapping[str, Any], targets: torch.Tensor, ignore_index: int) -> Iterator[Labels]:
    keys = [key for key, value in batch.items() if torch.is_tensor(value) and not value.is_floating_point()]
    for key in sorted(keys, key=lambda key: "label" not in str(key)):  # without padding, the inputs match too
        for shifted in (False, True) if batch[key].dim() > 1 else (False,):
            labels = Labels(key=key, shifted=shifted, ignore_index=ignore_index)
            forms = [labels.of(batch), batch[key][..., 1:]] if shifted else [batch[key]]
            if any(torch.equal(form.flatten().long(), targets.long()) for form in forms):
                yield labels


def own_result(returned: Any, batch: MicroBatch, labels: Labels | None, caller: str) -> BatchResult:
    """Returns the summed loss, the outputs and the targets in what `caller`, the model or the step, has returned."""
    parts = returned if isinstance(returned, Mapping) else {"loss": returned}
    if (loss := parts.get("loss")) is None:
        keys = ", ".join(map(str, batch.inputs)) if isinstance(batch.inputs, Mapping) else "no keys"
        raise InputError(
            f"Workload: {caller} returned no loss for a batch with {keys}. "
            "A Hugging Face model needs a head, and a column that is named `labels` or `label`."
        )
    given = batch.inputs.get("labels") if isinstance(batch.inputs, Mapping) else None
    targets = labels.of(batch.inputs) if labels else given
    if labels and torch.is_tensor(loss) and loss.numel() == 1:
        count = (labels.of(batch.inputs) != labels.ignore_index).sum()
        mean, _ = weighted(loss, 1)
        loss = torch.where(count > 0, mean, 0.0) * count, count  # a mean over no labels is NaN
    loss_sum, weight = weighted(loss, batch.size, caller)
    outputs, targets = parts.get("logits"), parts.get("labels", targets)
    if torch.is_tensor(outputs) and torch.is_tensor(targets) and outputs.shape == (*targets.shape, 1):
        outputs = outputs.squeeze(-1)  # as a regression head's loss does, or `outputs - targets` would broadcast
    return BatchResult(loss_sum=loss_sum, weight=weight, outputs=outputs, targets=targets)
