"""A whole trial on one replica: steps, with evaluation and checkpoints off the clock between them."""

import io
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from raydp.collectives.protocol import barrier, gather
from raydp.events import Checkpointed, Evaluated, Event, Finished, Progress, Started
from raydp.training.devices import Device
from raydp.training.evaluation import Evaluation
from raydp.training.normalisation import batch_norms
from raydp.training.trainer import Trainer

CHECK_EVERY_STEPS = 10  # reading the losses makes the host wait for the device
REPORT_EVERY_SECONDS = 0.5
MAX_WARMUP_STEPS = 10
BLOWN_UP = 1e6  # times the first loss; dead ReLUs can keep a ruined model's loss finite


def train(
    trainer: Trainer, checkpoint: bytes | None = None, stop_requested: Callable[[], bool] = lambda: False
) -> Iterator[Event]:
    """Trains to the end, or on from `checkpoint`. Every rank yields the same events, `Progress` aside."""
    settings, collective, watch = trainer.settings, trainer.collective, trainer.watch
    started = _describe(trainer)
    yield started
    losses = _Losses(trainer)
    done = losses.restore(checkpoint) if checkpoint else 0
    steps = range(done, started.total_steps)
    warmup, peak = _Warmup(trainer, steps), _Peak(trainer.device)
    barrier(collective)
    watch.start(done)
    saved_at = time.monotonic()
    for share, data in trainer.shares(steps):
        save_due = collective.rank == 0 and time.monotonic() - saved_at >= settings.checkpoint_seconds
        tally, (save, stop) = trainer.step(share, data, (save_due, stop_requested()))
        watch.end_step(len(share.batch), steady := warmup.is_over(share.step, len(share.batch)))
        losses.add(tally)
        done = share.step + 1
        evaluate = done % started.steps_per_epoch == 0 or done == steps.stop
        pause = evaluate or save or stop
        if pause or done % CHECK_EVERY_STEPS == 0:
            watch.settle()
            losses.read()
        peak.after_step(steady, read=pause or done % CHECK_EVERY_STEPS == 0)
        if not (pause or losses.diverged):
            yield from losses.report_if_due()
            continue
        yield watch.stop(collective)
        yield losses.report()
        if evaluate and not losses.diverged:
            yield from _evaluate(trainer, done, losses)
        if losses.diverged or stop or done == steps.stop:
            break
        yield Checkpointed(done, _serialised(losses.state(done)) if collective.rank == 0 else b"")
        trainer.device.synchronize()
        barrier(collective)
        warmup.skip_compilations()
        peak.after_step(steady=False)
        watch.start(done)
        saved_at = time.monotonic()
    yield _finish(trainer, done, losses.diverged, warmup.compilations, peak.bytes())


class _Losses:
    """The losses that have not been reported yet, and whether they show divergence. All ranks see the same."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._unread: list[torch.Tensor] = []
        self._losses: list[float | None] = []
        self._rates: list[float] = []
        self._next_step = 0
        self._first_loss: float | None = None
        self._reported_at = time.monotonic()
        self.diverged = False

    def add(self, tally: torch.Tensor) -> None:
        self._unread.append(tally)
        self._rates.append(float(self._trainer.optimizer.param_groups[0]["lr"]))

    def read(self) -> None:
        for total, weight in (tally.tolist() for tally in self._unread):
            self._losses.append(total / weight if weight else None)
            if weight:
                self.judge(total / weight)
        self._unread = []

    def judge(self, loss: float) -> None:
        if self._first_loss is None:
            self._first_loss = loss
        self.diverged |= not math.isfinite(loss) or loss > BLOWN_UP * max(1.0, abs(self._first_loss))

    def report(self) -> Progress:
        count = len(self._losses)
        progress = Progress(self._next_step, tuple(self._losses), tuple(self._rates[:count]))
        self._next_step += count
        self._losses, self._rates = [], self._rates[count:]
        self._reported_at = time.monotonic()
        return progress

    def report_if_due(self) -> Iterator[Progress]:
        if time.monotonic() - self._reported_at >= REPORT_EVERY_SECONDS:
            yield self.report()

    def state(self, step: int) -> dict[str, Any]:
        """The step stands for the schedule, the place in the data and every random generator."""
        return {"step": step, "first_loss": self._first_loss, **self._trainer.state()}

    def restore(self, checkpoint: bytes) -> int:
        state = torch.load(io.BytesIO(checkpoint), weights_only=True)
        self._trainer.load_state(state)
        self._next_step, self._first_loss = int(state["step"]), state["first_loss"]
        return self._next_step


class _Warmup:
    """Tells steady steps from the first few, and from those that compiled or tuned something."""

    def __init__(self, trainer: Trainer, steps: range) -> None:
        self._device = trainer.device
        self._steady_from = steps.start + min(MAX_WARMUP_STEPS, max(1, len(steps) // 4))
        self._per_shape = self._device.tunes_per_shape or trainer.settings.compile
        self._sizes_seen: set[int] = set()
        self._count = self._device.compilations()
        self.compilations = None if self._count is None else 0

    def is_over(self, step: int, samples: int) -> bool:
        new_shape = self._per_shape and samples not in self._sizes_seen
        self._sizes_seen.add(samples)
        compiled = self.skip_compilations()
        if self.compilations is not None:
            self.compilations += compiled
        return step >= self._steady_from and not new_shape and not compiled

    def skip_compilations(self) -> int:
        """How many there have been since the last call."""
        before, self._count = self._count, self._device.compilations()
        return (self._count or 0) - (before or 0)


class _Peak:
    """The most memory in use. On a GPU only steady steps count, as cuDNN's tuning tries workspaces of gigabytes."""

    def __init__(self, device: Device) -> None:
        self._device, self._tunes, self._steady_bytes = device, device.tunes_per_shape and not device.lazy, 0

    def after_step(self, steady: bool, read: bool = False) -> None:
        if self._tunes and not steady:
            self._device.reset_peak_memory()
        elif self._tunes and read:
            self._steady_bytes = max(self._steady_bytes, self._device.peak_memory() or 0)

    def bytes(self) -> int:
        """0 if it is not known."""
        return self._steady_bytes if self._tunes else self._device.peak_memory() or 0


