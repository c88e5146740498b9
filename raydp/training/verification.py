"""Checks a group's steps against one replica's, and finds out why when they differ.

Rank 0 also keeps a replica that trains alone. Before each step that one is given the group's weights, so rounding
errors cannot build up, and any difference above rounding is a real mismatch.
"""

import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from raydp.collectives.protocol import Collective, SingleProcess, gather
from raydp.core.equivalence import Cause, Difference, Equivalence
from raydp.core.events import Progress
from raydp.core.settings import Settings
from raydp.training.batches import even_part, sample_order
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.normalisation import batch_norms
from raydp.training.trainer import Trainer

# Relative to a tensor's norm. In fp32, a ReLU input that rounds across zero changes a gradient by far more than an ulp.
TOLERANCES = {"fp64": 1e-9, "fp32": 2e-3}
# From equal gradients the update is the same code, but Adam blows up a gradient that is all rounding.
PARAMETER_TOLERANCES = {"fp64": 1e-6, "fp32": math.inf}
_TensorsByKind = dict[str, dict[str, torch.Tensor | None]]


def verify(
    workload: LoadedWorkload, settings: Settings, collective: Collective, steps: int
) -> Iterator[Progress | Equivalence]:
    """Compares the first `steps` steps and the epoch's last, whose batch may be short. Yields the result last."""
    precision = _exact_precision(workload, settings, collective)
    settings = dataclasses.replace(settings, precision=precision, compile=False)
    group = Trainer(workload, settings, collective)
    alone = None
    if collective.rank == 0:
        single = dataclasses.replace(settings, devices=1, batch_size=settings.global_batch, batch_per_device=None)
        alone = Trainer(workload, single, SingleProcess())
    per_epoch = group.sampler.steps_per_epoch
    tolerance = TOLERANCES[precision]
    differences: list[Difference] = []
    mismatch = None
    for step in sorted({*range(min(steps, settings.epochs * per_epoch)), per_epoch - 1}):
        found = _compare_step(group, alone, step)
        differences += found
        limits = {"parameter": PARAMETER_TOLERANCES[precision]}
        mismatch = next((each for each in found if each.size > limits.get(each.kind, tolerance)), None)
        if gather(collective, [alone is not None and (mismatch is not None or not found)]).any():
            break
        yield Progress(first_step=step)
    kinds = dict.fromkeys(each.kind for each in differences)
    largest = (max((each for each in differences if each.kind == kind), key=lambda each: each.size) for kind in kinds)
    causes = tuple(_causes(alone, collective.size, mismatch, tolerance)) if alone and mismatch else ()
    group.close()
    yield Equivalence(
        precision=precision,
        tolerance=tolerance,
        steps=len({each.step for each in differences}),
        largest=tuple(largest),
        mismatch=mismatch,
        causes=causes,
    )


def _compare_step(group: Trainer, alone: Trainer | None, step: int) -> list[Difference]:
    """Takes one step on both sides, and returns how each tensor differs.

    The list is empty on every rank but 0, and also there if the lone replica's step is not finite.
    """
    if alone:
        alone.load_state(copy.deepcopy(group.state()))
    totals, _ = group.step(*next(group.local_batches(range(step, step + 1))))
    if alone is None:
        return []
    expected, _ = alone.step(*next(alone.local_batches(range(step, step + 1))))
    if not all(value.isfinite().all() for value in (expected, *alone.model.parameters())):
        return []
    return list(_differences(step, _tensors(alone, expected), _tensors(group, totals)))


def _exact_precision(workload: LoadedWorkload, settings: Settings, collective: Collective) -> Any:
    """Returns fp64, or fp32 if the device or the workload cannot run in fp64."""
    failed = workload.device.lazy
    if not failed:
        try:
            in_fp64 = workload.for_trial(dataclasses.replace(settings, precision="fp64"))
            model, batch = in_fp64.new_model().eval(), in_fp64.example(2)
            with _NarrowFloats() as watcher:
                in_fp64.batch_loss(model, batch)
            failed = watcher.seen
        except Exception:  # an error with another cause will show again in fp32
            failed = True
    return "fp32" if gather(collective, [failed]).any() else "fp64"


