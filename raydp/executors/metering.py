"""Measures what an attempt's GPUs use, and adds that to its last event."""

import contextlib
import dataclasses
import time
from collections.abc import Generator

import ray

from raydp.cluster.replica_group import ReplicaGroup
from raydp.core.events import Checkpointed, Evaluated, Event, GpuUsage, Progress, TrialFinished
from raydp.core.spec import MAX_WARMUP_STEPS

MIN_SPAN_SECONDS = 1.0  # NVML averages over up to a second, so a shorter span would show the pauses around it
ANSWER_SECONDS = 10.0


class TrainingSpans:
    """Finds the spans of time in which an attempt trained after its warm-up, from when its events come."""

    def __init__(self) -> None:
        self._spans: list[list[float]] = []  # the start and the end of each
        self._steps = 0

    def add(self, event: Event, now: float) -> None:
        """Takes the next event. Losses show that the training has gone on, and a pause ends with its own event."""
        if isinstance(event, Progress) and event.losses:
            self._steps += len(event.losses)
            if self._spans:
                self._spans[-1][1] = now
            elif self._steps >= MAX_WARMUP_STEPS:
                self._spans.append([now, now])
        elif self._spans and (isinstance(event, Checkpointed) or (isinstance(event, Evaluated) and event.ends_pause)):
            self._spans.append([now, now])

    def before(self, now: float) -> list[tuple[float, float]]:
        """Returns each span's ends as the seconds before `now`, which mean the same on every node's clock."""
        return [(now - start, now - end) for start, end in self._spans if end - start >= MIN_SPAN_SECONDS]


def metered(group: ReplicaGroup, events: Generator[Event, None, None]) -> Generator[Event, None, None]:
    """Yields `events`, with the usage of the group's GPUs in `TrialFinished`."""
    for replica in group.replicas:
        replica.actor.start_metering.remote()
    spans = TrainingSpans()
    with contextlib.closing(events):
        for event in events:
            spans.add(event, time.monotonic())
            yield dataclasses.replace(event, gpus=_usage(group, spans)) if isinstance(event, TrialFinished) else event


def _usage(group: ReplicaGroup, spans: TrainingSpans) -> tuple[GpuUsage, ...]:
    training = spans.before(time.monotonic())
    try:
        found = ray.get([each.actor.gpu_usage.remote(training) for each in group.replicas], timeout=ANSWER_SECONDS)
    except ray.exceptions.RayError:  # the trial has its result all the same
        return ()
    return tuple({gpu.uuid: gpu for gpu in found}.values()) if all(found) else ()  # replicas may share a GPU
