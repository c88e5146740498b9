"""Predicts from a sweep: it chooses a batch size for each device count, and models the step there."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence

from raydp.analysis.critical_batch import REACH, batch_curve
from raydp.analysis.findings import Findings
from raydp.analysis.prediction import Forecast, HeldOut, Prediction
from raydp.analysis.scaling import Curve, ScalingPoint
from raydp.analysis.step_model import (
    Bounds,
    Scenario,
    StepModel,
    local_batch_on,
    may_leave_a_node,
    same_but_for_batch,
)
from raydp.core.errors import InputError
from raydp.core.messages import counted
from raydp.core.records import TrialRecord
from raydp.core.settings import Settings


def from_sweep(findings: Findings, record: TrialRecord | None, scenario: Scenario) -> Forecast:
    """Returns the forecast for the model of `record`, or else for that of the sweep's fastest configuration."""
    if record and record.trial.key not in findings.points:
        raise InputError(f"{record.trial.name} has no timing to predict from.")
    if not (curve := _reliable(findings.curve_of(record))):
        raise InputError("This sweep has no timing to predict from, or only ones on shared devices.")
    if not curve[0].gradient_bytes:
        raise InputError("This sweep did not record the size of its gradients, so its allreduce cannot be predicted.")
    predictor = _Predictor(findings, record, curve[0], scenario)
    if not predictor.model.batches:
        raise InputError("A step on XLA has no parts, so its compute time is known only from a trial on one device.")
    held_out = list(predictor.held_out(curve[1:]))
    chosen = [predictor.settings_on(devices) for devices in scenario.counts]
    error = max((abs(math.log1p(each.error)) for each in held_out), default=0.0)
    assumptions = [*_assumptions(curve[0], predictor.model, scenario, chosen), *predictor.on_batches(chosen)]
    if scenario.network and held_out:
        assumptions.append("The errors on measured points mean something only if the sweep ran on that network.")
    return Forecast(
        predictions=[predictor.prediction(settings, 0.0 if scenario.network else error) for settings in chosen],
        baseline_devices=curve[0].devices,
        held_out=held_out,
        assumptions=assumptions,
        hardware=_hardware(curve[0]),
        price=scenario.price or findings.info.price,
    )


class _Predictor:
    """Holds the timings of one model at every batch size, and the samples that its target took at each."""

    def __init__(self, findings: Findings, record: TrialRecord | None, base: ScalingPoint, scenario: Scenario) -> None:
        self._base, self._scenario, self._price = base, scenario, scenario.price or findings.info.price
        reliable = (point for curve in findings.curves for point in _reliable(curve))
        self._points = [point for point in reliable if _model_key(point) == _model_key(base)]
        self.model = StepModel(base.ran_with, self._points, scenario)
        alike = [each for each in findings.configurations if each.point in self._points]
        self._curve, self._trained = (
            batch_curve(alike),
            {each.point.ran_with.global_batch for each in alike if each.point},
        )
        self._needed = dict(self._curve.needed)
        for each in (each for each in alike if record in each.records):
            self._needed.pop(each.typical.ran_with.global_batch, None)
            if each.training.samples:
                self._needed[each.typical.ran_with.global_batch] = statistics.fmean(each.training.samples)

    def settings_on(self, devices: int) -> Settings:
        """Returns the settings to predict for on that many devices, or raises `InputError` if nothing can be said."""
        scenario, settings = self._scenario, dataclasses.replace(self._base.ran_with, devices=devices)
        if not self.model.can_predict(devices):
            problem = "This sweep ran on one device, or its other timings are unreliable, so it shows no network."
            raise InputError(f"{problem} Give --network or --bandwidth.")
        per_node = scenario.devices_per_node
        if per_node and devices > per_node and self._network_is_unknown:
            raise InputError(f"{devices} devices span nodes, and this sweep ran on one. Give --network or --bandwidth.")
        if scenario.batch_per_device:
            settings = dataclasses.replace(settings, batch_size=None, batch_per_device=scenario.batch_per_device)
        elif scenario.chooses_batch and not settings.batch_per_device:
            settings = self._with_best_batch(settings)
        if math.ceil(settings.global_batch / (settings.micro_batch or 1)) < devices:
            cut = f" in micro-batches of {settings.micro_batch}" if settings.micro_batch else ""
            raise InputError(f"--devices: a batch of {settings.global_batch}{cut} is too small for {devices} devices.")
        if settings.global_batch > max(self._base.epoch_samples or math.inf, self._base.ran_with.global_batch):
            size = f"a batch of {settings.global_batch:,}, and the data has {self._base.epoch_samples:,} samples"
            raise InputError(f"--devices: {devices} devices would have {size}. Give a smaller --batch-per-device.")
        return settings

    @property
    def _network_is_unknown(self) -> bool:
        return not self._scenario.network and all(point.nodes == 1 for point in self._points)

    def _with_best_batch(self, settings: Settings) -> Settings:
        """Returns the settings with the batch that reaches the target soonest, or else with the nearest to their own.

        Each device gets at least as many samples as one that was timed, since nothing tells how it does with fewer.
        """
        own, least = settings.global_batch, self.model.batches[0] * settings.devices
        batches = {*self._trained, *(own * 2**power for power in range(21))}
        options = [dataclasses.replace(settings, batch_size=batch) for batch in sorted(batches) if batch >= least]
        timed = [each for each in options if each.local_batch <= self.model.batches[-1] or each.global_batch == own]
        seconds = [
            (samples / self._throughput(each)[1], index)
            for index, each in enumerate(timed)
            if (samples := self._samples(each.global_batch))
        ]
        if seconds:
            return timed[min(seconds)[1]]
        return next(each for each in options if each.global_batch >= own)

    def _samples(self, batch: int) -> float | None:
        """Returns the samples to the target at a batch size that reached it, or near several that did."""
        needed = self._curve.needed
        if batch in self._needed or batch in self._trained or len(needed) < 2:
            return self._needed.get(batch)
        return self._curve.samples(batch) if min(needed) / REACH <= batch <= max(needed) * REACH else None

    def _throughput(self, settings: Settings) -> Bounds:
        """Returns the samples per second, from the timings on that very device count if one has that batch."""
        points = [point for point in self._points if point.devices == settings.devices]
        ran = (point for point in points if point.ran_with.global_batch == settings.global_batch)
        if not any(point.step_ms or point.devices == 1 for point in ran):
            points = self._points
        return StepModel(settings, points, self._scenario).throughput(settings.devices)

    def prediction(self, settings: Settings, error: float) -> Prediction:
        """Returns the prediction. At a count that did not run, its range spans the checks' logarithmic `error`."""
        base, devices, most = self._base, settings.devices, max(point.devices for point in self._points)
        low, expected, high = self._throughput(settings)
        if all(point.devices != devices for point in self._points):
            low, high = min(low, expected / math.exp(error)), max(high, expected * math.exp(error))
        if self._network_is_unknown and may_leave_a_node(most, devices, self._scenario.devices_per_node):
            low = min(low, max(point.samples_per_sec for point in self._points) / 2)
        return Prediction(
            devices,
            (low, expected, high),
            baseline=base.samples_per_sec / base.devices,
            price=self._price,
            epoch=base.epoch_samples,
            target=self._samples(settings.global_batch),
            batch_size=settings.global_batch,
        )

    def held_out(self, measured: Sequence[ScalingPoint]) -> Iterator[HeldOut]:
        """Yields each of those points with what the timings on other device counts predict for it."""
        for point in measured:
            others = [each for each in self._points if each.devices != point.devices]
            if (without := StepModel(self._base.ran_with, others, self._scenario)).can_predict(point.devices):
                _, predicted, _ = without.throughput(point.devices)
                yield HeldOut(devices=point.devices, measured=point.samples_per_sec, predicted=predicted)

    def on_batches(self, chosen: Sequence[Settings]) -> Iterator[str]:
        """Yields what the chosen batch sizes and device counts take for granted."""
        batches, most = sorted({each.global_batch for each in chosen}), max(point.devices for point in self._points)
        if size := chosen[0].batch_per_device:
            yield f"The per-device batch is {size}, so the global batch grows with the devices."
        if untrained := [str(batch) for batch in batches if batch not in self._trained]:
            yield f"No trial trained with a batch of {', '.join(untrained)}, so its score and its best lr are unknown."
        if any(batch in self._needed for batch in batches):
            yield "The target takes as many samples as it did in the sweep, with the seeds that reached it."
        if any(batch not in self._trained and self._samples(batch) for batch in batches):
            yield "At other batch sizes, the steps to the target are fitted as S_min + E_min / batch."
        per_node = self._scenario.devices_per_node
        if self._network_is_unknown and any(may_leave_a_node(most, each.devices, per_node) for each in chosen):
            yield "That many devices may span nodes, which this sweep did not, so the range is wide."


