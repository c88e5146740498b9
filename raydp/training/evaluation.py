"""Scores the model on held-out data, which is divided among the replicas so that each sample counts exactly once."""

from collections.abc import Callable, Generator, Iterable, Iterator

import torch

from raydp.collectives.protocol import copy_from_first
from raydp.core.events import Event
from raydp.training.batches import MicroBatch, seed_for
from raydp.training.metrics import Metric
from raydp.training.trainer import Trainer

HELD_OUT = ("validation", "test")  # the first that a workload has judges its trials


@torch.no_grad()
def evaluate(trainer: Trainer, keep_alive: Callable[[], Iterator[Event]]) -> Generator[Event, None, dict[str, float]]:
    """Returns metrics such as `test_accuracy`. After each micro-batch it yields what `keep_alive` does."""
    workload, scores = trainer.workload, dict[str, float]()
    # Rank 0's running statistics are the ones that get saved, so they are the ones to score.
    copy_from_first(trainer.collective, list(trainer.model.buffers()))
    trainer.model.eval()
    for split in (split for split in HELD_OUT if split in workload.loaders):
        metrics, samples = workload.metrics(), workload.loaders[split].samples
        wanted = ((each, seed_for(each.start)) for each in trainer.sampler.evaluation_batches(samples))
        for batch in workload.batches(split, torch.arange(samples), wanted):
            _update(trainer, batch, metrics.values())
            trainer.device.launch()
            yield from keep_alive()
        values = {name: metric.compute(trainer.collective) for name, metric in metrics.items()}
        scores |= {f"{split}_{name}": value for name, value in values.items() if value is not None}
    trainer.model.train()
    return scores


def _update(trainer: Trainer, batch: MicroBatch, metrics: Iterable[Metric]) -> None:
    """Adds one micro-batch to the metrics. The outputs are freed when this returns, before the next one is made."""
    with trainer.device.autocast(trainer.settings.precision):
        result = trainer.workload.batch_loss(trainer.model, batch)
        for metric in metrics:
            metric.update(batch, result)
