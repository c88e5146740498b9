"""Runs a whole trial on one replica. The clock stops between steps for evaluation and checkpoints."""

import io
import math
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Protocol

import torch

from raydp.collectives.protocol import barrier, gather
from raydp.core.events import Checkpointed, Evaluated, Event, ReplicasDiffer, TrialFinished
from raydp.core.spec import StopRule
from raydp.training.agreement import reconcile
from raydp.training.description import describe
from raydp.training.evaluation import Scores, evaluate, needs_untrained_score, untrained_score
from raydp.training.loss_log import LossLog
from raydp.training.results import Results, serialised
from raydp.training.stopping import Stopping
from raydp.training.trainer import NO_GRADIENT, Trainer
from raydp.training.warmup import PeakMemory, Warmup

CHECK_EVERY_STEPS = 10  # for divergence, and on a GPU for a checkpoint that is due
NO_STOP_RULE = StopRule()


def train(trainer: Trainer, checkpoint: bytes | None = None, stop_rule: StopRule = NO_STOP_RULE) -> Iterator[Event]:
    """Trains from the start or from `checkpoint`, and yields events. All ranks yield the same, except `Progress`."""
    settings, collective, timer = trainer.settings, trainer.collective, trainer.timer
    started = describe(trainer, stop_rule.timing)
    yield started
    losses, stopping, results = LossLog(trainer), Stopping(settings, started, stop_rule), Results(trainer, started)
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
    warmup, peak = Warmup(trainer, steps), PeakMemory(trainer.device)
    save_every = settings.checkpoint_seconds if collective.rank == 0 and not stop_rule.timing else math.inf
    barrier(collective)
    timer.start(done)
    saved_at = time.monotonic()
    for local, data in trainer.feed.local_batches(steps):
        if local.step == warmup.last_step:
            trainer.profile.wanted = not trainer.device.lazy
        save_due = time.monotonic() - saved_at >= save_every
        timer.begin_step(len(local.global_batch))
        losses.add(trainer.step(local, data, save_due))
        timer.end_step(steady := warmup.is_steady(local.step, len(local.global_batch)))
        done = local.step + 1
        evaluates, is_last = stopping.evaluates_after(local), stopping.is_last(local)
        if checks := done % CHECK_EVERY_STEPS == 0:
            timer.tidy()
            losses.read(all_of_them=False)
        saves_epoch = local.ends_epoch > 0 and not stop_rule.timing
        pause = evaluates or saves_epoch or losses.save_due or is_last or (checks and losses.diverged)
        peak.after_step(steady, read=checks or pause)
        if not pause:
            yield from losses.report_if_due()
            continue
        losses.read(all_of_them=True)
        save, losses.save_due = saves_epoch or losses.save_due, False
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


def _evaluate(trainer: Trainer, losses: LossLog) -> Generator[Event, None, Scores]:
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
