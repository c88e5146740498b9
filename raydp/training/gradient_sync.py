"""Sums the replicas' gradients."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import nn

from raydp.collectives.protocol import Collective, Wait
from raydp.core.errors import InputError
from raydp.training.devices import Device


class GradientSync(Protocol):
    """Sums gradients over the replicas. It is made from the parameters to train, the collective and the device."""

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """Adds the gradients of one micro-batch. During the step's `last` one, it may begin to send them."""

    def wait(self, values: torch.Tensor, flag: bool) -> tuple[torch.Tensor, bool]:
        """Leaves the sum over all ranks in each `.grad`, or None for a parameter that no rank used.

        So that a step needs no second exchange, it also returns the sum of two `values`, and whether any rank set
        `flag`. Every rank calls it once a step, even one that had no micro-batch.
        """

    def close(self) -> None:
        """Removes any hooks from the parameters."""


def accumulation_dtype(parameters: Sequence[nn.Parameter]) -> torch.dtype:
    """Returns the dtype in which the losses of a step are added up."""
    return torch.float64 if any(parameter.dtype == torch.float64 for parameter in parameters) else torch.float32


def group_into_buckets(
    parameters: Sequence[nn.Parameter], device: Device
) -> list[tuple[torch.dtype, list[nn.Parameter]]]:
    """Returns the parameters of each bucket in sending order. The last has `accumulation_dtype`, and may be empty."""
    groups: list[tuple[torch.dtype, list[nn.Parameter]]] = []
    filling: dict[torch.dtype, list[nn.Parameter]] = {(last_dtype := accumulation_dtype(parameters)): []}
    for parameter in reversed(parameters):  # about the order in which backward reaches them
        group = filling.setdefault(parameter.dtype, [])
        group.append(parameter)
        if sum(member.nbytes for member in group) >= device.bucket_bytes:
            groups.append((parameter.dtype, group))
            filling[parameter.dtype] = []
    last = filling.pop(last_dtype)
    return [*groups, *((dtype, group) for dtype, group in filling.items() if group), (last_dtype, last)]


class _Bucket:
    """A slice of a flat buffer. It holds the gradients of some parameters, followed by `extra` values."""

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
        """Copies the gradients and the extra values into the buffer. A missing gradient counts as zero."""
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                view.copy_(parameter.grad.to_dense())
                parameter.grad = view  # frees autograd's copy
        if extra is not None:
            self.extra.copy_(extra)

    def unpack(self) -> list[torch.Tensor]:
        """Returns the buffer's content as one tensor for each parameter."""
        return self.views


class _TracedBucket(_Bucket):
    """A bucket for XLA. It makes a new buffer at each step, because there a write to a view rewrites all of it."""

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


class BucketedSync:
    """A `GradientSync` that packs gradients into one flat buffer per dtype, and cuts that into buckets.

    A bucket is sent as soon as backward has filled it, and always in the same order, whichever parameters a replica
    happened to use. The last bucket also carries the caller's values.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], collective: Collective, device: Device) -> None:
        self._parameters, self._collective = parameters, collective
        # On a CPU the flags travel in the last bucket too. Elsewhere, reading them there would stall the device.
        self._flags_in_bucket = device.is_host
        self._buckets = self._make_buckets(device) if collective.size > 1 else []
        self._bucket_of = {id(each): bucket for bucket in self._buckets[:-1] for each in bucket.parameters}
        hooked = [] if device.lazy else [each for each in parameters if id(each) in self._bucket_of]
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._on_gradient) for parameter in hooked]
        self._sent: list[Wait] = []
        self._sending = False

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """Runs backward. During the `last` micro-batch, full buckets are sent while it goes on."""
        self._sending = last
        if loss.requires_grad:
            loss.backward()
        self._sending = False

    def wait(self, values: torch.Tensor, flag: bool) -> tuple[torch.Tensor, bool]:
        """Sends the remaining buckets, waits for all of them, and puts the sums in `.grad`."""
        if not self._buckets:
            return values, flag
        while len(self._sent) < len(self._buckets) - 1:
            self._send_next()
        flags = torch.tensor([flag, *(each.grad is not None for each in self._parameters)], dtype=values.dtype)
        last = self._buckets[-1]
        last.pack(torch.cat([values, flags]) if self._flags_in_bucket else values)
        self._collective.allreduce(last.flat)
        if not self._flags_in_bucket:
            self._collective.host.allreduce(flags)
        for wait in self._sent:
            wait()
        self._sent, sums = [], dict[int, torch.Tensor]()
        for bucket in self._buckets:
            sums.update(zip(map(id, bucket.parameters), bucket.unpack(), strict=True))
            bucket.waiting = len(bucket.parameters)
        flag, *used = (count > 0 for count in (last.extra[2:] if self._flags_in_bucket else flags).tolist())
        for parameter, is_used in zip(self._parameters, used, strict=True):
            # A zero in place of None would let momentum and weight decay move an unused parameter.
            parameter.grad = sums[id(parameter)] if is_used else None
        return last.extra[:2].clone(), flag

    def close(self) -> None:
        """Removes the hooks, and lets go of any allreduce that an error left in progress."""
        for hook in self._hooks:
            hook.remove()
        self._sent = []

    def _make_buckets(self, device: Device) -> list[_Bucket]:
        """Allocates the buffers. The last bucket has room for the caller's two values, and on a CPU for the flags."""
        groups = group_into_buckets(self._parameters, device)
        lengths = [sum(parameter.numel() for parameter in group) for _, group in groups]
        lengths[-1] += 2 + (1 + len(self._parameters) if self._flags_in_bucket else 0)
        slices = {}
        for dtype in {dtype for dtype, _ in groups}:
            own = [length for length, (other, _) in zip(lengths, groups, strict=True) if other == dtype]
            slices[dtype] = iter(torch.zeros(sum(own), dtype=dtype, device=device.target).split(own))
        kind = _TracedBucket if device.lazy else _Bucket
        return [kind(group, next(slices[dtype])) for dtype, group in groups]

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        """Counts a gradient that backward has finished, and sends any buckets that are now due."""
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
