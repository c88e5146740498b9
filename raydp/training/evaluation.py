"""Scores the model on held-out data, which is divided among the replicas so that each sample counts exactly once."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import torch

from raydp.collectives.protocol import gather
from raydp.core.events import Event, TrialStarted
from raydp.core.metric import HELD_OUT
from raydp.training.batches import MicroBatch, seed_for
from raydp.training.metrics import Accuracy, Metric, perplexity
from raydp.training.trainer import Trainer

# Random masks or noise are drawn for each micro-batch. With one size for those, all trials are judged on the same.
DRAWING_BATCH = 8

KeepAlive = Callable[[], Iterator[Event]]


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The result of one evaluation."""

    metrics: dict[str, float]  # such as `test_accuracy`
    majorities: dict[str, float]  # for each accuracy among them, the share of the most common class


def evaluate(
    trainer: Trainer, keep_alive: KeepAlive, splits: Iterable[str] = HELD_OUT
) -> Generator[Event, None, Scores]:
    """Returns the scores on the workload's held-out sets. After each micro-batch it yields what `keep_alive` does."""
    workload, scores, majorities = trainer.workload, dict[str, float](), dict[str, float]()
    most = DRAWING_BATCH if workload.facts.draws_in_evaluation else None
    with workload.evaluating(trainer.model):
        for split in (split for split in splits if split in workload.loaders):
            metrics, samples = workload.metrics(), workload.loaders[split].samples
            wanted = ((each, seed_for(each.start)) for each in trainer.sampler.evaluation_batches(samples, most))
            for batch in workload.batches(split, torch.arange(samples), wanted):
                _update(trainer, batch, metrics.values())
                trainer.device.launch()
                yield from keep_alive()
            values = {name: metric.compute(trainer.collective) for name, metric in metrics.items()}
            if (loss := values["loss"]) is not None:
                values.setdefault("perplexity", perplexity(loss))
            scores |= {f"{split}_{name}": value for name, value in values.items() if value is not None}
            if isinstance(accuracy := metrics.get("accuracy"), Accuracy) and accuracy.chance is not None:
                majorities[f"{split}_accuracy"] = accuracy.chance
    return Scores(metrics=scores, majorities=majorities)


def needs_untrained_score(trainer: Trainer, started: TrialStarted) -> bool:
    """Returns whether to evaluate before training. That also shows an error in the user's metrics at once."""
    return bool(trainer.workload.definition.metrics) or not started.metrics[0].endswith("_accuracy")


def untrained_score(
    trainer: Trainer, started: TrialStarted, keep_alive: KeepAlive
) -> Generator[Event, None, float | None]:
    """Returns the deciding metric of a model that has yet to train, which stands for chance where there is no accuracy.

    A warm replica remembers it, so a sweep pays for one evaluation for each seed and per-device batch.
    """
    workload, settings = trainer.workload, trainer.settings
    key = "untrained", started.metrics, settings.seed, settings.precision, settings.forward_batch
    if gather(trainer.collective, [key not in workload.remembered]).any():
        split = next(
            split for split in (name.partition("_")[0] for name in started.metrics) if split in workload.loaders
        )
        untrained = copy.copy(trainer)  # with a model of its own, as a first forward pass may set parameters
        untrained.workload = workload.examined(settings)
        untrained.model = untrained.workload.new_model()
        metrics = (yield from evaluate(untrained, keep_alive, [split])).metrics
        workload.remembered[key] = (
            None if started.quality(metrics) is None else metrics[started.deciding_metric(metrics) or ""]
        )
    return cast(float | None, workload.remembered[key])


def _update(trainer: Trainer, batch: MicroBatch, metrics: Iterable[Metric]) -> None:
    """Adds one micro-batch to the metrics. The outputs are freed when this returns, before the next one is made."""
    with trainer.device.autocast(trainer.settings.precision):
        result = trainer.workload.batch_loss(trainer.model, batch)
        for metric in metrics:
            metric.update(batch, result)
