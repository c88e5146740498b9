"""Checks a group's steps against one replica's, and finds out why when they differ.

Rank 0 also keeps a replica that trains alone. Before each step that one is given the group's weights, so rounding
errors cannot build up, and any difference above rounding is a real mismatch.
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Generator, Iterator

import torch

from raydp.collectives.protocol import Collective, SingleProcess, gather
from raydp.core.equivalence import DRAWS, TOLERANCES, Cause, Comparison, Difference, Equivalence, Verdict
from raydp.core.events import Progress
from raydp.core.settings import Settings
from raydp.training.agreement import reconcile
from raydp.training.batches import sample_order
from raydp.training.draws import WithoutDraws
from raydp.training.experiments import BatchExperiments
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.modes import in_eval_mode
from raydp.training.normalisation import batch_norms, running_statistics
from raydp.training.streams import check_stream_settings
from raydp.training.tensors import ComputedTypes, distance, norm
from raydp.training.trainer import Trainer

# From equal gradients the update is the same code, but Adam blows up a gradient that is all rounding.
PARAMETER_TOLERANCES = {"fp64": 1e-6, "fp32": math.inf}
_TensorsByKind = dict[str, dict[str, torch.Tensor | None]]


def verify(
    workload: LoadedWorkload, settings: Settings, collective: Collective, wanted: Comparison
) -> Iterator[Progress | Equivalence]:
    """Compares the steps that are `wanted`, and yields the result last.

    Random draws would hide any other cause, so where they are the only one found, it compares again without them.
    """
    if settings.shard_stream:  # it has other batches by design, so there are no steps to compare
        check_stream_settings(settings, workload.stream)
        yield Equivalence(verdict=Verdict(causes=("sharded",)))
        return
    with torch.compiler.set_stance("force_eager"), contextlib.closing(workload):
        exact = wanted.fp64 and not gather(collective, [not _runs_in_fp64(workload, settings)]).any()
        settings = dataclasses.replace(settings, precision="fp64" if exact else "fp32", compile=False)
        result = yield from _compare(workload, settings, collective, wanted)
        causes = result.verdict.causes
        if gather(collective, [bool(causes) and DRAWS.issuperset(causes)]).any():
            beyond = (yield from _compare(workload.without_draws(), settings, collective, wanted)).verdict
            unchecked = beyond.unchecked and f"with its random draws turned off, {beyond.unchecked}"
            if DRAWS.intersection(beyond.causes):
                unchecked = "its random draws could not be turned off, and they may hide another difference"
            causes = tuple(dict.fromkeys((*causes, *beyond.causes)))
            result = dataclasses.replace(result, verdict=Verdict(causes=causes, unchecked=unchecked))
        if collective.rank == 0 and result.verdict.same_but_for_draws and wanted.largest_batch > settings.global_batch:
            verdict = _with_largest_batch(result.verdict, workload, settings, wanted.largest_batch)
            result = dataclasses.replace(result, verdict=verdict)
    yield result


def _with_largest_batch(verdict: Verdict, workload: LoadedWorkload, settings: Settings, size: int) -> Verdict:
    """Adds what shows only in a batch of `size`, such as a loss that keeps the hardest 64 samples."""
    view = workload.examined(settings)
    samples = view.loaders["train"].samples
    order, positions = sample_order(samples, settings.seed, 0), range(min(size, samples))
    effect = BatchExperiments(view, view.new_model(), order, positions, gradients=False).effect_of_splitting()
    if effect == "unknown":
        return dataclasses.replace(verdict, unchecked=f"the loss of {len(positions)} samples could not be compared")
    return dataclasses.replace(verdict, causes=(*verdict.causes, effect)) if effect else verdict


def _compare(
    workload: LoadedWorkload, settings: Settings, collective: Collective, wanted: Comparison
) -> Generator[Progress, None, Equivalence]:
    """Compares steps until one differs. Only on rank 0 does the result mean anything."""
    group, alone = Trainer(workload, settings, collective), None
    if collective.rank == 0:
        single = dataclasses.replace(settings, devices=1, batch_size=settings.global_batch, batch_per_device=None)
        alone = Trainer(workload, single, SingleProcess())
    tolerance = TOLERANCES[settings.precision]
    limits = {"parameter": PARAMETER_TOLERANCES[settings.precision]}
    differences, mismatches = list[Difference](), list[Difference]()
    with contextlib.closing(group):
        for step in _steps(group, wanted):
            found = _compare_step(group, alone, step)
            differences += found
            mismatches = [each for each in found if each.size > limits.get(each.kind, tolerance)]
            between_replicas = reconcile(group.modules, collective)
            if gather(collective, [bool(between_replicas or mismatches or (alone and not found))]).any():
                break
            yield Progress(first_step=step)
        causes = list(between_replicas)
        if alone and mismatches:
            causes = [*_causes(alone, mismatches), *causes] or ["unknown"]
    kinds = dict.fromkeys(each.kind for each in differences)
    largest = (max((each for each in differences if each.kind == kind), key=lambda each: each.size) for kind in kinds)
    return Equivalence(
        precision=settings.precision,
        tolerance=tolerance,
        steps=len({each.step for each in differences}),
        largest=tuple(largest),
        mismatch=next(iter(mismatches), None),
        verdict=Verdict(
            causes=tuple(dict.fromkeys(causes)),
            unchecked=None if differences else "the first step is not finite even on one replica",
        ),
    )


def _steps(group: Trainer, wanted: Comparison) -> list[int]:
    """Returns the steps to compare. If no batch is full, it takes the one that there is."""
    per_epoch, full = group.sampler.steps_per_epoch, max(1, group.sampler.samples // group.sampler.batch_size)
    steps = {number // full * per_epoch + number % full for number in range(wanted.steps)}
    length = group.settings.scheduled_steps(group.workload.train_samples) or math.inf
    return sorted(step for step in (steps | {per_epoch - 1} if wanted.short_batch else steps) if step < length)


def _compare_step(group: Trainer, alone: Trainer | None, step: int) -> list[Difference]:
    """Takes one step on both sides, and returns how each tensor differs.

    The list is empty on every rank but 0, and also there if the lone replica's step is not finite.
    """

    def take_step(trainer: Trainer) -> torch.Tensor:
        local, data = next(trainer.feed.local_batches(range(step, step + 1)))
        with WithoutDraws() if trainer.workload.draws_are_off else contextlib.nullcontext():
            return torch.tensor(list(map(float, trainer.step(local, data))), dtype=torch.float64)

    if alone:
        state = group.state()
        alone.load_state(state | {"optimizer": copy.deepcopy(state["optimizer"])})  # which it would share otherwise
    totals = take_step(group)
    if alone is None:
        return []
    expected = take_step(alone)
    if not all(value.isfinite().all() for value in (expected, *alone.modules.parameters())):
        return []
    return list(_differences(step, _tensors(alone, expected), _tensors(group, totals)))


def _runs_in_fp64(workload: LoadedWorkload, settings: Settings) -> bool:
    """Returns whether the device and the workload can compute the loss in fp64 throughout."""
    if workload.device.lazy:
        return False
    try:
        in_fp64 = workload.examined(settings).for_trial(dataclasses.replace(settings, precision="fp64"))
        model, batch = in_fp64.new_model().eval(), in_fp64.example(2)
        with ComputedTypes() as types:  # which notices code that leaves fp64, as `x.float()` does
            in_fp64.batch_loss(model, batch)
        return bool(types.with_gradient <= {torch.float64, torch.complex128})
    except Exception:  # an error with another cause will show again in fp32
        return False


def _tensors(trainer: Trainer, totals: torch.Tensor) -> _TensorsByKind:
    """Returns the tensors to compare, by kind and name. Parameters come in order of their nearness to the loss."""
    model, loss = trainer.modules
    parameters = dict(reversed([*model.named_parameters(), *loss.named_parameters("loss")]))
    return {
        "loss": {"loss": totals[0] / totals[1] if totals[1] else totals[0]},
        "gradient": {name: parameter.grad for name, parameter in parameters.items()},
        "parameter": dict(parameters),
        "buffer": _buffers(trainer),
    }


def _buffers(trainer: Trainer) -> dict[str, torch.Tensor | None]:
    model, loss = trainer.modules
    return dict([*model.named_buffers(), *loss.named_buffers("loss")])


@torch.no_grad()
def _differences(step: int, expected: _TensorsByKind, found: _TensorsByKind) -> Iterator[Difference]:
    for kind, tensors in expected.items():
        # A gradient that should be zero, such as that of a bias before a normalisation, is all rounding.
        floor = 1e-3 * max((norm(tensor) for tensor in tensors.values() if tensor is not None), default=0.0)
        for name, tensor in tensors.items():
            if tensor is None or (other := found[kind].get(name)) is None:
                yield Difference(step=step, kind=kind, tensor=name, size=float(tensor is not found[kind].get(name)))
            elif tensor.shape == other.shape:  # or else it is a cache for the inputs that each side has seen
                yield Difference(step=step, kind=kind, tensor=name, size=distance(tensor, other, floor))


def _causes(alone: Trainer, mismatches: list[Difference]) -> Iterator[Cause]:
    """Yields the causes of a step's mismatches, which it finds by small experiments on that step's batch."""
    step, sampler = mismatches[0].step, alone.sampler
    samples = alone.workload.loaders["train"].samples  # of a stream, only the first ones are at hand
    order = sample_order(samples, alone.settings.seed, step // sampler.steps_per_epoch)
    positions = sampler.local_batch(step).micro_batches[0][:samples]
    experiments = BatchExperiments(alone.workload, alone.model, order, positions)
    splits_differently, layers = alone.settings.micro_batch is None, batch_norms(alone.modules)
    if layers and splits_differently:
        yield "batch_norm"
    with in_eval_mode(torch.nn.ModuleList(layers)):  # or BatchNorm would pass for one of the other causes
        randomness = experiments.randomness(alone.workload.draws_are_off)
        if randomness == "unseeded" or (randomness and splits_differently):
            yield randomness
        if splits_differently and all(layer.running_mean is not None for layer in layers):
            effect = experiments.effect_of_splitting()
            if effect and effect != "unknown":
                yield effect
    statistics, buffers = set(map(id, running_statistics(alone.modules))), _buffers(alone)
    if any(each.kind == "buffer" and id(buffers[each.tensor]) not in statistics for each in mismatches):
        yield "state"
