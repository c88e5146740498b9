"""Sums the replicas' gradients."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import nn

from raydp.collectives.protocol import Collective, Wait
from raydp.core.errors import InputError
from raydp.training.devices import Device
from raydp.training.totals import Vector

ALIGNMENT = 16  # in bytes; NCCL and fused optimizers use their widest loads only at such addresses
TOTALS = 3  # the number of values that travel with a step's gradients


class GradientSync(Protocol):
    """Sums gradients over the replicas.

    It is made from the parameters to train in the order that backward reaches them, the collective and the device.
    """

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, *, last: bool) -> None:
        """Adds the gradients of `scale * loss`. During the step's `last` micro-batch, it may begin to send them."""

    def wait(self, totals: Vector) -> Vector:
        """Leaves the sum over all ranks in each `.grad`, or None for a parameter that no rank used.

        So that a step needs no second exchange, it also returns the sum of `TOTALS` values. Every rank calls it once a
        step, even one that had no micro-batch.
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
    for parameter in parameters:
        group = filling.setdefault(parameter.dtype, [])
        group.append(parameter)
        limit = device.bucket_bytes if groups else min(device.first_bucket_bytes, device.bucket_bytes)
        if sum(member.nbytes for member in group) >= limit:
            groups.append((parameter.dtype, group))
            filling[parameter.dtype] = []
    last = filling.pop(last_dtype)
    return [*groups, *((dtype, group) for dtype, group in filling.items() if group), (last_dtype, last)]


class _Bucket:
    """A buffer that holds the gradients of some parameters, followed by vectors of the `extra` lengths."""

    def __init__(self, parameters: list[nn.Parameter], extra: Sequence[int], like: torch.Tensor) -> None:
        self.parameters, self.waiting = parameters, len(parameters)
        # Each view has its parameter's strides, so that copies and optimizers take their fast path.
        layouts = [torch.empty_like(each, device="meta") for each in parameters]
        layouts += [torch.empty(length, device="meta") for length in extra]
        unit = ALIGNMENT // like.itemsize
        lengths = [math.ceil(layout.numel() / unit) * unit for layout in layouts]
        self.flat = like.new_zeros(sum(lengths))
        parts = zip(self.flat.split(lengths), layouts, strict=True)
        self._views = [part.as_strided(layout.shape, layout.stride()) for part, layout in parts]

    def pack(self, extra: Sequence[torch.Tensor] = ()) -> None:
        """Copies the gradients and the extra vectors into the buffer. A missing gradient counts as zero."""
        sources = [*(each.grad for each in self.parameters), *extra]
        pairs = list(zip(self._views, sources, strict=True))
        if missing := [view for view, source in pairs if source is None]:
            torch._foreach_zero_(missing)
        if present := [view for view, source in pairs if source is not None]:
            with torch.no_grad():
                torch._foreach_copy_(present, [_dense(source) for source in sources if source is not None])
        for parameter, view in zip(self.parameters, self._views, strict=False):
            parameter.grad = view  # frees autograd's copy

    def unpack(self) -> list[torch.Tensor]:
        """Leaves the buffer's gradients in the parameters, and returns its extra vectors."""
        return self._views[len(self.parameters) :]


class _TracedBucket(_Bucket):
    """A bucket for XLA. It makes a new buffer at each step, because there a write to a view rewrites all of it."""

    def __init__(self, parameters: list[nn.Parameter], extra: Sequence[int], like: torch.Tensor) -> None:
        self.parameters, self.waiting = parameters, len(parameters)
        self._lengths = [*(parameter.numel() for parameter in parameters), *extra]

    def pack(self, extra: Sequence[torch.Tensor] = ()) -> None:
        parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in self.parameters]
        self.flat = torch.cat([part.reshape(-1) for part in (*parts, *extra)])

    def unpack(self) -> list[torch.Tensor]:
        parts = self.flat.split(self._lengths)
        for parameter, part in zip(self.parameters, parts, strict=False):
            parameter.grad = part.view(parameter.shape).clone()
        return list(parts[len(self.parameters) :])


class BucketedSync:
    """A `GradientSync` that packs gradients into buckets, and sends each as soon as backward has filled it.

    They always go in the same order, whichever parameters a replica happened to use. The last one also carries the
    caller's totals, and counts the ranks that used each parameter.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], collective: Collective, device: Device) -> None:
        self._collective, self._device, self._dtype = collective, device, accumulation_dtype(parameters)
        self._buckets = self._make_buckets(parameters) if collective.size > 1 else []
        self._bucket_of = {id(each): bucket for bucket in self._buckets[:-1] for each in bucket.parameters}
        hooked = [] if device.lazy else [each for each in parameters if id(each) in self._bucket_of]
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._on_gradient) for parameter in hooked]
        self._sent: list[Wait] = []
        self._used: list[bool] = []  # by this rank, for each parameter that has been packed in this step
        self._sending = False

    def backward(self, loss: torch.Tensor, scale: torch.Tensor, *, last: bool) -> None:
        """Runs backward. During the `last` micro-batch, full buckets are sent while it goes on."""
        self._sending = last
        if loss.requires_grad:
            loss.backward(scale)
        self._sending = False

    def wait(self, totals: Vector) -> Vector:
        """Sends the remaining buckets, waits for all of them, and puts the sums in `.grad`."""
        if not self._buckets:
            return totals
        while len(self._sent) < len(self._buckets) - 1:
            self._send_next()
        last = self._buckets[-1]
        used = (*self._used, *(each.grad is not None for each in last.parameters))
        last.pack([torch.as_tensor(totals, dtype=self._dtype), self._device.constant(used, self._dtype)])
        self._collective.allreduce(last.flat)
        for wait in self._sent:
            wait()
        self._sent, self._used = [], []
        for bucket in self._buckets:
            extra, bucket.waiting = bucket.unpack(), len(bucket.parameters)
        sums, users = extra
        if not all(used):  # reading the counts waits for the device, so as in DDP only a rank that has to does it
            parameters = (each for bucket in self._buckets for each in bucket.parameters)
            for parameter, count in zip(parameters, users.tolist(), strict=True):
                if not count:  # a zero in place of None would let momentum and weight decay move the parameter
                    parameter.grad = None
        return sums.tolist() if self._device.is_host else sums.clone()

    def close(self) -> None:
        """Removes the hooks, and lets go of any allreduce that an error left in progress."""
        for hook in self._hooks:
            hook.remove()
        self._sent = []

    def _make_buckets(self, parameters: Sequence[nn.Parameter]) -> list[_Bucket]:
        kind, groups = _TracedBucket if self._device.lazy else _Bucket, group_into_buckets(parameters, self._device)
        extras = [*([()] * (len(groups) - 1)), (TOTALS, len(parameters))]
        return [
            kind(group, extra, like=torch.empty(0, dtype=dtype, device=self._device.target))
            for (dtype, group), extra in zip(groups, extras, strict=True)
        ]

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        """Counts a gradient that backward has finished, and sends any buckets that are now due."""
        if not self._sending:
            return
        bucket = self._bucket_of[id(parameter)]
        if bucket in self._buckets[: len(self._sent)]:
            raise InputError(
                "Workload: a parameter got a second gradient after its first was sent. "
                "Pass use_reentrant=False to torch.utils.checkpoint."
            )
        bucket.waiting -= 1
        while len(self._sent) < len(self._buckets) - 1 and self._buckets[len(self._sent)].waiting <= 0:
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        self._used += [each.grad is not None for each in bucket.parameters]
        bucket.pack()
        self._sent.append(self._collective.start_allreduce(bucket.flat))


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient
