"""Runs a whole trial on one replica. The clock stops between steps for evaluation and checkpoints."""

import io
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch._dynamo.utils import counters

from raydp.collectives.protocol import barrier, gather
from raydp.core.events import Checkpointed, Evaluated, Event, Progress, ReplicasDiffer, TrialFinished
from raydp.core.spec import StopRule, has_blown_up, warmup_steps
from raydp.training.agreement import reconcile
from raydp.training.description import describe
from raydp.training.devices import Device
from raydp.training.evaluation import Scores, evaluate, needs_untrained_score, untrained_score
from raydp.training.results import Results, serialised
from raydp.training.stopping import Stopping
from raydp.training.trainer import NO_GRADIENT, Trainer

CHECK_EVERY_STEPS = 10  # reading the losses makes the host wait for the device
REPORT_EVERY_SECONDS = 1.0
NO_STOP_RULE = StopRule()


def train(trainer: Trainer, checkpoint: bytes | None = None, stop_rule: StopRule = NO_STOP_RULE) -> Iterator[Event]:
    """Trains from the start or from `checkpoint`, and yields events. All ranks yield the same, except `Progress`."""
    settings, collective, timer = trainer.settings, trainer.collective, trainer.timer
    started = describe(trainer, stop_rule.timing)
    yield started
    losses, stopping, results = _Losses(trainer), Stopping(settings, started, stop_rule), Results(trainer, started)
    parts: dict[str, _Stateful] = {"first_loss": losses, "stopping": stopping, "results": results, "feed": trainer.feed}
    done = losses.next_step = _restore(trainer, checkpoint, parts) if checkpoint else 0
    if checkpoint:
        for _ in trainer.feed.catch_up():
            yield from losses.report_if_due()
    elif not stop_rule.timing and needs_untrained_score(trainer, started):
        results.chance = yield from untrained_score(trainer, started, losses.report_if_due)
    if settings.shard_stream and collective.size > 1:
        yield ReplicasDiffer(("sharded",))
    steps = range(done, started.total_steps or sys.maxsize)
    warmup, peak = _Warmup(trainer, steps), _PeakMemory(trainer.device)
    barrier(collective)
    timer.start(done)
    saved_at = time.monotonic()
    for local, data in trainer.feed.local_batches(steps):
        if local.step == warmup.last_step:
            trainer.profile.wanted = not trainer.device.lazy
        save_due = collective.rank == 0 and time.monotonic() - saved_at >= settings.checkpoint_seconds
        totals, save = trainer.step(local, data, save_due)
        steady = warmup.is_steady(local.step, len(local.global_batch))
        timer.end_step(len(local.global_batch), steady)
        losses.add(totals)
        done = local.step + 1
        save = (save or local.ends_epoch > 0) and not stop_rule.timing
        evaluates, is_last = stopping.evaluates_after(local), stopping.is_last(local)
        pause = evaluates or save or is_last
        if read := pause or done % CHECK_EVERY_STEPS == 0:
            timer.read_laps()
            losses.read()
        peak.after_step(steady, read)
        if not (pause or losses.diverged):
            yield from losses.report_if_due()
            continue
        yield (window := timer.stop(collective, losses.take_tokens()))
        stopping.timed(window)
        yield losses.report()
        if evaluates and not losses.diverged:
            scores = yield from _evaluate(trainer, losses)
            yield (evaluated := Evaluated(step=done, metrics=scores.metrics, samples=trainer.feed.samples))
            stopping.evaluated(evaluated, is_last)
            results.evaluated(done, scores)
            trainer.schedule.evaluated(scores.metrics, started)
        if losses.diverged or stopping.stops or is_last:
            break
        if save:
            yield Checkpointed(step=done, state=_checkpoint(trainer, done, parts))
            saved_at = time.monotonic()
        trainer.device.synchronize()
        barrier(collective)
        warmup.skip_compilations()
        peak.after_step(steady=False)
        timer.start(done)
    keep = collective.rank == 0 and not (losses.diverged or stopping.pruned or stop_rule.timing)
    finished = TrialFinished(
        step=done,
        diverged=losses.diverged,
        pruned=stopping.pruned,
        chance=results.chance,
        notes=(*warmup.notes(), *trainer.feed.notes, *([] if trainer.has_updated else [f"The {NO_GRADIENT}"])),
        peak_memory_bytes=int(gather(collective, [peak.bytes()]).max()) or None,
        compilations=warmup.compilations,
        buckets=trainer.profile.buckets(),
    )
    yield results.added_to(finished) if keep else finished


class _Stateful(Protocol):
    """A part of the loop whose state goes into a checkpoint."""

    def state(self) -> Any: ...

    def load_state(self, state: Any) -> None: ...


