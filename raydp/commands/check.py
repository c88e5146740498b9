"""Implements `raydp sweep --check`, which tries a workload in this process, and lists all that is wrong with it."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from raydp.collectives.protocol import SingleProcess
from raydp.commands.problems import Problems
from raydp.core.errors import InputError
from raydp.core.identity import data_key
from raydp.core.messages import counted
from raydp.core.metric import HELD_OUT
from raydp.core.resources import DETERMINISTIC_CUDA
from raydp.core.settings import OPTIMIZER_SETTINGS, SCHEDULE_SETTINGS, Settings
from raydp.driver.resolved_job import ResolvedJob
from raydp.training.batches import BatchResult, MicroBatch, sample_order
from raydp.training.description import check_length, describe
from raydp.training.devices import open_device
from raydp.training.judging import judged_by
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.metrics import Metric
from raydp.training.optimizers import make_optimizer
from raydp.training.schedules import make_schedule
from raydp.training.streams import StreamLoader, check_stream_settings, read_head
from raydp.training.trainer import NO_GRADIENT, Trainer
from raydp.training.user_metrics import check_size, user_metrics
from raydp.workloads.loading import load_workload
from raydp.workloads.workload import Workload

MAX_BATCH = 8
HELD_OUT_SAMPLES = 64
MAX_SCHEDULER_STEPS = 100_000


def check(job: ResolvedJob) -> tuple[dict[str, Any], list[str]]:
    """Returns the problems of the job's workloads, or else what they gave, both as JSON and as lines of text."""
    if job.spec.command:
        raise job.spec.error("command", "--check needs a workload. To try a script briefly, sweep it with max_steps=2.")
    if any(settings.deterministic for settings in job.spec.grid):
        os.environ.update(DETERMINISTIC_CUDA)  # as this process stands in for a replica
    problems, by_workload = Problems(job.source), dict[str, list[Settings]]()
    for settings in job.spec.grid:
        by_workload.setdefault(data_key(settings), []).append(settings)
    notes = list(dict.fromkeys(note for grid in by_workload.values() for note in _check(job, grid, problems)))
    if not (found := problems.texts):
        return {"problems": [], "notes": notes}, [*notes, "No problem was found."]
    lines = [f"\n{number}. {text}" for number, text in enumerate(found, 1)]
    return {"problems": found, "notes": []}, [f"{counted(len(found), 'problem')}:", *lines]


def _check(job: ResolvedJob, grid: Sequence[Settings], problems: Problems) -> list[str]:
    """Tries each part of one workload by itself, so that a broken part hides only those that depend on it."""
    attempt, on_gpu = problems.attempt, grid[0].accelerator in ("auto", "cuda") and torch.cuda.is_available()
    micro_batch = 1 if job.spec.auto_micro_batch else grid[0].micro_batch
    settings = _small(grid[0], min(MAX_BATCH, max(2, micro_batch or MAX_BATCH)), on_gpu)
    device = open_device("cuda" if on_gpu else "cpu", torch.get_num_threads(), 0)
    if not (workload := attempt("", partial(load_workload, job.source, settings, job.data_of(settings)))):
        return []
    stream = workload.train if isinstance(workload.train, IterableDataset) else None
    attempt("", partial(check_length, stream, job.spec.has_length))
    suits_data = all([problems.passes("", partial(check_stream_settings, each, stream)) for each in grid])  # noqa: C419
    without_metrics = dataclasses.replace(workload, metrics=None)
    if not (loaded := attempt("model", partial(LoadedWorkload, without_metrics, device, 0, settings.seed))):
        return []

    view = loaded.for_trial(settings)
    batches = {split: attempt(split, partial(_batches, view, split)) for split in loaded.loaders}
    if attempt("model", view.fresh_model) is None:
        return []
    recipes = {tuple(each.changed((*OPTIMIZER_SETTINGS, *SCHEDULE_SETTINGS))): each for each in grid}.values()
    has_recipe = all([_recipe_works(loaded, each, problems) for each in recipes])  # noqa: C419
    if stream is not None and any(each.devices > 1 for each in grid):
        attempt("train", partial(_check_repeatable, job, loaded, settings))
    member = "loss" if workload.loss is not None else "step" if workload.step is not None else "model"
    if not (batches["train"] and (examined := attempt(member, partial(loaded.examined, settings)))):
        return []

    attempt("", partial(judged_by, _with_metrics(examined, workload)))
    notes = attempt(member, partial(_train, loaded, workload, settings)) if has_recipe and suits_data else None
    for split in HELD_OUT:
        if results := batches.get(split) and attempt(split, partial(_results, examined, batches[split] or [])):
            notes = [*(notes or []), _evaluate(examined, workload, split, results, problems)]
    return notes or []


