"""Finds out what can be known of a trial only once its data and model are loaded."""

import torch

from raydp.core.errors import InputError
from raydp.core.events import TrialStarted
from raydp.core.spec import timing_steps
from raydp.training.evaluation import HELD_OUT
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.metrics import accuracy
from raydp.training.normalisation import batch_norms
from raydp.training.trainer import Trainer


def describe(trainer: Trainer, timing: bool) -> TrialStarted:
    """Returns the event that starts a trial, with notes on whatever may surprise the user."""
    workload, settings, sampler = trainer.workload, trainer.settings, trainer.sampler
    batch_norm = bool(batch_norms(trainer.model))
    notes = [loader.note for loader in workload.loaders.values() if loader.note]
    if batch_norm and sampler.has_lone_sample:
        notes.append(
            "A replica gets a micro-batch of one sample. A BatchNorm layer that then has one value per channel "
            "normalises it with its running statistics."
        )
    if not trainer.loss_adds_up:
        notes.append(
            "The loss is not a mean over samples, so training and test_loss depend on how batches are cut. "
            "For a sum, a token mean or class weights, return (sum, weight)."
        )
    if settings.compile and trainer.collective.size > 1:
        notes.append("With compile, gradients are sent only after backward, so DDP would hide more of the allreduce.")
    if settings.global_batch > sampler.samples:
        notes.append(f"A batch size is above the {sampler.samples:,} training samples, so each step takes all of them.")
    total_steps = settings.steps(sampler.samples)
    return TrialStarted(
        train_samples=sampler.samples,
        test_samples=workload.loaders["test"].samples,
        steps_per_epoch=sampler.steps_per_epoch,
        total_steps=timing_steps(total_steps) if timing else total_steps,
        parameters=sum(parameter.numel() for parameter in trainer.model.parameters()),
        gradient_bytes=sum(parameter.nbytes for parameter in trainer.parameters),
        batch_norm=batch_norm,
        uneven=sampler.uneven,
        metrics=tuple(f"{split}_{name}" for split in HELD_OUT for name in reversed(workload.metrics())),
        higher_is_better=workload.definition.higher_is_better,
        data_feed=workload.loaders["train"].kind,
        channels_last=workload.uses_channels_last(trainer.model),
        threads=torch.get_num_threads(),
        notes=tuple(dict.fromkeys(notes)),
        validation_samples=workload.loaders["validation"].samples if "validation" in workload.loaders else None,
    )


def dependence_on_devices(workload: LoadedWorkload) -> str | None:
    """Returns why the device count would change this training by more than its random draws, or None.

    The answer is for a trial without `micro_batch`.
    """
    workload.device.begin_trial(workload.settings)
    model = workload.new_model()
    if batch_norms(model):
        return "this model's BatchNorm sees each replica's part of the batch"
    return None if workload.loss_adds_up(model) else "this loss is not a mean over samples"


def check_target(workload: LoadedWorkload) -> None:
    """Raises `InputError` if the job has a target accuracy that this workload can never report or reach."""
    settings = workload.settings
    if settings.target_accuracy is None or workload.definition.score:
        return
    workload.device.begin_trial(settings)
    model, batch = workload.new_model().eval(), workload.example(2)
    with torch.no_grad(), workload.device.autocast(settings.precision):
        if accuracy(workload.forward(model, batch), batch.targets) is None:
            raise InputError(
                "target_accuracy: this workload has no accuracy. Give it a `score`, and set a target for that."
            )
    if not 0 < settings.target_accuracy <= 1:
        raise InputError(f"target_accuracy: {settings.target_accuracy:g} is not between 0 and 1. Write 80% as 0.8.")
