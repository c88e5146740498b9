"""Predicts throughput, efficiency and cost at device counts that did not run, from a sweep or from throughputs."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from raydp.analysis.findings import Findings
from raydp.analysis.scaling import Curve, ScalingPoint
from raydp.analysis.step_model import Bounds, Scenario, StepModel, global_batch_on, local_batch_on
from raydp.analysis.target import dollars
from raydp.core.errors import InputError
from raydp.core.identity import speed_key
from raydp.core.messages import counted
from raydp.core.records import TrialRecord

MIN_ERROR = 0.02  # for each doubling of the device count beyond what was measured


class Prediction:
    """Derives the efficiency, the times and the costs at one device count from its predicted throughput.

    `baseline` is the throughput of one device at the smallest count that ran. `epoch` and `target` are the numbers of
    samples in an epoch and on the way to the target, where those are known.
    """

    def __init__(
        self,
        devices: int,
        rate: Bounds,
        *,
        baseline: float,
        price: float | None,
        epoch: int | None = None,
        target: float | None = None,
    ) -> None:
        low, expected, high = rate
        self.devices, self.samples_per_sec, self.interval = devices, expected, (low, high)
        self.scaling_efficiency = expected / devices / baseline
        self.cost_per_million_samples = dollars(1e6 / expected * devices, price) if price else None
        self.sec_per_epoch = epoch / expected if epoch else None
        self.time_to_target = target / expected if target else None
        self.cost_to_target = dollars(target / expected * devices, price) if target and price else None


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """Holds a measured throughput, and what the model predicts for it when that measurement is left out."""

    devices: int
    measured: float
    predicted: float

    @property
    def error(self) -> float:
        """The relative error of the prediction."""
        return self.predicted / self.measured - 1


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """Holds the predictions, with the checks and the assumptions that say how far to trust them."""

    predictions: list[Prediction]
    baseline_devices: int
    held_out: list[HeldOut]
    assumptions: list[str]


def from_sweep(findings: Findings, record: TrialRecord | None, scenario: Scenario) -> Forecast:
    """Returns the forecast for the configuration of `record`, or else for the sweep's fastest one."""
    if record and record.trial.key not in findings.points:
        raise InputError(f"{record.trial.name} has no timing to predict from.")
    if not (curve := _reliable(findings.curve_of(record))):
        raise InputError("This sweep has no timing to predict from, or only ones on shared devices.")
    base, settings = curve[0], curve[0].ran_with
    if not base.gradient_bytes:
        raise InputError("This sweep did not record the size of its gradients, so its allreduce cannot be predicted.")
    points = [point for other in findings.curves for point in _reliable(other) if _model_key(point) == _model_key(base)]
    model = StepModel(settings, points, scenario)
    if not model.batches:
        raise InputError("A step on XLA has no parts, so its compute time is known only from a trial on one device.")

    needed = next((each.training.samples for each in findings.configurations if record in each.records), [])
    # Under weak scaling the batch grows, and so do the samples that the target takes.
    target = statistics.fmean(needed) if needed and not settings.batch_per_device else None
    baseline, epoch = base.samples_per_sec / base.devices, base.measured[0].epoch_samples
    predictions, price, per_node = [], scenario.price or findings.info.price, scenario.devices_per_node
    for devices in scenario.counts:
        if not model.can_predict(devices):
            problem = "This sweep ran on one device, or its other timings are unreliable, so it shows no network."
            raise InputError(f"{problem} Give --network or --bandwidth.")
        if math.ceil(global_batch_on(settings, devices) / (settings.micro_batch or 1)) < devices:
            cut = f" in micro-batches of {settings.micro_batch}" if settings.micro_batch else ""
            raise InputError(f"--devices: a batch of {settings.global_batch}{cut} is too small for {devices} devices.")
        if per_node and devices > per_node and not scenario.network and all(point.nodes == 1 for point in points):
            raise InputError(f"{devices} devices span nodes, and this sweep ran on one. Give --network or --bandwidth.")
        closest = model
        if any(point.devices == devices and (point.step_ms or devices == 1) for point in curve):
            closest = StepModel(settings, [point for point in points if point.devices == devices], scenario)
        rate = closest.throughput(devices)
        predictions.append(Prediction(devices, rate, baseline=baseline, price=price, epoch=epoch, target=target))

    held_out = []
    for point in curve[1:]:
        without = StepModel(settings, [each for each in points if each.devices != point.devices], scenario)
        if without.can_predict(point.devices):
            _, predicted, _ = without.throughput(point.devices)
            held_out.append(HeldOut(devices=point.devices, measured=point.samples_per_sec, predicted=predicted))
    assumptions = list(_assumptions(base, model, scenario))
    if scenario.network and held_out:
        assumptions.append("The errors on measured points mean something only if the sweep ran on that network.")
    if target:
        assumptions.append("The target takes as many samples as it did in the sweep, with the seeds that reached it.")
    return Forecast(predictions=predictions, baseline_devices=base.devices, held_out=held_out, assumptions=assumptions)


