"""Runs a model on a few shuffled samples, to find out what reading the user's code cannot."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from raydp.core.equivalence import Cause
from raydp.core.errors import InputError
from raydp.training.backward_order import hides_layers, parameters_behind
from raydp.training.batches import BatchResult, MicroBatch, sample_order
from raydp.training.devices import EXACT
from raydp.training.experiments import BatchExperiments
from raydp.training.losses import ClassLoss, IgnoredLabels, trained_parameters
from raydp.training.metrics import is_classification, weighted
from raydp.training.own_loss import Labels, WatchedLabels
from raydp.training.user_metrics import check_size

if TYPE_CHECKING:
    from raydp.training.loaded_workload import LoadedWorkload

MAX_SAMPLES = 32
_SCORE_REMEDY = "Return a mean over samples, or (sum, weight): MSE in place of RMSE, for example."
_SPLITTING_NOTES = {
    "loss": "The loss is not a mean over samples, so training and evaluation depend on how batches are cut. "
    "For a sum, a token mean or class weights, return (sum, weight).",
    "batch_loss": "The loss looks at a batch as a whole, so training and evaluation depend on how batches are cut. "
    "It can compare batch sizes or device counts only at a fixed micro_batch.",
    "mixed_samples": "The model's output for a sample depends on the rest of its batch, so the scores depend on how "
    "batches are cut. They can compare batch sizes or device counts only at a fixed micro_batch.",
    "unknown": "Whether the loss depends on how batches are cut could not be checked.",
}


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What holds for a workload's model and loss in every trial with the same `forward_batch`."""

    takes_gradients: bool = False  # in its forward pass or its loss, so it cannot run under `no_grad`
    ignored_labels: frozenset[int] = frozenset()
    has_accuracy: bool = False
    weight_per_sample: float = 1.0  # in the loss, such as its tokens or pixels; a power of 2, which divides exactly
    labels: Labels | None = None  # that the model's own loss is a mean over
    counts_tokens: bool = False  # in the loss's weight
    draws_in_evaluation: bool = False  # random numbers, as the collate function of a masked language model does
    loss_depends_on_batch: bool = False  # in its scale, which a weighted mean keeps
    backward_order: tuple[str, ...] = ()  # the names of the parameters as backward finishes them, if that is known
    notes: tuple[str, ...] = ()


def examine(workload: "LoadedWorkload") -> ModelFacts:
    """Returns the facts of a workload, and raises `InputError` if its score depends on how a batch is cut.

    It uses a model of its own, and so leaves no trace in a trial's.
    """
    model, trained = workload.placed(workload.fresh_model()), trained_parameters(workload.loss_module)
    modules = nn.ModuleList([model, workload.loss_module]).eval()
    batch = workload.example(max(2, workload.settings.forward_batch))
    with IgnoredLabels() as ignored, WatchedLabels() as watched:
        try:
            with torch.no_grad():
                result, takes_gradients = workload.batch_loss(model, batch.map(torch.clone)), False
        except RuntimeError:
            result, takes_gradients = workload.batch_loss(model, batch), True
    if labels := watched.among(batch.inputs) if workload.loss is None else None:
        workload.facts = ModelFacts(labels=labels)
        with torch.set_grad_enabled(takes_gradients):
            result = workload.batch_loss(model, batch)

    notes, has_accuracy = [], workload.score is None and is_classification(result.outputs, result.targets)
    held_out = max(loader.samples for split, loader in workload.loaders.items() if split != "train")
    check_size(workload.definition.metrics or {}, result, times=held_out / batch.size)
    if trained:
        count = sum(parameter.numel() for parameter in trained)
        notes.append(
            f"The loss's own parameters ({count:,}) are trained too. To stop that, call requires_grad_(False)."
        )
    if has_accuracy and _outputs_are_embeddings(workload, result.outputs.detach()):
        has_accuracy = False
        notes.append(
            "The loss treats the outputs as embeddings, not class scores, so there is no accuracy. Give a score."
        )
    facts = ModelFacts(
        takes_gradients=takes_gradients,
        ignored_labels=frozenset(ignored.labels),
        has_accuracy=has_accuracy,
        labels=labels,
        counts_tokens=labels.of(batch.inputs)[0].numel() > 1 if labels else _counts_tokens(batch, result),
        weight_per_sample=2.0 ** math.floor(math.log2(max(1.0, float(result.weight) / batch.size))),
    )
    del result, batch  # and with them the activations
    order, uses_others = _backward_order(workload, modules)
    facts = dataclasses.replace(facts, backward_order=order)
    if uses_others:
        notes.append(
            "The loss uses parameters that are in neither the model nor a loss module, so they are not trained. "
            "To train them, pass an nn.Module that holds them as the loss."
        )
    workload.facts = facts  # which the experiments need
    draws = False
    try:
        draws = workload.loss is None and _experiments(workload, model).randomness() is not None
        effect, depends = _effect_of_splitting(workload, model)
        notes += [_SPLITTING_NOTES[effect]] if effect else []
    except InputError:
        raise
    except Exception as error:  # if training meets it too, it shows there with its traceback
        depends = False
        notes.append(_not_checked("loss or the score" if workload.score else "loss", error))
    return dataclasses.replace(facts, loss_depends_on_batch=depends, draws_in_evaluation=draws, notes=tuple(notes))


