"""What a trial turns out to be once its data and model are there, and what that rules out."""

import torch

from raydp.core.errors import InputError
from raydp.core.events import TrialStarted, timing_steps
from raydp.core.settings import Settings
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.metrics import accuracy
from raydp.training.normalisation import batch_norms
from raydp.training.trainer import Trainer


def describe(trainer: Trainer, timing: bool) -> TrialStarted:
    task, settings, batches = trainer.task, trainer.settings, trainer.batches
    batch_norm = bool(batch_norms(trainer.model))
    notes = [feed.note for feed in task.feeds.values() if feed.note]
    if batch_norm and batches.has_lone_sample:
        notes.append(
            "A replica gets a piece of one sample. A BatchNorm layer that then has one value per channel "
            "normalises it with its running statistics."
        )
    if "loss" in task.not_additive(settings, trainer.model):
        notes.append(
            "The loss is not a mean over samples, so training and test_loss depend on how batches are cut. "
            "For a sum, a token mean or class weights, return (sum, weight)."
        )
    if settings.compile and trainer.collective.size > 1:
        notes.append("With compile, gradients are sent only after backward, so DDP would hide more of the allreduce.")
    if settings.global_batch > batches.samples:
        notes.append(f"A batch size is above the {batches.samples:,} training samples, so each step takes all of them.")
    total_steps = settings.steps(batches.samples)
    return TrialStarted(
        train_samples=batches.samples,
        test_samples=task.feeds["test"].samples,
        steps_per_epoch=batches.steps_per_epoch,
        total_steps=timing_steps(total_steps) if timing else total_steps,
        parameters=sum(parameter.numel() for parameter in trainer.model.parameters()),
        gradient_bytes=sum(parameter.nbytes for parameter in trainer.gradients.parameters),
        batch_norm=batch_norm,
        uneven=batches.uneven,
        higher_is_better=task.workload.higher_is_better,
        data_feed=task.feeds["train"].path,
        channels_last=task.uses_channels_last(settings, trainer.model),
        threads=torch.get_num_threads(),
        notes=tuple(dict.fromkeys(notes)),
        validation_samples=task.feeds["validation"].samples if "validation" in task.feeds else None,
    )


def dependence_on_devices(task: LoadedWorkload, settings: Settings) -> str | None:
    """Why, without `micro_batch`, the device count would change this training by more than its random draws."""
    task.device.begin_trial(settings)
    model = task.new_model(settings)
    if batch_norms(model):
        return "this model's BatchNorm sees each replica's share of the batch"
    return "this loss is not a mean over samples" if "loss" in task.not_additive(settings, model) else None


def check_target(task: LoadedWorkload, settings: Settings) -> None:
    if settings.target_accuracy is None or task.workload.score:
        return
    task.device.begin_trial(settings)
    model = task.new_model(settings).eval()
    inputs, targets = task.example(2, settings.precision)
    with torch.no_grad(), task.device.autocast(settings.precision):
        if accuracy(model(inputs), targets) is None:
            raise InputError(
                "target_accuracy: this workload has no accuracy. Give it a `score`, and set a target for that."
            )
    if not 0 < settings.target_accuracy <= 1:
        raise InputError(f"target_accuracy: {settings.target_accuracy:g} is not between 0 and 1. Write 80% as 0.8.")
