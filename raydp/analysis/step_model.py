"""Models a training step on any number of devices.

A step is the compute for the per-device batch, which is interpolated between measurements, plus the exposed allreduce,
which is the part that the backward pass does not hide.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import bisect

from raydp.analysis.network import Network
from raydp.analysis.scaling import ScalingPoint
from raydp.core.identity import speed_key
from raydp.core.settings import Settings

MIN_NOISE = 0.05  # the least relative difference to expect between two runs of one timing
USUAL_NODES = (4, 8)  # the devices that a node is likely to have, where nothing says
Bounds = tuple[float, float, float]  # the lowest, the expected and the highest value


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Says which device counts to predict, and what is known of the cluster that they would run on."""

    counts: Sequence[int]
    network: Network | None = None  # None stands for the network that the measurements ran on
    devices_per_node: int | None = None
    price: float | None = None  # in dollars per device-hour
    batch_per_device: int | None = None
    chooses_batch: bool = False  # for each device count, in place of keeping that of the configuration


def may_leave_a_node(most: int, devices: int, per_node: int | None) -> bool:
    """Returns whether `devices` may span nodes where `most` devices, the largest count that ran, did not."""
    return any(most <= node < devices for node in ([per_node] if per_node else USUAL_NODES))


def global_batch_on(settings: Settings, devices: int) -> int:
    """Returns the global batch that `settings` would have on that many devices."""
    return settings.batch_per_device * devices if settings.batch_per_device else settings.global_batch


def local_batch_on(settings: Settings, devices: int) -> int:
    """Returns the largest per-device batch on that many devices, each of which takes whole micro-batches."""
    batch, micro_batch = global_batch_on(settings, devices), settings.micro_batch or 1
    return min(batch, math.ceil(math.ceil(batch / micro_batch) / devices) * micro_batch)


def same_but_for_batch(point: ScalingPoint) -> object:
    """Returns a key that is equal for timings of the same model on the same hardware, at any batch size."""
    key = speed_key(point.settings, ignoring=("batch_size", "batch_per_device", "devices_per_node"))
    return key, point.measured[0].hardware


class MeasuredStep:
    """Splits the step of a scaling point into the seconds of compute and of exposed allreduce."""

    def __init__(self, point: ScalingPoint) -> None:
        seconds, speed = point.ran_with.global_batch / point.samples_per_sec, point.measured[0].speed
        fractions = {part: ms / sum(point.step_ms.values()) for part, ms in point.step_ms.items()}
        exposed = fractions.get("allreduce", 0) if point.devices > 1 else 0
        self.point, self.batch = point, local_batch_on(point.ran_with, point.devices)
        self.compute, self.allreduce = seconds * (1 - exposed), seconds * exposed
        self.backward_fraction = fractions.get("backward", 0) / (1 - exposed)  # of `compute`, as is the next
        self.optimizer_fraction = fractions.get("optimizer", 0) / (1 - exposed)
        self.buckets = (speed and speed.buckets) or ((point.gradient_bytes, 1.0),)