def _hardware(point: ScalingPoint) -> str:
    """Returns what one device of the sweep is."""
    name, threads = point.measured[0].hardware[0], point.measured[0].ranks[0].threads
    return f"{counted(threads, 'CPU core')} ({name})" if point.settings.accelerator == "cpu" else f"one {name}"


def _reliable(curve: Curve) -> list[ScalingPoint]:
    """Returns the points that ran on separate devices. Contended ones count only where there are no others."""
    real = [point for point in curve if "simulated" not in point.measured[0].caveats]
    return [point for point in real if not point.contended] or real


def _model_key(point: ScalingPoint) -> object:
    """Returns a key that is equal for timings of the same model under the same conditions, at any batch size."""
    return same_but_for_batch(point), point.measured[0].ranks[0].threads, point.contended


def _assumptions(base: ScalingPoint, model: StepModel, scenario: Scenario, chosen: Sequence[Settings]) -> Iterator[str]:
    """Yields what a prediction from a sweep takes for granted, as sentences."""
    network, per_node = scenario.network, scenario.devices_per_node
    if base.settings.accelerator == "cpu":
        yield "These figures say nothing of GPUs or TPUs. For those, sweep on one of them."
    yield (
        "The devices are not shared, and load data as fast as in the sweep. The gradients are "
        f"{base.gradient_bytes / 1e6:.3g} MB."
    )
    yield f"The compute time was measured at a per-device batch of {', '.join(map(str, model.batches))}."
    wanted = sorted({local_batch_on(each, each.devices) for each in chosen})
    if outside := [str(size) for size in wanted if not model.batches[0] <= size <= model.batches[-1]]:
        yield (
            f"At a per-device batch of {', '.join(outside)} it is extrapolated, which makes the range wide. "
            f"To measure it, add devices=1 batch_size={','.join(outside)} to the sweep."
        )
    if base.contended:
        yield "The timings are contended: other work ran on the same node."
    if network and per_node:
        inside = model.measured_allreduce(inside_a_node=True)
        how = f"is as measured on {inside.point.devices} devices" if inside else "is taken to cost nothing"
        yield f"Inside a node of {per_node}, the allreduce {how}. Beyond that, the network sets its speed."
    if network:
        if model.overlaps:
            yield "Sending gradients overlaps with the backward pass at no cost, except at the low end of the range."
        else:
            yield "On CPUs, sending gradients overlaps with the backward pass only at the high end of the range."
        yield f"From {network.ranks} ranks to n, the transfer time grows as a ring's 2(n−1)/n does, with no congestion."
    elif step := model.measured_allreduce(inside_a_node=False):
        yield (
            f"The network is as good as in the sweep, where {step.point.devices} devices ran on "
            f"{counted(step.point.nodes, 'node')}. For devices on another network, give --network or --bandwidth."
        )
