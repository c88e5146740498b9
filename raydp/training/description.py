"""Finds out what can be known of a trial only once its data and model are loaded."""

import torch

from raydp.core.errors import InputError
from raydp.core.events import TrialStarted
from raydp.core.settings import Settings
from raydp.core.spec import timing_steps
from raydp.training.evaluation import HELD_OUT
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.modes import left_in_eval_mode
from raydp.training.normalisation import batch_norms
from raydp.training.optimizers import make_optimizer, optimizer_notes, own_settings
from raydp.training.trainer import Trainer


def describe(trainer: Trainer, timing: bool) -> TrialStarted:
    """Returns the event that starts a trial, with notes on whatever may surprise the user."""
    workload, settings, sampler = trainer.workload, trainer.settings, trainer.sampler
    batch_norm = bool(batch_norms(trainer.modules))
    notes = [loader.note for loader in workload.loaders.values() if loader.note]
    if batch_norm and sampler.has_lone_sample:
        notes.append(
            "A replica gets a micro-batch of one sample. A BatchNorm layer that then has one value per channel "
            "normalises it with its running statistics."
        )
    notes += [*workload.facts.notes, *optimizer_notes(trainer.optimizer, trainer.model, workload)]
    if frozen := left_in_eval_mode(trainer.model):
        names = ", ".join(frozen[:3]) + (f" and {len(frozen) - 3} more" if frozen[3:] else "")
        notes.append(f"Submodules that model() leaves in eval mode stay so in training: {names}.")
    if settings.compile and trainer.collective.size > 1:
        notes.append("With compile, gradients are sent only after backward, so DDP would hide more of the allreduce.")
    if settings.global_batch > sampler.samples:
        notes.append(f"A batch size is above the {sampler.samples:,} training samples, so each step takes all of them.")
    total_steps = settings.total_steps(sampler.samples)
    return TrialStarted(
        train_samples=sampler.samples,
        test_samples=workload.loaders["test"].samples,
        steps_per_epoch=sampler.steps_per_epoch,
        total_steps=timing_steps(total_steps) if timing else total_steps,
        parameters=sum(parameter.numel() for parameter in trainer.modules.parameters()),
        gradient_bytes=sum(parameter.nbytes for parameter in trainer.parameters),
        batch_norm=batch_norm,
        loss_depends_on_batch=workload.facts.loss_depends_on_batch,
        uneven=sampler.uneven,
        metrics=tuple(f"{split}_{name}" for split in HELD_OUT for name in reversed(workload.metrics())),
        higher_is_better=workload.definition.higher_is_better,
        data_feed=workload.loaders["train"].kind,
        channels_last=workload.uses_channels_last(trainer.model),
        threads=torch.get_num_threads(),
        notes=tuple(dict.fromkeys(notes)),
        own_settings=own_settings(trainer.optimizer) if workload.definition.optimizer else {},
        validation_samples=workload.loaders["validation"].samples if "validation" in workload.loaders else None,
    )


def check_before_training(workload: LoadedWorkload, settings: Settings) -> None:
    """Raises `InputError` for what would make every trial fail, such as a target that the workload cannot report."""
    try:
        workload = workload.examined(settings)
        if workload.definition.optimizer:
            make_optimizer(workload.new_model(), workload)
    except InputError:
        raise
    except Exception:  # the workload's own error is a trial's failure, and is reported as one
        return
    finally:
        workload.close()
    if settings.target_accuracy is None or workload.score:
        return
    if not workload.facts.has_accuracy:
        raise InputError(
            "target_accuracy: this workload has no accuracy. Give it a `score`, and set a target for that."
        )
    if not 0 < settings.target_accuracy <= 1:
        raise InputError(f"target_accuracy: {settings.target_accuracy:g} is not between 0 and 1. Write 80% as 0.8.")
