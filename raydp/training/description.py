"""Finds out what can be known of a trial only once its data and model are loaded."""

import math
from typing import Any

import torch

from raydp.core.errors import InputError
from raydp.core.events import TrialStarted
from raydp.core.settings import Settings
from raydp.core.spec import timing_steps
from raydp.training.devices import HALF
from raydp.training.judging import judged_by
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.modes import left_in_eval_mode
from raydp.training.normalisation import batch_norms
from raydp.training.optimizers import make_optimizer, optimizer_notes, own_settings
from raydp.training.schedules import make_schedule, scheduler_notes, warmup_length
from raydp.training.streams import check_stream_settings
from raydp.training.trainer import Trainer


def describe(trainer: Trainer, timing: bool) -> TrialStarted:
    """Returns the event that starts a trial, with notes on whatever may surprise the user."""
    workload, settings, sampler = trainer.workload, trainer.settings, trainer.sampler
    batch_norm = bool(batch_norms(trainer.modules))
    notes = [note for note in (*(each.note for each in workload.loaders.values()), workload.form.note) if note]
    if batch_norm and sampler.has_lone_sample:
        notes.append(
            "A replica gets a micro-batch of one sample. A BatchNorm layer that then has one value per channel "
            "normalises it with its running statistics."
        )
    notes += [*workload.facts.notes, *optimizer_notes(trainer.optimizer, trainer.model, workload)]
    notes += scheduler_notes(trainer.optimizer, trainer.model, workload)
    if any(parameter.dtype in HALF.values() for parameter in trainer.parameters):
        notes.append(
            "The model trains weights of 16 bits, in which small updates are lost. Make them 32 bits, as with "
            "from_pretrained(..., dtype=torch.float32), and set precision: bf16 for the speed."
        )
    if frozen := left_in_eval_mode(trainer.model):
        names = ", ".join(frozen[:3]) + (f" and {len(frozen) - 3} more" if frozen[3:] else "")
        notes.append(f"Submodules that model() leaves in eval mode stay so in training: {names}.")
    if settings.compile and trainer.collective.size > 1:
        notes.append("With compile, gradients are sent only after backward, so DDP would hide more of the allreduce.")
    if settings.global_batch > sampler.samples:
        notes.append(f"A batch size is above the {sampler.samples:,} training samples, so each step takes all of them.")
    sizes = {split: loader.samples for split, loader in workload.loaders.items()}
    if warmup_length(settings, size := workload.train_samples) > (settings.scheduled_steps(size) or math.inf):
        notes.append("A trial is shorter than its warm-up, so it never reaches its learning rate.")
    own = own_settings(trainer.optimizer) if workload.definition.optimizer else {}
    return TrialStarted(
        train_samples=size,
        test_samples=sizes.get("test"),
        validation_samples=sizes.get("validation"),
        steps_per_epoch=size and sampler.steps_per_epoch,
        total_steps=_length(settings, size, timing),
        parameters=sum(parameter.numel() for parameter in trainer.modules.parameters()),
        gradient_bytes=sum(parameter.nbytes for parameter in trainer.parameters),
        batch_norm=batch_norm,
        loss_depends_on_batch=workload.facts.loss_depends_on_batch,
        uneven=sampler.uneven,
        data_feed=workload.loaders["train"].kind,
        channels_last=workload.uses_channels_last(trainer.model),
        threads=torch.get_num_threads(),
        notes=tuple(dict.fromkeys(notes)),
        own_settings=own | ({"schedule": trainer.schedule.name} if trainer.schedule.name else {}),
        **judged_by(workload),
    )


def _length(settings: Settings, train_samples: int | None, timing: bool) -> int | None:
    total_steps = settings.total_steps(train_samples)
    return timing_steps(total_steps) if timing else total_steps


def check_before_training(workload: LoadedWorkload, settings: Settings, has_length: bool) -> None:
    """Raises `InputError` for what would make every trial fail, such as a target that the workload cannot report.

    `has_length` says whether the job gives the length of a trial, and does not leave it at the default of one epoch.
    """
    check_length(workload.stream, has_length)
    check_stream_settings(settings, workload.stream)
    try:
        workload = workload.examined(settings)
        judged_by(workload)
        if workload.definition.optimizer or workload.definition.scheduler or workload.stream is not None:
            make_schedule(make_optimizer(workload.new_model(), workload), workload)
    except InputError:
        raise
    except Exception:  # the workload's own error is a trial's failure, and is reported as one
        return
    finally:
        workload.close()


def check_length(stream: Any | None, has_length: bool) -> None:
    """Raises `InputError` if a trial might never end."""
    if stream is not None and not has_length:
        raise InputError("steps: train is a stream, which may be endless. Set steps or samples, or epochs if it ends.")