class StepModel:
    """Predicts the throughput of `settings` from timings of the same model and hardware, at any batch size.

    Of several timings with one per-device batch, it uses the one on the most devices, which includes the most
    contention between them. On CPUs the allreduce does not overlap the backward pass, as both need the same cores.
    """

    def __init__(self, settings: Settings, points: Sequence[ScalingPoint], scenario: Scenario) -> None:
        self._settings, self._network, self._per_node = settings, scenario.network, scenario.devices_per_node
        self.overlaps = settings.accelerator != "cpu"
        points = sorted(points, key=lambda point: point.devices)
        steps = [MeasuredStep(point) for point in points if point.step_ms or point.devices == 1]
        by_batch = {step.batch: step for step in steps}
        self.batches = sorted(by_batch)  # the per-device batches that were measured
        self._steps = [by_batch[batch] for batch in self.batches]
        self._parallel_steps = [step for step in steps if step.point.devices > 1]
        spreads = (2 * math.sqrt(step.point.timing.variance or 0) for step in self._steps)
        gaps = (math.expm1(abs(math.log(step.compute / by_batch[step.batch].compute))) for step in steps)
        self._noise = max([MIN_NOISE, *spreads, *gaps])

    def can_predict(self, devices: int) -> bool:
        """Returns whether the compute is known, and for several devices the network as well."""
        return bool(self.batches and (devices == 1 or self._network or self._parallel_steps))

    def throughput(self, devices: int) -> Bounds:
        """Returns the lowest, the expected and the highest samples per second on that many devices."""
        batch, samples = local_batch_on(self._settings, devices), global_batch_on(self._settings, devices)
        compute = self._compute(batch)
        nearest = min(self._steps, key=lambda step: abs(math.log(step.batch / batch)))
        exposed = self._exposed(devices, nearest, self._last_backward(nearest, compute[1], batch))
        shortest, expected, longest = np.add(compute, exposed).tolist()
        return samples / longest / (1 + self._noise), samples / expected, samples / shortest * (1 + self._noise)

    def measured_allreduce(self, inside_a_node: bool) -> MeasuredStep | None:
        """Returns the step on the most devices. Its allreduce stands for the network where none is given or crossed."""
        steps = [step for step in self._parallel_steps if not inside_a_node or step.point.nodes == 1]
        return steps[-1] if steps else None

    def _compute(self, batch: int) -> Bounds:
        """Returns the seconds of compute for a per-device batch.

        Beyond the measured batches, one bound is proportional to the batch. The other is constant, as a large device
        may take just as long for a smaller batch.
        """
        first, last = self._steps[0], self._steps[-1]
        if batch > last.batch:
            expected = last.compute * (last.optimizer_fraction + (1 - last.optimizer_fraction) * batch / last.batch)
            return last.compute, expected, last.compute * batch / last.batch
        if batch >= first.batch:
            return (float(np.interp(batch, self.batches, [step.compute for step in self._steps])),) * 3
        fixed = first.compute * first.optimizer_fraction
        if len(self._steps) > 1:
            slope = (self._steps[1].compute - first.compute) / (self.batches[1] - first.batch)
            fixed = min(max(fixed, first.compute - slope * first.batch), first.compute)
        return first.compute * batch / first.batch, fixed + (first.compute - fixed) * batch / first.batch, first.compute

    def _exposed(self, devices: int, nearest: MeasuredStep, backward: float) -> Bounds:
        """Returns the seconds of exposed allreduce.

        They come from a measured allreduce if the devices fit in one node or no network is given, and otherwise from
        that network. A measured time is carried to other counts as if it were bandwidth, or at worst all latency.
        """
        if devices == 1:
            return 0, 0, 0
        inside = bool(self._per_node and devices <= self._per_node)
        if (inside or not self._network) and (step := self.measured_allreduce(inside)):
            expected = self._implied_network(step).exposed(nearest.buckets, backward, devices, ring=True)
            as_latency = step.allreduce * (devices - 1) / (step.point.devices - 1)
            return min(step.allreduce, expected), expected, max(as_latency, expected)
        if not self._network:  # the devices fit in one node, but every measured allreduce spanned several
            return 0, self._parallel_steps[-1].allreduce, self._parallel_steps[-1].allreduce
        hidden, ring = backward if self.overlaps else 0, self._settings.collective != "nccl"
        best = self._network.exposed(nearest.buckets, backward, devices, ring=False)
        expected = self._network.exposed(nearest.buckets, hidden, devices, ring)
        worst = self._network.exposed(nearest.buckets, 0, devices, ring=True)
        return (0, 0, worst) if inside else (min(best, expected), expected, max(worst, expected))

    def _implied_network(self, step: MeasuredStep) -> Network:
        """Returns the slowest network without latency on which `step` would expose no more than it did.

        The search is over the time to send all gradients. That is at least zero, and less than two whole steps.
        """
        backward, size = self._last_backward(step, step.compute, step.batch), sum(size for size, _ in step.buckets)

        def network(seconds: float) -> Network:
            return Network(ranks=2, latency=0, sizes=(0, size), transfers=(0, seconds))

        def too_slow(seconds: float) -> int:  # gives only a sign, as the exposed time is flat where it is zero
            exposed = network(seconds).exposed(step.buckets, backward, step.point.devices, ring=True)
            return 1 if seconds and exposed > step.allreduce else -1

        return network(bisect(too_slow, 0, 2 * (step.compute + step.allreduce), xtol=1e-15))

    def _last_backward(self, step: MeasuredStep, compute: float, batch: int) -> float:
        """Returns the seconds of the last micro-batch's backward pass, which alone can hide the allreduce."""
        return compute * step.backward_fraction / math.ceil(batch / (self._settings.micro_batch or batch))
