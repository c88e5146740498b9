"""Predicts from a sweep: it chooses a batch size for each device count, and models the step there."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence

from raydp.analysis.configurations import Configuration, same_but_for_layout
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
from raydp.core.equivalence import DRAWS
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
        predictions=[predictor.prediction(settings, error) for settings in chosen],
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
        self._alike = [each for each in findings.configurations if each.point in self._points and record]
        if record and not (scenario.chooses_batch or scenario.batch_per_device):
            self._alike = [each for each in self._alike if record in each.trials]
        elif record:
            self._alike = [each for each in self._alike if _model(each.settings) == _model(record.trial.settings)]
        self._trained = {each.point.ran_with.global_batch for each in self._alike if each.point}
        trials = (trial for each in findings.configurations if each.point in self._points for trial in each.trials)
        self._devices_matter = any(not DRAWS.issuperset(trial.causes) for trial in trials)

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
            if (samples := self._samples(each)[0])
        ]
        if seconds:
            return timed[min(seconds)[1]]
        return next(each for each in options if each.global_batch >= own)

    def _trainings(self, devices: int) -> list[Configuration]:
        """Returns the configurations that tell what the target takes on that many devices."""
        return [each for each in self._alike if each.settings.devices == devices or not self._devices_matter]

    def _samples(self, settings: Settings) -> tuple[float | None, float]:
        """Returns the samples to the target at a batch size that reached it, or near several that did.

        With them comes the factor by which a fitted figure may be off.
        """
        curve, batch = batch_curve(self._trainings(settings.devices)), settings.global_batch
        if batch in curve.needed or batch in curve.missed or len(curve.needed) < 2:
            return curve.needed.get(batch), 1.0
        if not min(curve.needed) / REACH <= batch <= max(curve.needed) * REACH:
            return None, 1.0
        return curve.samples(batch), curve.samples(batch, deviations=1.64) / curve.samples(batch)

    def _best_lr(self, settings: Settings) -> float | None:
        """Returns the learning rate with which that batch size reached the target soonest, or else scored the best."""
        there = (each for each in self._trainings(settings.devices) if each.ranked)
        there = (each for each in there if each.typical.ran_with.global_batch == settings.global_batch)

        def order(each: Configuration) -> tuple[float, ...]:
            return -each.success_rate, statistics.fmean(each.training.samples or [0]), -each.training.quality

        best = min(there, key=order, default=None)
        return best.typical.ran_with.effective_lr if best else None

    def _throughput(self, settings: Settings) -> Bounds:
        """Returns the samples per second, from the timing of that very layout if there is one."""
        layout = settings.devices, settings.global_batch
        own = [point for point in self._points if (point.devices, point.ran_with.global_batch) == layout]
        usable = any(point.step_ms or point.devices == 1 for point in own)
        return StepModel(settings, own if usable else self._points, self._scenario).throughput(settings.devices)

    def prediction(self, settings: Settings, error: float) -> Prediction:
        """Returns the prediction. At a count that did not run, its range spans the checks' logarithmic `error`."""
        base, devices, most = self._base, settings.devices, max(point.devices for point in self._points)
        low, expected, high = self._throughput(settings)
        if all(point.devices != devices for point in self._points):
            low, high = min(low, expected / math.exp(error)), max(high, expected * math.exp(error))
        if self._network_is_unknown and may_leave_a_node(most, devices, self._scenario.devices_per_node):
            low = min(low, max(point.samples_per_sec for point in self._points) / 2)
        target, spread = self._samples(settings)
        return Prediction(
            devices,
            (low, expected, high),
            baseline=base.samples_per_sec / base.devices,
            price=self._price,
            epoch=base.epoch_samples,
            target=target,
            target_spread=spread,
            lr=self._best_lr(settings),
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
        spreads = [spread for samples, spread in map(self._samples, chosen) if samples]
        if self._devices_matter:
            yield "The device count changes this training, so only a count that was trained on has an lr and a time."
        if 1 in spreads:
            yield "At a batch size that reached the target, that takes as many samples as it did in the sweep."
        if max(spreads, default=1) > 1:
            yield "At other batch sizes, the steps to the target are fitted as S_min + E_min / batch."
        per_node = self._scenario.devices_per_node
        if self._network_is_unknown and any(may_leave_a_node(most, each.devices, per_node) for each in chosen):
            yield "That many devices may span nodes, which this sweep did not, so the range is wide."


def _model(settings: Settings) -> str:
    """Returns a key that is equal for the trainings that differ only in batch size, learning rate, seed and layout."""
    return same_but_for_layout(dataclasses.replace(settings, batch_size=None, batch_per_device=None, lr=1))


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
