"""Scores the model on held-out data, shared out so that each sample counts exactly once."""

from collections.abc import Iterator
from typing import Any

import torch

from raydp.collectives.protocol import copy_from_first
from raydp.training.batches import seed_for
from raydp.training.data import Batch
from raydp.training.metrics import Weighted, accuracy, weighted
from raydp.training.trainer import Trainer

_MEASURES = ("loss", "accuracy", "score")


class Evaluation:
    """Iterate over it to do the work piece by piece, and then read `metrics`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        score = trainer.task.workload.score
        self._score = trainer.task.measure(score, trainer.settings.precision) if score else None
        self.metrics: dict[str, float] = {}

    def __iter__(self) -> Iterator[None]:
        trainer = self._trainer
        # Rank 0's running statistics are the ones that get saved, so they are the ones to score.
        copy_from_first(trainer.collective, list(trainer.model.buffers()))
        trainer.model.eval()
        for split in ("validation", "test"):
            if split in trainer.task.feeds:
                yield from self._evaluate(split)
        trainer.model.train()

    def _evaluate(self, split: str) -> Iterator[None]:
        trainer = self._trainer
        feed = trainer.task.feeds[split]
        pieces = list(trainer.batches.evaluation_pieces(feed.samples))
        results: list[tuple[Any, ...]] = []
        for piece, batch in zip(pieces, feed.batches(torch.arange(feed.samples), pieces, 0), strict=False):
            trainer.task.seed(seed_for(piece.start))
            results.append(self._measure(batch, len(piece)))
            if trainer.device.is_host:  # a tensor that is kept would pin a whole batch's freed memory in the heap
                results[-1] = tuple(value and (float(value[0]), float(value[1])) for value in results[-1])
            trainer.device.launch()
            yield
        sums = torch.zeros(len(_MEASURES), 3, dtype=torch.float64)  # sum, weight, and pieces that had no value
        for result in results:
            for row, value in zip(sums, result, strict=True):
                row += torch.tensor([*map(float, value), 0] if value else [0, 0, 1], dtype=torch.float64)
        trainer.collective.host.allreduce(sums)
        for name, (total, weight, missing) in zip(_MEASURES, sums.tolist(), strict=True):
            if weight and not missing:
                self.metrics[f"{split}_{name}"] = total / weight

    @torch.no_grad()
    def _measure(self, batch: Batch, samples: int) -> tuple[Weighted | None, ...]:
        trainer = self._trainer
        inputs, targets = trainer.task.prepare(batch, trainer.settings.precision, training=False)
        with trainer.device.autocast(trainer.settings.precision):
            outputs = trainer.model(inputs)
            loss = weighted(trainer.loss(outputs, targets), samples)
            if self._score:
                return loss, None, weighted(self._score(outputs, targets), samples, "score")
        return loss, accuracy(outputs, targets), None
