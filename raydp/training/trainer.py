"""A replica's model and optimizer, and the step that trains them."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from raydp.collectives.protocol import Collective, copy_from_first, gather
from raydp.core.errors import InputError
from raydp.core.settings import Settings
from raydp.training.batches import BatchSampler, LocalBatch, sample_order, seed_for
from raydp.training.data import Batch
from raydp.training.gradients import Gradients
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.metrics import weighted
from raydp.training.normalisation import PooledStatistics, batch_norms, lone_sample_rule
from raydp.training.optimizers import make_optimizer, rate_factor
from raydp.training.timer import StepTimer


class Trainer:
    def __init__(self, task: LoadedWorkload, settings: Settings, collective: Collective) -> None:
        self.task, self.settings, self.collective, self.device = task, settings, collective, task.device
        self.device.begin_trial(settings)
        samples = task.feeds["train"].samples
        self.batches = BatchSampler(
            samples, settings.global_batch, settings.micro_batch, collective.rank, collective.size
        )
        self.model = task.new_model(settings)
        self._check_ranks_agree()
        self._check_lone_samples()
        self._check_score()
        self.device.reset_peak_memory()
        copy_from_first(collective, [*self.model.parameters(), *self.model.buffers()])
        self.forward = _compiled(self.model) if settings.compile else self.model
        self.loss = task.measure(task.workload.loss, settings.precision)
        self.gradients = Gradients(self.model, collective, self.device)
        self.statistics = PooledStatistics(self.model, collective, enabled=settings.micro_batch is not None)
        self.optimizer = make_optimizer(self.model, task, settings)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(self.device.data_target.type, enabled=settings.precision == "fp16")
        self._start_scaler()
        self.watch = StepTimer(self.device)

    def step(self, share: LocalBatch, data: Iterator[Batch], signal: bool = False) -> tuple[torch.Tensor, bool]:
        """One update. Returns the global batch's loss sum and weight, and whether any rank raised `signal`."""
        precision, lap, samples = self.settings.precision, self.watch.lap, len(share.batch)
        self.gradients.clear()
        self.statistics.begin_step()
        for piece in share.pieces:
            batch = next(data)
            self.task.seed(seed_for(self.settings.seed, share.step, piece.start))
            inputs, targets = self.task.prepare(batch, precision, training=True)
            lap("data")
            with lone_sample_rule(self.model) if len(piece) == 1 else contextlib.nullcontext():
                with self.device.autocast(precision):
                    outputs = self.forward(inputs)
                    lap("forward")
                    total, weight = weighted(self.loss(outputs, targets), len(piece))
                self.gradients.count(total, weight)
                lap("loss")
                self.gradients.backward(self.scaler.scale(total / samples), last=piece is share.pieces[-1])
            self.statistics.end_piece(len(piece) / samples)
            lap("backward")
        result = self.gradients.allreduce(samples, signal)
        self.statistics.end_step()
        lap("allreduce")
        self._update(share.step)
        lap("optimizer")
        return result

    def _update(self, step: int) -> None:
        factor = rate_factor(self.settings, step, self.batches.steps_per_epoch)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor
        if any(parameter.grad is not None for parameter in self.gradients.parameters):
            if self.settings.grad_clip:
                self.scaler.unscale_(self.optimizer)
                trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
                nn.utils.clip_grad_norm_(trained, self.settings.grad_clip)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.device.launch()

    def shares(self, steps: range) -> Iterator[tuple[LocalBatch, Iterator[Batch]]]:
        """This replica's share of each of `steps`, and where its data comes from."""
        per_epoch, feed, seed = self.batches.steps_per_epoch, self.task.feeds["train"], self.settings.seed
        for epoch in range(steps.start // per_epoch, -(-steps.stop // per_epoch)):
            within = range(max(steps.start, epoch * per_epoch), min(steps.stop, (epoch + 1) * per_epoch))
            pieces = (piece for step in within for piece in self.batches.share(step).pieces)
            data = feed.batches(sample_order(feed.samples, seed, epoch), pieces, seed_for(seed, epoch))
            for step in within:
                yield self.batches.share(step), data

    def state(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state(self, state: dict[str, Any]) -> None:
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}

    def _start_scaler(self) -> None:
        """It makes its tensors on first use, which a replica with no samples would never reach."""
        self.scaler.scale(torch.zeros((), device=self.device.data_target))

    def _check_ranks_agree(self) -> None:
        feeds = self.task.feeds.items()
        own = {f"{name} {kind}": value for name, feed in feeds for kind, value in feed.fingerprint.items()}
        own["model"] = sum(parameter.numel() for parameter in self.model.parameters())
        for name, column in zip(own, gather(self.collective, list(own.values())).T, strict=True):
            rounding = 1e-4 if name.endswith("values") else 0  # two kinds of node may compute them differently
            if (different := (~column.isclose(column[0], rounding, 0)).nonzero()).numel():
                raise InputError(
                    f"Workload: rank {int(different[0])} has other {name} than rank 0. "
                    "Give every node the same files, and seed any generator that the workload makes."
                )

    def _check_lone_samples(self) -> None:
        """The rule for a piece of one sample needs running statistics, and a backward pass that XLA lacks."""
        layers = batch_norms(self.model) if self.batches.has_lone_sample else []
        if any(layer.running_mean is None or self.device.lazy for layer in layers):
            try:
                with torch.no_grad():
                    copy.deepcopy(self.model).train(self.device.lazy)(self.task.example(1, self.settings.precision)[0])
            except ValueError:
                raise InputError(
                    "batch_size: a replica would get a piece of one sample, which this BatchNorm cannot normalise. "
                    "Change batch_size, micro_batch or train_samples."
                ) from None

    def _check_score(self) -> None:
        if "score" in self.task.not_additive(self.settings, self.model):
            raise InputError(
                "Workload: score of a batch is not the mean over its parts, so it would change with the device "
                "count. Return a mean over samples, or (sum, weight): MSE in place of RMSE, for example."
            )

    def close(self) -> None:
        self.gradients.close()
        self.task.end_trial()


def _compiled(model: nn.Module) -> Callable[[Any], Any]:
    torch.compiler.reset()  # earlier trials would use up the limit on recompiles, and this one would run eagerly
    return torch.compile(model, dynamic=False)
