"""Measures when each bucket of gradients is ready during backward, which tells how much of an allreduce can hide."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from raydp.core.events import Bucket
from raydp.training.devices import Device
from raydp.training.gradient_sync import group_into_buckets


class BackwardProfile:
    """Profiles one backward pass of a trial: the first after `wanted` is set. XLA has no times to take."""

    def __init__(self, parameters: Sequence[nn.Parameter], device: Device) -> None:
        self._device, self._groups = device, [group for _, group in group_into_buckets(parameters, device)]
        self._marks: dict[int, Any] = {}  # by bucket, its last gradient; -1 is the start of backward
        self.wanted = False

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Profiles the backward pass that runs inside the block."""

        def mark(index: int) -> None:
            self._marks[index] = self._device.mark()

        self.wanted = False
        hooks = [
            parameter.register_post_accumulate_grad_hook(lambda _, index=index: mark(index))
            for index, group in enumerate(self._groups[:-1])
            for parameter in group
        ]
        mark(-1)
        yield
        mark(len(self._groups) - 1)
        for hook in hooks:
            hook.remove()

    def buckets(self) -> tuple[Bucket, ...]:
        """Returns the buckets in the order that they are sent. The device must have finished the profiled pass."""
        seconds = {index: self._device.seconds(self._marks[-1], mark) for index, mark in self._marks.items()}
        whole = seconds.get(len(self._groups) - 1) or 1.0
        sizes = [sum(parameter.nbytes for parameter in group) for group in self._groups] if seconds else []
        return tuple((size, seconds.get(index, whole) / whole) for index, size in enumerate(sizes))