def _counts_tokens(batch: MicroBatch, result: BatchResult) -> bool:
    """Returns whether the loss's weight is a number of positions in a batch of token sequences."""
    tensors = (leaf for leaf in tree_leaves((batch.inputs, batch.targets)) if torch.is_tensor(leaf))
    positions = max((each.numel() for each in tensors if each.dim() == 2 and not each.is_floating_point()), default=0)
    return float(result.weight).is_integer() and batch.size < float(result.weight) <= positions


def trained_score_notes(workload: "LoadedWorkload", model: nn.Module) -> Iterator[str]:
    """Checks the score again on a trained model, because an untrained one may score the same on every batch."""
    try:
        if not _score_adds_up(workload, model):
            yield f"The score depends on how batches are cut, and so on the device count. {_SCORE_REMEDY}"
    except Exception as error:  # the trial has its result, whatever becomes of this check
        yield _not_checked("score", error)


def _score_adds_up(workload: "LoadedWorkload", model: nn.Module) -> bool:
    with workload.device.autocast(workload.settings.precision), torch.compiler.set_stance("force_eager"):
        return workload.score is None or _experiments(workload, model).score_adds_up()


def _not_checked(what: str, error: Exception) -> str:
    reason = f"{type(error).__name__}: {error}".partition("\n")[0]
    return f"Whether the {what} depends on how batches are cut could not be checked: {reason}"


def _effect_of_splitting(workload: "LoadedWorkload", model: nn.Module) -> tuple[Cause | None, bool]:
    """Returns why the loss depends on how a batch is cut, if it does, and whether that changes its scale.

    It raises `InputError` if the score depends on it.
    """
    if workload.settings.precision not in EXACT:  # whose rounding would look like such a dependence
        workload = workload.for_trial(dataclasses.replace(workload.settings, precision="fp32"))
        workload.loss_module.eval()
    workload.device.begin_trial(workload.settings)
    score_adds_up = _score_adds_up(workload, model)
    if score_adds_up and isinstance(workload.loss, ClassLoss):
        return None, False
    effect = (experiments := _experiments(workload, model)).effect_of_splitting()
    if not effect and workload.settings.forward_batch > MAX_SAMPLES:  # a loss may keep the hardest 64 samples
        effect = (experiments := _experiments(workload, model, full_size=True)).effect_of_splitting()
    if not score_adds_up and effect not in ("mixed_samples", "unknown"):  # which would not be the score's fault
        problem = "score of a batch is not the mean over its parts, so it would change with the device count."
        raise InputError(f"Workload: {problem} {_SCORE_REMEDY}")
    return effect, experiments.loss_is_a_sum() if effect == "loss" else effect == "batch_loss"


def _experiments(workload: "LoadedWorkload", model: nn.Module, full_size: bool = False) -> BatchExperiments:
    """Returns experiments on a few samples, or without gradients on as many as a trial takes at once."""
    samples = workload.loaders["train"].samples
    size = min(max(2, workload.settings.forward_batch), samples, samples if full_size else MAX_SAMPLES)
    return BatchExperiments(workload, model, sample_order(samples, 0, 0), range(size), gradients=not full_size)


def _outputs_are_embeddings(workload: "LoadedWorkload", example: torch.Tensor) -> bool:
    """Returns whether the loss maps the outputs to classes itself, or uses the labels only to pair the samples.

    In the second case, it notices if the labels are shuffled, but not if the columns of the outputs are.
    """
    if (given := workload.loss) is None or isinstance(given, ClassLoss):
        return False
    width, trained = example.shape[1], (each for each in workload.loss_module.parameters() if each.requires_grad)
    if any(parameter.dim() > 1 and width in parameter.shape for parameter in trained):
        return True
    labels = workload.example(MAX_SAMPLES).targets
    outputs = torch.rand(len(labels), width, generator=torch.Generator().manual_seed(0)).to(
        example.device, torch.promote_types(example.dtype, torch.float32)
    )

    def loss(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return weighted(given(outputs, labels), len(labels))[0].detach()

    try:
        plain, other_labels, other_columns = (
            loss(outputs, labels),
            loss(outputs, labels.roll(1)),
            loss(outputs.roll(1, 1), labels),
        )
    except Exception:  # it needs the model's own outputs, so there is no reason to doubt them
        return False
    return bool((other_columns - plain).abs() < 1e-3 * (other_labels - plain).abs())


def _backward_order(workload: "LoadedWorkload", modules: nn.ModuleList) -> tuple[tuple[str, ...], bool]:
    """Returns `ModelFacts.backward_order`, and whether the loss uses any parameter that is not in `modules`."""
    try:
        loss = workload.batch_loss(modules[0], workload.example(2)).loss_sum
    except Exception:  # no trial needs a pass on two samples, or one with gradients in eval mode
        return (), False
    names = {parameter: name for name, parameter in modules.named_parameters()}
    used = parameters_behind(loss)
    order = tuple(names[parameter] for parameter in used if parameter in names)
    return () if hides_layers(loss) else order, len(order) < len(used)
