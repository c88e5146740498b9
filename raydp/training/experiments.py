"""Runs a model on one batch, whole and in parts, to find out what depends on how a batch is split."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from raydp.core.equivalence import TOLERANCES, Cause
from raydp.training.batches import MicroBatch
from raydp.training.draws import WithoutDraws
from raydp.training.metrics import weighted
from raydp.training.tensors import ComputedTypes, as_numbers, distance

if TYPE_CHECKING:
    from raydp.training.loaded_workload import LoadedWorkload

GRADIENT_VALUES = 4096  # that are kept of each parameter, as whole gradients would take several models' memory
_SCORE_TOLERANCE = 1e-3
_HALF_TOLERANCE = 5e-2  # for a model that computes in 16 bits whatever the job's precision


@dataclass(frozen=True, kw_only=True)
class _Pass:
    """What one forward and backward pass gave."""

    sums: torch.Tensor  # the loss sum, followed by a sample of its gradient
    weight: float
    ends: tuple[torch.Tensor, ...]  # all that the model made of the first sample, and of the last

    @property
    def means(self) -> torch.Tensor:
        """The mean loss and its gradient."""
        return self.sums / (self.weight or 1)


class BatchExperiments:
    """Experiments on the samples `order[positions]`. Each pass starts from the buffers that the model has now.

    Without `gradients`, they compare the losses alone, which takes far less time and memory.
    """

    def __init__(
        self,
        workload: "LoadedWorkload",
        model: nn.Module,
        order: torch.Tensor,
        positions: range,
        gradients: bool = True,
    ) -> None:
        self._gradients = gradients
        self._workload, self._model, self._order, self._whole = copy.copy(workload), model, order, positions
        self._workload.draws_are_off = False  # each pass says for itself whether they are
        cuts = {max(1, len(positions) // 3), len(positions) // 2}  # one cut may happen to change nothing
        self._splits = [(positions[:cut], positions[cut:]) for cut in sorted(cuts)[::-1] if 0 < cut < len(positions)]
        self._modules = nn.ModuleList([model, workload.loss_module])
        self._buffers = copy.deepcopy(dict(self._modules.named_buffers()))
        self._tolerance = TOLERANCES.get(workload.settings.precision, TOLERANCES["fp32"])

    def randomness(self, without_draws: bool = False) -> Literal["randomness", "unseeded"] | None:
        """Returns the kind of random draws that change the step, or None if none do."""
        first = self._pass(self._whole, 0, without_draws).means
        if not self._differ(first, self._pass(self._whole, 1, without_draws).means):
            return None
        return "unseeded" if self._differ(first, self._pass(self._whole, 0, without_draws).means) else "randomness"

    def effect_of_splitting(self) -> Cause | None:
        """Returns why the parts do not add up to the whole batch, random draws aside, or None if they do.

        It compares gradients too, because an untrained model has about the same loss on every token. The cause is
        `unknown` if the experiment cannot tell.
        """
        whole = self._pass(self._whole, 0, without_draws=True)
        if not (self._splits and whole.means.isfinite().all()):
            return "unknown"
        for split in self._splits:
            parts = [self._pass(part, 0, without_draws=True) for part in split]
            if self._differ(whole.means, (parts[0].sums + parts[1].sums) / (parts[0].weight + parts[1].weight or 1)):
                return self._cause(whole, parts)
        return None

    def loss_is_a_sum(self) -> bool:
        """Returns whether the loss of the whole batch is the sum of its parts' losses, and so grows with the batch."""
        whole, first, second = (
            self._pass(each, 0, without_draws=True).means for each in (self._whole, *self._splits[0])
        )
        return not self._differ(whole, first + second)

    def score_adds_up(self) -> bool:
        """Returns whether the score of the whole batch is that of its parts combined."""
        workload, score = self._workload, self._workload.score
        assert score
        with workload.evaluating(self._model), WithoutDraws() as draws:
            batch = self._batch(self._whole)
            whole = workload.outputs_and_targets(self._model, batch)
            # Cutting the outputs keeps the model's own rounding out of it, but needs a row for each sample.
            has_rows = all(torch.is_tensor(leaf) and leaf.shape[:1] == (batch.size,) for leaf in tree_leaves(whole))
            has_rows &= not workload.facts.takes_gradients

            def sum_and_weight(part: range) -> torch.Tensor:
                if has_rows:
                    rows = slice(part.start - self._whole.start, part.stop - self._whole.start)
                    pair = tree_map_only(torch.Tensor, lambda tensor: tensor[rows].clone(), whole)
                else:
                    pair = workload.outputs_and_targets(self._model, self._batch(part))
                return torch.stack([as_numbers(each) for each in weighted(score(*pair), len(part), "score")])

            together = sum_and_weight(self._whole)
            apart = [sum_and_weight(first) + sum_and_weight(second) for first, second in self._splits]
        if draws.gave_up:
            raise RuntimeError("its random draws cannot be turned off")
        expected = together[0] / together[1]
        return not any(
            (expected - total / weight).abs() > _SCORE_TOLERANCE * expected.abs() + 1e-5 for total, weight in apart
        )

    def _cause(self, whole: _Pass, parts: list[_Pass]) -> Cause:
        if self.randomness(without_draws=True):
            return "unknown"
        if self._only_needs_weights(whole, parts):
            return "loss"
        pairs = ((whole.ends[end], parts[end].ends[end]) for end in (0, -1))
        mixed = any(one.shape != other.shape or distance(one, other) > self._tolerance for one, other in pairs)
        return "mixed_samples" if mixed else "batch_loss"

    def _only_needs_weights(self, whole: _Pass, parts: list[_Pass]) -> bool:
        """Returns whether the whole is the sum or some weighted mean of its parts, which `(sum, weight)` expresses."""
        columns = torch.stack([part.means.nan_to_num(0, 0, 0) for part in parts], dim=1)  # a mean of nothing is NaN
        first, second = columns.T
        if not self._differ(whole.means, first + second):
            return True
        gap = (first - second)[1:]  # the gradients decide the weights, and the losses then have to agree
        share = (whole.means - second)[1:] @ gap / (gap @ gap)
        return not self._differ(whole.means, share * first + (1 - share) * second)

    def _differ(self, expected: torch.Tensor, found: torch.Tensor) -> bool:
        """Compares the losses, and apart from them the gradients, which may be far smaller."""
        return max(distance(expected[:1], found[:1]), distance(expected[1:], found[1:])) > self._tolerance

    def _batch(self, positions: range, seed: int = 0, augment: bool = False) -> MicroBatch:
        draws = seed if self._workload.definition.collate else 0  # a sample's own draws never depend on the split
        (batch,) = self._workload.batches("train", self._order, [(positions, seed)], draws, augment)
        return batch

    def _pass(self, positions: range, seed: int, without_draws: bool) -> _Pass:
        parameters = [each for each in self._modules.parameters() if each.requires_grad and self._gradients]
        self._modules.zero_grad()
        with torch.no_grad():
            for name, buffer in self._modules.named_buffers():
                if name in self._buffers and buffer.shape == self._buffers[name].shape:
                    buffer.copy_(self._buffers[name])
        quiet = WithoutDraws() if without_draws else contextlib.nullcontext()
        with quiet, _without_cudnn(), torch.set_grad_enabled(self._gradients or self._workload.facts.takes_gradients):
            batch = self._batch(positions, seed, augment=self._model.training and not without_draws)
            with ComputedTypes() as types:
                result = self._workload.batch_loss(self._model, batch)
            if parameters and result.loss_sum.requires_grad:
                result.loss_sum.backward()
        if types.returned & {torch.float16, torch.bfloat16}:
            self._tolerance = _HALF_TOLERANCE
        gradients = (torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in parameters)
        kept = [as_numbers(each.flatten()[:: 1 + each.numel() // GRADIENT_VALUES]).flatten() for each in gradients]
        self._modules.zero_grad()
        leaves = [leaf for leaf in tree_leaves(result.outputs) if torch.is_tensor(leaf) and leaf.dim() and len(leaf)]
        return _Pass(
            sums=torch.cat([as_numbers(result.loss_sum)[None], *kept]),
            weight=float(result.weight),
            ends=tuple(_rows(leaves, end) for end in (0, -1)),
        )


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """Turns off cuDNN, whose recurrent layers have no backward pass in eval mode."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _rows(tensors: list[torch.Tensor], index: int) -> torch.Tensor:
    """Returns the row at `index` of each of the tensors, joined into one."""
    return torch.cat([torch.zeros(0), *(as_numbers(tensor[index]).flatten() for tensor in tensors)])