class _Losses:
    """Holds the losses that have not been reported yet, and notices divergence. All ranks see the same losses."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._unread: list[torch.Tensor] = []
        self._losses: list[float | None] = []
        self._rates: list[float] = []
        self._weight = 0.0  # of the losses that have been read in this timing window
        self.next_step = 0
        self._first_loss: float | None = None
        self._reported_at = time.monotonic()
        self.diverged = False

    def add(self, totals: torch.Tensor) -> None:
        """Keeps a step's loss sum and weight, which may still be on the device."""
        self._unread.append(totals)
        self._rates.append(float(self._trainer.optimizer.param_groups[0]["lr"]))

    def read(self) -> None:
        """Brings the kept losses to the host, and checks each of them."""
        for total, weight in (totals.tolist() for totals in self._unread):
            self._losses.append(total / weight if weight else None)
            self._weight += weight
            if weight:
                self.check(total / weight)
        self._unread = []

    def take_tokens(self) -> float | None:
        """Returns the tokens of the steps since the last call, if those are what the loss is a mean over."""
        weight, self._weight = self._weight, 0.0
        return weight if self._trainer.workload.facts.counts_tokens else None

    def check(self, loss: float) -> None:
        """Sets `diverged` if the loss is not finite, or has grown far beyond the first one."""
        if self._first_loss is None:
            self._first_loss = loss
        self.diverged |= has_blown_up(loss, self._first_loss)

    def report(self) -> Progress:
        """Returns the losses that have been read since the last report."""
        count = len(self._losses)
        progress = Progress(
            first_step=self.next_step, losses=tuple(self._losses), learning_rates=tuple(self._rates[:count])
        )
        self.next_step += count
        self._losses, self._rates = [], self._rates[count:]
        self._reported_at = time.monotonic()
        return progress

    def report_if_due(self) -> Iterator[Progress]:
        if time.monotonic() - self._reported_at >= REPORT_EVERY_SECONDS:
            yield self.report()

    def state(self) -> float | None:
        """Returns the first loss, which is all that a checkpoint has to keep."""
        return self._first_loss

    def load_state(self, state: float | None) -> None:
        """Restores what `state` returned."""
        self._first_loss = state


class _Warmup:
    """Decides which steps are steady: all but the first few, and those that compiled or tuned something."""

    def __init__(self, trainer: Trainer, steps: range) -> None:
        self._device = trainer.device
        self.last_step = steps.start + warmup_steps(len(steps)) - 1
        self._per_shape = self._device.tunes_per_shape or trainer.settings.compile
        self._sizes_seen: set[int] = set()
        self._count, self._recompiling_steps = self._compiled_so_far(), 0
        self.compilations = None if self._device.compilations() is None else 0

    def is_steady(self, step: int, samples: int) -> bool:
        """Returns whether the step that has just ended was steady."""
        new_shape = self._per_shape and samples not in self._sizes_seen
        self._sizes_seen.add(samples)
        compiled = self.skip_compilations()
        if self.compilations is not None:
            self.compilations += compiled
        expected = step <= self.last_step or new_shape
        if compiled and not expected and not self._device.lazy:
            self._recompiling_steps += 1
        return not (expected or compiled)

    def notes(self) -> tuple[str, ...]:
        """Returns a note if `torch.compile` compiled again after the first steps."""
        note = (
            "torch.compile compiled again during training, as it does for each new input shape. That time is in "
            "warmup_seconds, not in sec_per_epoch. To see the reasons, set env.TORCH_LOGS=recompiles."
        )
        return (note,) if self._recompiling_steps else ()

    def skip_compilations(self) -> int:
        """Returns the number of compilations since the last call, so that they count against no later step."""
        before, self._count = self._count, self._compiled_so_far()
        return max(0, self._count - before)

    def _compiled_so_far(self) -> int:
        """Counts the device's graphs and the frames of `torch.compile`, which the model may also call itself."""
        return (self._device.compilations() or 0) + int(counters["frames"]["total"])


class _PeakMemory:
    """Tracks peak memory. On a GPU only steady steps count, as cuDNN's tuning tries workspaces of gigabytes."""

    def __init__(self, device: Device) -> None:
        self._device, self._tunes, self._steady_bytes = device, device.tunes_per_shape and not device.lazy, 0

    def after_step(self, steady: bool, read: bool = False) -> None:
        if self._tunes and not steady:
            self._device.reset_peak_memory()
        elif self._tunes and read:
            self._steady_bytes = max(self._steady_bytes, self._device.peak_memory() or 0)

    def bytes(self) -> int:
        """Returns the peak, or 0 if it is not known."""
        return self._steady_bytes if self._tunes else self._device.peak_memory() or 0


def _evaluate(trainer: Trainer, losses: _Losses) -> Generator[Event, None, Scores]:
    """Compares the replicas, evaluates the model, and returns the scores."""
    if causes := reconcile(trainer.modules, trainer.collective):
        yield ReplicasDiffer(causes)
    scores = yield from evaluate(trainer, keep_alive=losses.report_if_due)
    if (loss := scores.metrics.get("test_loss", scores.metrics.get("validation_loss"))) is not None:
        losses.check(loss)  # the last update has shown in no training loss yet
    return scores


def _checkpoint(trainer: Trainer, step: int, parts: Mapping[str, _Stateful]) -> bytes:
    """Returns the state to go on from. All seeds are computed from `step`."""
    states = {name: part.state() for name, part in parts.items()}  # for which a feed may need every rank
    return serialised({"step": step, **trainer.state(), **states}) if trainer.collective.rank == 0 else b""


def _restore(trainer: Trainer, checkpoint: bytes, parts: Mapping[str, _Stateful]) -> int:
    """Loads a checkpoint, and returns the number of steps that it had done. One of format 1 lacks some parts."""
    state = torch.load(io.BytesIO(checkpoint), weights_only=True)
    trainer.load_state(state)
    for name in parts.keys() & state.keys():
        parts[name].load_state(state[name])
    return int(state["step"])
