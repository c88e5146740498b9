"""Turns each replica's gradient sums into the global batch's mean gradient.

Gradients are packed into one flat buffer per dtype, and cut into buckets. A bucket is sent as soon as
backward has filled it, and always in the same order, whichever parameters a replica happened to use.
"""

from typing import Any

import torch
from torch import nn

from raydp.collectives.protocol import Collective, Wait
from raydp.core.errors import InputError
from raydp.core.events import Bucket
from raydp.training.devices import Device


class _Bucket:
    """A stretch of a flat buffer, seen as the gradients of some parameters and then `extra` more values."""

    def __init__(self, parameters: list[nn.Parameter], flat: torch.Tensor) -> None:
        self.parameters, self.flat = parameters, flat
        self.sizes = [parameter.numel() for parameter in parameters]
        *parts, self.extra = flat.split([*self.sizes, len(flat) - sum(self.sizes)])
        # Each view has its parameter's strides, so that optimizers take their fast path.
        self.views = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for part, parameter in zip(parts, parameters, strict=True)
        ]
        self.waiting = len(parameters)

    @torch.no_grad()
    def pack(self, extra: torch.Tensor | None = None) -> None:
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                view.copy_(parameter.grad.to_dense())
                parameter.grad = view  # frees autograd's copy
        if extra is not None:
            self.extra.copy_(extra)

    def unpack(self) -> list[torch.Tensor]:
        return self.views


class _TracedBucket(_Bucket):
    """For XLA, where writing to a view rewrites the whole buffer."""

    def __init__(self, parameters: list[nn.Parameter], flat: torch.Tensor) -> None:
        self.parameters, self.flat, self.waiting = parameters, flat, len(parameters)
        self.sizes = [parameter.numel() for parameter in parameters]

    @torch.no_grad()
    def pack(self, extra: torch.Tensor | None = None) -> None:
        parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in self.parameters]
        self.flat = torch.cat([part.reshape(-1) for part in ([*parts] if extra is None else [*parts, extra])])

    def unpack(self) -> list[torch.Tensor]:
        *parts, self.extra = self.flat.split([*self.sizes, len(self.flat) - sum(self.sizes)])
        return [part.view(each.shape).clone() for part, each in zip(parts, self.parameters, strict=True)]


class Gradients:
    def __init__(self, model: nn.Module, collective: Collective, device: Device) -> None:
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise InputError("Workload: the model has no parameters to train.")
        self._collective, self._device = collective, device
        wide = any(parameter.dtype == torch.float64 for parameter in self.parameters)
        self._dtype = torch.float64 if wide else torch.float32
        # On a CPU the flags ride in the last bucket. Elsewhere, reading them there would stall the device.
        self._flags_in_bucket = device.is_host
        self._groups = self._group_parameters()
        self._marks: list[tuple[int, Any]] | None = None
        self._buckets = self._make_buckets() if collective.size > 1 else []
        self._bucket_of = {id(each): bucket for bucket in self._buckets[:-1] for each in bucket.parameters}
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._on_gradient)
            for parameter in self.parameters
            if id(parameter) in self._bucket_of and not device.lazy
        ]
        self.clear()

    def _group_parameters(self) -> list[tuple[torch.dtype, list[nn.Parameter]]]:
        groups: list[tuple[torch.dtype, list[nn.Parameter]]] = []
        filling: dict[torch.dtype, list[nn.Parameter]] = {self._dtype: []}
        for parameter in reversed(self.parameters):  # about the order in which backward reaches them
            group = filling.setdefault(parameter.dtype, [])
            group.append(parameter)
            if sum(member.nbytes for member in group) >= self._device.bucket_bytes:
                groups.append((parameter.dtype, group))
                filling[parameter.dtype] = []
        last = filling.pop(self._dtype)
        return [*groups, *((dtype, group) for dtype, group in filling.items() if group), (self._dtype, last)]

    def _make_buckets(self) -> list[_Bucket]:
        groups = self._groups
        lengths = [sum(parameter.numel() for parameter in group) for _, group in groups]
        lengths[-1] += 2 + self._flags_in_bucket * (1 + len(self.parameters))
        stretches = {}
        for dtype in {dtype for dtype, _ in groups}:
            own = [length for length, (other, _) in zip(lengths, groups, strict=True) if other == dtype]
            stretches[dtype] = iter(torch.zeros(sum(own), dtype=dtype, device=self._device.target).split(own))
        kind = _TracedBucket if self._device.lazy else _Bucket
        return [kind(group, next(stretches[dtype])) for dtype, group in groups]

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        for bucket in self._buckets:
            bucket.waiting = len(bucket.parameters)
        self._tally = torch.zeros(2, dtype=self._dtype, device=self._device.target)  # loss sum, and its weight
        self._sent: list[Wait] = []
        self._sending = False

    def count(self, total: torch.Tensor, weight: torch.Tensor | float) -> None:
        self._tally[0] += total.detach()
        self._tally[1] += weight

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """Adds a piece's gradient. During the `last` piece, finished buckets leave while backward goes on."""
        self._sending = last
        if loss.requires_grad and last and self._marks == []:
            self._marked_backward(loss, self._marks)
        elif loss.requires_grad:
            loss.backward()
        self._sending = False

    def mark_next_backward(self) -> None:
        """Asks for `schedule`, which tells how much of an allreduce could hide behind backward on any network."""
        self._marks = None if self._device.lazy else []

    def _marked_backward(self, loss: torch.Tensor, marks: list[tuple[int, Any]]) -> None:
        def mark(index: int) -> None:
            marks.append((index, self._device.mark()))

        hooks = [
            parameter.register_post_accumulate_grad_hook(lambda _, index=index: mark(index))
            for index, (_, group) in enumerate(self._groups[:-1])
            for parameter in group
        ]
        mark(-1)
        loss.backward()
        mark(len(self._groups) - 1)
        for hook in hooks:
            hook.remove()

    def schedule(self) -> tuple[Bucket, ...]:
        """The buckets in the order that they are sent. The device has to have finished the marked pass."""
        if not self._marks:
            return ()
        latest = {index: self._device.seconds(self._marks[0][1], mark) for index, mark in self._marks}
        whole = latest[len(self._groups) - 1] or 1.0
        return tuple(
            (sum(parameter.nbytes for parameter in group), latest.get(index, whole) / whole)
            for index, (_, group) in enumerate(self._groups)
        )

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if not self._sending:
            return
        bucket = self._bucket_of[id(parameter)]
        if id(bucket) in map(id, self._buckets[: len(self._sent)]):
            raise InputError(
                "Workload: a parameter got a second gradient after its first was sent. "
                "Pass use_reentrant=False to torch.utils.checkpoint."
            )
        bucket.waiting -= 1
        while len(self._sent) < len(self._buckets) - 1 and self._buckets[len(self._sent)].waiting <= 0:
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        bucket.pack()
        self._sent.append(self._collective.start_allreduce(bucket.flat))

    def allreduce(self, samples: int, signal: bool) -> tuple[torch.Tensor, bool]:
        """Leaves the mean gradient in `.grad`, given that backward was of loss sums divided by `samples`.

        Returns the global loss sum with its weight, and whether any rank raised `signal`.
        """
        if self._buckets:
            signal = self._exchange(signal)
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is not None:
                if parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
                gradients.append(parameter.grad)
        weight = self._tally[1]
        if gradients and not (self._flags_in_bucket and weight == samples):
            torch._foreach_mul_(gradients, torch.where(weight != 0, samples / weight, 0.0))
        return self._tally, signal

    def _exchange(self, signal: bool) -> bool:
        while len(self._sent) < len(self._buckets) - 1:
            self._send_next()
        flags = torch.tensor([signal, *(each.grad is not None for each in self.parameters)], dtype=self._dtype)
        last = self._buckets[-1]
        last.pack(torch.cat([self._tally, flags]) if self._flags_in_bucket else self._tally)
        self._collective.allreduce(last.flat)
        if not self._flags_in_bucket:
            self._collective.host.allreduce(flags)
        for wait in self._sent:
            wait()
        sums = {
            id(each): view
            for bucket in self._buckets
            for each, view in zip(bucket.parameters, bucket.unpack(), strict=True)
        }
        self._tally = last.extra[:2].clone()
        raised = [count > 0 for count in (last.extra[2:] if self._flags_in_bucket else flags).tolist()]
        for parameter, used in zip(self.parameters, raised[1:], strict=True):
            # A zero in place of None would let momentum and weight decay move an unused parameter.
            parameter.grad = sums[id(parameter)] if used else None
        return bool(raised[0])

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._sent = []
