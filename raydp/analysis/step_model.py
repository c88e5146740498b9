"""A step on any number of devices: measured compute at each device's share, and the allreduce left exposed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydp.analysis.network import Network
from raydp.analysis.scaling import ScalingPoint
from raydp.core.events import Bucket
from raydp.core.settings import Settings

MIN_NOISE = 0.05  # between runs of one timing
Span = tuple[float, float, float]  # the least, the expected and the most


def busiest_share(settings: Settings, devices: int) -> int:
    batch = batch_on(settings, devices)
    piece = settings.micro_batch or 1
    return min(batch, math.ceil(math.ceil(batch / piece) / devices) * piece)


def batch_on(settings: Settings, devices: int) -> int:
    return settings.batch_per_device * devices if settings.batch_per_device else settings.global_batch


def nodes(point: ScalingPoint) -> int:
    return len({seat.node_id for seat in point.measured[0].ranks})


@dataclass(frozen=True)
class _Step:
    """A measured one, in seconds."""

    point: ScalingPoint
    share: int
    compute: float
    allreduce: float
    backward: float  # this and the next are parts of `compute`, from 0 to 1
    optimizer: float

    @classmethod
    def of(cls, point: ScalingPoint) -> "_Step":
        parts, seconds = point.step_ms, point.settings.global_batch / point.samples_per_sec
        exposed = parts["allreduce"] / sum(parts.values()) if parts and point.devices > 1 else 0
        backward, optimizer = (
            parts[name] / sum(parts.values()) / (1 - exposed) if parts else 0 for name in ("backward", "optimizer")
        )
        share = busiest_share(point.settings, point.devices)
        return cls(point, share, seconds * (1 - exposed), seconds * exposed, backward, optimizer)


class StepModel:
    def __init__(
        self, settings: Settings, points: Sequence[ScalingPoint], network: Network | None, per_node: int | None
    ):
        """`points` are timings of the same model and hardware as `settings`, at any batch."""
        self._settings, self._network, self._per_node = settings, network, per_node
        self.overlaps = settings.accelerator != "cpu"  # there, sending is work for the cores that backward needs
        steps = sorted(
            (_Step.of(each) for each in points if each.step_ms or each.devices == 1),
            key=lambda each: each.point.devices,
        )
        # At one share, the step among the most devices has the most of their contention in it.
        self._by_share = sorted({step.share: step for step in steps}.values(), key=lambda step: step.share)
        self._exchanges = [step for step in steps if step.point.devices > 1]
        self.shares = [step.share for step in self._by_share]
        taken = {step.share: step.compute for step in self._by_share}
        spreads = (2 * math.sqrt(step.point.pooled.variance or 0) for step in self._by_share)
        gaps = (math.expm1(abs(math.log(step.compute / taken[step.share]))) for step in steps)
        self._noise = max([MIN_NOISE, *spreads, *gaps])

    def own_exchange(self, inside_a_node: bool = False) -> ScalingPoint | None:
        """The timing whose allreduce stands for the network, where none is given or none is crossed."""
        step = self._exchange(inside_a_node)
        return step.point if step else None

    def can_predict(self, devices: int) -> bool:
        return bool(self.shares and (devices == 1 or self._network or self._exchanges))

    def samples_per_sec(self, devices: int) -> Span:
        share = busiest_share(self._settings, devices)
        compute = self._compute(share)
        near = min(self._by_share, key=lambda step: abs(math.log(step.share / share)))
        exposed = self._exposed(devices, near, compute[1] * near.backward / self._pieces(share))
        least, expected, most = (
            batch_on(self._settings, devices) / sum(pair) for pair in zip(compute, exposed, strict=True)
        )
        return most / (1 + self._noise), expected, least * (1 + self._noise)

    def _compute(self, share: int) -> Span:
        first, last = self._by_share[0], self._by_share[-1]
        if share > last.share:
            expected = last.compute * (last.optimizer + (1 - last.optimizer) * share / last.share)
            return last.compute, expected, last.compute * share / last.share
        if share >= first.share:
            return (float(np.interp(share, self.shares, [step.compute for step in self._by_share])),) * 3
        # On a large device a smaller share may take just as long, so that is the bound.
        fixed = first.compute * first.optimizer
        if len(self._by_share) > 1:
            slope = (self._by_share[1].compute - first.compute) / (self.shares[1] - first.share)
            fixed = min(max(fixed, first.compute - slope * first.share), first.compute)
        return first.compute * share / first.share, fixed + (first.compute - fixed) * share / first.share, first.compute

    def _exposed(self, devices: int, near: _Step, backward: float) -> Span:
        if devices == 1:
            return 0, 0, 0
        inside = bool(self._per_node and devices <= self._per_node)
        buckets, spans = _buckets(near.point), []
        if self._network:
            ring = self._settings.collective != "nccl"
            best = self._network.exposed(buckets, backward, devices, ring=False)
            expected = self._network.exposed(buckets, backward * self.overlaps, devices, ring)
            worst = self._network.exposed(buckets, 0, devices, ring=True)
            spans.append((0, 0, worst) if inside else (min(best, expected), expected, max(worst, expected)))
        if own := self._exchange(inside_a_node=inside or self._network is not None):
            expected = self._implied(own).exposed(buckets, backward, devices, ring=True)
            as_latency = own.allreduce * (devices - 1) / (own.point.devices - 1)
            span = min(own.allreduce, expected), expected, max(as_latency, expected)
            if inside or not self._network:
                spans = [span]
        elif not spans and (own := self._exchange(inside_a_node=False)):
            spans = [(0, own.allreduce, own.allreduce)]
        return spans[0]

    def _exchange(self, inside_a_node: bool) -> _Step | None:
        return next((step for step in reversed(self._exchanges) if not inside_a_node or nodes(step.point) == 1), None)

    def _implied(self, step: _Step) -> Network:
        """The bandwidth at which this model gives the allreduce that was measured."""
        backward, slow, fast = step.compute * step.backward / self._pieces(step.share), 1.0, 1e16
        for _ in range(60):
            network = Network.stated(middle := math.sqrt(slow * fast), 0)
            too_slow = network.exposed(_buckets(step.point), backward, step.point.devices, ring=True) > step.allreduce
            slow, fast = (middle, fast) if too_slow else (slow, middle)
        return network

    def _pieces(self, share: int) -> int:
        """Only the last one's backward pass hides anything."""
        return math.ceil(share / (self._settings.micro_batch or share))


def _buckets(point: ScalingPoint) -> Sequence[Bucket]:
    record = point.measured[0]
    assert record.speed and record.started and record.started.gradient_bytes
    return record.speed.buckets or ((record.started.gradient_bytes, 1.0),)