def _small(settings: Settings, samples: int, on_gpu: bool) -> Settings:
    """Returns the settings for one device and a small batch, in a precision that this machine has."""
    batch = {"devices": 1, "batch_size": min(samples, settings.global_batch), "batch_per_device": None}
    precision = settings.precision if on_gpu or settings.precision in ("fp64", "bf16") else "fp32"
    rate = {"lr": settings.effective_lr, "lr_scaling": "none"}
    changes: dict[str, Any] = {**batch, **rate, "precision": precision, "micro_batch": None, "compile": False}
    return dataclasses.replace(settings, **changes)


def _with_metrics(view: LoadedWorkload, workload: Workload) -> LoadedWorkload:
    view = copy.copy(view)
    view.definition = workload
    return view


def _batches(view: LoadedWorkload, split: str) -> list[MicroBatch]:
    """Returns a few batches of a data set. They are shuffled, as a metric may need every class."""
    samples = view.loaders[split].samples
    positions = range(min(samples, HELD_OUT_SAMPLES))
    size = max(2, view.settings.global_batch)
    wanted = [(positions[start : start + size], 0) for start in positions[::size]]
    return list(view.batches(split, sample_order(samples, 0, 0), wanted, augment=split == "train"))


def _recipe_works(loaded: LoadedWorkload, settings: Settings, problems: Problems) -> bool:
    """Makes the optimizer and its schedule, and runs a scheduler to the trial's last step."""
    view = loaded.for_trial(settings)
    optimizer = problems.attempt("optimizer", lambda: make_optimizer(view.placed(view.fresh_model()), view))
    last = min(settings.total_steps(loaded.train_samples) or 1, MAX_SCHEDULER_STEPS) - 1
    return optimizer is not None and problems.passes("scheduler", lambda: make_schedule(optimizer, view).skip_to(last))


def _check_repeatable(job: ResolvedJob, loaded: LoadedWorkload, settings: Settings) -> None:
    """Builds the workload again, as a second replica would, and raises if its stream starts differently."""
    stream = load_workload(job.source, settings, job.data_of(settings)).train
    again = StreamLoader(stream, read_head(stream, loaded.device, 0), loaded.form, loaded.device, 0)
    if again.fingerprint != loaded.loaders["train"].fingerprint:
        raise InputError("Workload: train gives other samples each time, so the replicas would differ. Seed it.")


def _train(loaded: LoadedWorkload, workload: Workload, settings: Settings) -> list[str]:
    """Takes two steps, as a scheduler comes in only at the second. Returns their loss, and the notes of a trial."""
    with contextlib.closing(Trainer(loaded, settings, SingleProcess())) as trainer:
        steps = range(min(2, settings.total_steps(loaded.train_samples) or 2))
        (total, weight, _), *_ = [map(float, trainer.step(*each)) for each in trainer.feed.local_batches(steps)]
        if not trainer.has_updated:
            raise InputError(f"Workload: the {NO_GRADIENT}")
        trainer.workload = _with_metrics(trainer.workload, workload)
        first = f"The first step has a loss of {total / (weight or 1):.4g}. It ran on: {trainer.device.name}."
        return [first, *describe(trainer, timing=False).notes]


def _results(view: LoadedWorkload, batches: Sequence[MicroBatch]) -> list[tuple[MicroBatch, BatchResult]]:
    with view.evaluating(model := view.new_model()):
        return [(batch, view.batch_loss(model, batch)) for batch in batches]


def _evaluate(
    view: LoadedWorkload,
    workload: Workload,
    split: str,
    results: Sequence[tuple[MicroBatch, BatchResult]],
    problems: Problems,
) -> str:
    """Computes each metric by itself, and returns a sentence with their values."""

    def value(metric: Metric) -> float | None:
        with view.with_trained_loss(), view.device.autocast(view.settings.precision):
            for pair in results:
                metric.update(*pair)
        return metric.compute(SingleProcess())

    values = {name: problems.attempt(name, partial(value, metric)) for name, metric in view.metrics().items()}
    batch, result = results[0]
    for own in ({name: metric} for name, metric in (workload.metrics or {}).items()):
        if problems.passes("metrics", partial(check_size, own, result, view.loaders[split].samples / batch.size)):
            ((name, metric),) = user_metrics(own, view.device).items()
            values[name] = problems.attempt("metrics", partial(value, metric))
    figures = ", ".join(f"{split}_{name} {each:.4g}" for name, each in values.items() if each is not None)
    return f"Before training, {counted(sum(batch.size for batch, _ in results), 'sample')} give {figures}."