def _reliable(curve: Curve) -> list[ScalingPoint]:
    """Returns the points that ran on separate devices. Contended ones count only where there are no others."""
    real = [point for point in curve if "simulated" not in point.measured[0].caveats]
    return [point for point in real if not point.contended] or real


def _model_key(point: ScalingPoint) -> object:
    """Returns a key that is equal for timings of the same model under the same conditions, at any batch size."""
    key = speed_key(point.settings, ignoring=("batch_size", "batch_per_device", "devices_per_node"))
    return key, point.measured[0].hardware, point.measured[0].ranks[0].threads, point.contended


def _assumptions(base: ScalingPoint, model: StepModel, scenario: Scenario) -> Iterator[str]:
    """Yields what a prediction from a sweep takes for granted, as sentences."""
    settings, network, per_node = base.ran_with, scenario.network, scenario.devices_per_node
    kind = "per-device" if settings.batch_per_device else "global"
    batch = settings.batch_per_device or settings.global_batch
    yield (
        f"The devices are {base.measured[0].hardware[0]}, are not shared, and load data as fast as in the sweep. The "
        f"{kind} batch is {batch}, and the gradients are {base.gradient_bytes / 1e6:.3g} MB."
    )
    yield f"The compute time was measured at a per-device batch of {', '.join(map(str, model.batches))}."
    wanted = sorted({local_batch_on(settings, count) for count in scenario.counts})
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


def from_throughputs(rates: Mapping[int, float], scenario: Scenario) -> Forecast:
    """Returns the forecast from `rates`, which has the samples per second at two or more device counts.

    The range widens with the error on held-out points, with each doubling beyond the measured counts, and with the
    efficiency that the fit loses out there.
    """
    fewest, most, per_node = min(rates), max(rates), scenario.devices_per_node
    held_out = []
    for devices in sorted(rates)[1:] if len(rates) > 2 else ():
        predicted = _extrapolate({count: rates[count] for count in rates if count != devices}, devices, per_node)
        held_out.append(HeldOut(devices=devices, measured=rates[devices], predicted=predicted))
    error = max([MIN_ERROR, *(abs(each.error) for each in held_out)]) if held_out else 5 * MIN_ERROR
    on_unknown_network = [count for count in scenario.counts if per_node and most <= per_node < count]
    predictions, baseline = [], rates[fewest] / fewest
    for devices in scenario.counts:
        rate = _extrapolate(rates, devices, per_node)
        lost = abs(math.log(_extrapolate(rates, most, per_node) / most * devices / rate)) if devices > most else 0
        doublings = max(1, math.log2(devices / most), math.log2(fewest / devices))
        low, high = rate / math.exp(lost + error * doublings), rate * math.exp(lost + error)
        high = min(high, max(rate, rates[most] * devices / most) * (1 + MIN_ERROR)) if devices > most else high
        low = min(low, rates[most] / 2) if devices in on_unknown_network else low
        predictions.append(Prediction(devices, (low, rate, high), baseline=baseline, price=scenario.price))
    further = f"each further node of {per_node}" if per_node and most > per_node else "each further device"
    ring = "plus a multiple of the ring's (n−1)/n, " if len(rates) > 2 else ""
    assumptions = [f"A sample's device time is a constant, {ring}plus an equal amount for {further}."]
    assumptions.append("All throughputs are of one model, hardware and way of setting the batch.")
    if on_unknown_network:
        assumptions.append("No throughput is from more than one node, so the network is unknown and the range is wide.")
    return Forecast(predictions=predictions, baseline_devices=fewest, held_out=held_out, assumptions=assumptions)


def _extrapolate(rates: Mapping[int, float], devices: int, per_node: int | None) -> float:
    """Returns the throughput on `devices`, from a non-negative least-squares fit of a sample's device time.

    The terms are a constant, the number of further nodes or devices, and the ring's (n−1)/n if there are enough
    rates. Each equation is divided by its measured time, so that the fit minimises relative errors.
    """
    unit = per_node if per_node and max(rates) > per_node else 1

    def terms(count: int) -> np.ndarray:
        return np.array([1, math.ceil(count / unit) - 1, 1 - 1 / count])[: len(rates)]

    weights, _ = nnls([terms(count) * rate / count for count, rate in rates.items()], np.ones(len(rates)))
    return float(devices / (weights @ terms(devices)))