class _NarrowFloats(torch.overrides.TorchFunctionMode):
    """Notices code that leaves fp64 on its way to the loss, as `x.float()` does."""

    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and result.requires_grad and result.dtype not in (torch.float64, torch.complex128):
            self.seen = True
        return result


def _tensors(trainer: Trainer, totals: torch.Tensor) -> _TensorsByKind:
    """Returns the tensors to compare, by kind and name."""
    parameters = dict(reversed(list(trainer.model.named_parameters())))  # nearest the loss first
    return {
        "loss": {"loss": totals[0] / totals[1] if totals[1] else totals[0]},
        "gradient": {name: parameter.grad for name, parameter in parameters.items()},
        "parameter": dict(parameters),
        "buffer": dict(trainer.model.named_buffers()),
    }


@torch.no_grad()
def _differences(step: int, expected: _TensorsByKind, found: _TensorsByKind) -> Iterator[Difference]:
    for kind, tensors in expected.items():
        # A gradient that should be zero, such as that of a bias before a normalisation, is all rounding.
        floor = 1e-3 * max((_norm(tensor) for tensor in tensors.values() if tensor is not None), default=0.0)
        for name, tensor in tensors.items():
            other = found[kind][name]
            size = float(tensor is not other) if tensor is None or other is None else _distance(tensor, other, floor)
            yield Difference(step=step, kind=kind, tensor=name, size=size)


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(_numbers(tensor).nan_to_num(0.0, 0.0, 0.0)))


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def _distance(expected: torch.Tensor, found: torch.Tensor, floor: float = 0.0) -> float:
    """Returns the norm of the difference, relative to that of `expected` or to `floor` if that is larger."""
    first, second = _numbers(expected), _numbers(found)
    gap = float(torch.linalg.vector_norm(torch.where(first == second, 0.0, first - second)))
    return math.inf if math.isnan(gap) else gap / max(_norm(expected), floor, 1e-30)


@torch.no_grad()
def _causes(alone: Trainer, devices: int, mismatch: Difference, tolerance: float) -> Iterator[Cause]:
    """Yields the causes of a mismatch, which it finds by small experiments on the batch where it appeared."""
    order = sample_order(alone.sampler.samples, alone.settings.seed, mismatch.step // alone.sampler.steps_per_epoch)
    whole = alone.sampler.local_batch(mismatch.step).micro_batches[0]

    def run(positions: range, seed: int, training: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the loss sum with its weight, and the outputs for the first sample."""
        (batch,) = alone.workload.batches("train", order, [(positions, seed)], augment=training)
        result = alone.workload.batch_loss(copy.deepcopy(alone.model).train(training), batch)
        leaves = [leaf for leaf in tree_leaves(result.outputs) if torch.is_tensor(leaf) and leaf.dim() and leaf.numel()]
        totals = torch.stack([_numbers(result.loss_sum), _numbers(torch.as_tensor(result.weight))])
        return totals, torch.cat([leaf[0].flatten() for leaf in leaves] or [result.loss_sum[None]])

    def differ(first: torch.Tensor, second: torch.Tensor) -> bool:
        return first.shape != second.shape or _distance(first, second) > tolerance / 10

    fixed_micro_batches = alone.settings.micro_batch is not None
    if batch_norms(alone.model) and not fixed_micro_batches:
        yield "batch_norm"
    if differ(run(whole, 0, True)[0][0], run(whole, 0, True)[0][0]):
        yield "unseeded"
        return
    if not fixed_micro_batches and differ(run(whole, 0, True)[0][0], run(whole, 1, True)[0][0]):
        yield "randomness"
    if not fixed_micro_batches and len(whole) > 1 and not differ(run(whole, 0, False)[1], run(whole, 1, False)[1]):
        parts = [run(part, 0, False) for rank in range(devices) if (part := even_part(whole, rank, devices))]
        totals, first_output = run(whole, 0, False)
        pooled = torch.stack([part for part, _ in parts]).sum(0)
        if differ(first_output, parts[0][1]):
            yield "mixed_samples"
        elif differ(totals[0] / totals[1], pooled[0] / pooled[1]):
            yield "loss"
    if mismatch.kind == "buffer" and (fixed_micro_batches or not batch_norms(alone.model)):
        yield "state"