def _evaluate(trainer: Trainer, step: int, losses: _Losses) -> Iterator[Event]:
    evaluation = Evaluation(trainer)
    for _ in evaluation:
        yield from losses.report_if_due()
    if "test_loss" in evaluation.metrics:
        losses.judge(evaluation.metrics["test_loss"])  # the last update has shown in no training loss yet
    yield Evaluated(step, evaluation.metrics)


def _describe(trainer: Trainer) -> Started:
    task, settings, batches = trainer.task, trainer.settings, trainer.batches
    batch_norm = bool(batch_norms(trainer.model))
    notes = {feed.note: None for feed in task.feeds.values() if feed.note}
    if batch_norm and batches.has_lone_sample:
        notes[
            "A replica gets a piece of one sample. A BatchNorm layer that then has one value per channel "
            "normalises it with its running statistics."
        ] = None
    if "loss" in task.not_additive(settings, trainer.model):
        notes[
            "The loss is not a mean over samples, so training and test_loss depend on how batches are cut. "
            "For a sum, a token mean or class weights, return (sum, weight)."
        ] = None
    if settings.compile and trainer.collective.size > 1:
        notes["With compile, gradients are sent only after backward, so DDP would hide more of the allreduce."] = None
    if settings.global_batch > batches.samples:
        notes[f"A batch size is above the {batches.samples:,} training samples, so each step takes all of them."] = None
    total_steps = settings.epochs * batches.steps_per_epoch
    return Started(
        train_samples=batches.samples,
        test_samples=task.feeds["test"].samples,
        steps_per_epoch=batches.steps_per_epoch,
        total_steps=min(total_steps, settings.max_steps or total_steps),
        parameters=sum(parameter.numel() for parameter in trainer.model.parameters()),
        gradient_bytes=sum(parameter.nbytes for parameter in trainer.gradients.parameters),
        batch_norm=batch_norm,
        uneven=batches.uneven,
        higher_is_better=task.workload.higher_is_better,
        data_path=task.feeds["train"].path,
        channels_last=task.uses_channels_last(settings, trainer.model),
        threads=torch.get_num_threads(),
        notes=tuple(notes),
    )


def _finish(trainer: Trainer, step: int, diverged: bool, compilations: int | None, peak: int) -> Finished:
    peaks = gather(trainer.collective, [peak])
    weights = b""
    if trainer.collective.rank == 0 and not diverged:
        state = trainer.model.state_dict()
        state.update((name, value.contiguous()) for name, value in list(state.items()) if torch.is_tensor(value))
        weights = _serialised(state)
    return Finished(step, diverged, weights, int(peaks.max()) or None, compilations)


def _serialised(state: Any) -> bytes:
    content = io.BytesIO()
    if isinstance(state, dict):
        for name, value in state.items():  # in place, as a state dict carries its layers' versions
            state[name] = tree_map_only(torch.Tensor, torch.Tensor.cpu, value)
    torch.save(state, content)
    return content.getvalue()
