"""Throughput, efficiency and cost at device counts that did not run, from a sweep or from bare throughputs."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from raydp.analysis.findings import Findings
from raydp.analysis.network import Network
from raydp.analysis.scaling import Curve, ScalingPoint
from raydp.analysis.step_model import Span, StepModel, batch_on, busiest_share, nodes
from raydp.analysis.target import dollars, samples_to_target
from raydp.core.errors import InputError
from raydp.core.identity import speed_key
from raydp.core.records import TrialRecord

MIN_ERROR = 0.02  # for each doubling beyond what was measured


@dataclass(frozen=True)
class Prediction:
    devices: int
    samples_per_sec: float
    interval: tuple[float, float]  # of samples_per_sec
    scaling_efficiency: float
    cost_per_million_samples: float | None
    sec_per_epoch: float | None = None
    time_to_target: float | None = None
    cost_to_target: float | None = None


@dataclass(frozen=True)
class HeldOut:
    """A measured point, and what the model makes of it without having seen it."""

    devices: int
    measured: float
    predicted: float
    error: float


@dataclass(frozen=True)
class Forecast:
    predictions: list[Prediction]
    baseline_devices: int
    held_out: list[HeldOut]
    assumptions: list[str]


def _prediction(devices: int, span: Span, baseline: tuple[int, float], price: float | None) -> Prediction:
    low, rate, high = span
    cost = dollars(1e6 / rate * devices, price) if price else None
    return Prediction(
        devices=devices,
        samples_per_sec=rate,
        interval=(low, high),
        scaling_efficiency=rate / devices / (baseline[1] / baseline[0]),
        cost_per_million_samples=cost,
    )


def _held_out(devices: int, measured: float, predicted: float) -> HeldOut:
    return HeldOut(devices=devices, measured=measured, predicted=predicted, error=predicted / measured - 1)


def from_sweep(
    findings: Findings,
    record: TrialRecord | None,
    counts: Sequence[int],
    network: Network | None,
    per_node: int | None,
    price: float | None,
) -> Forecast:
    """For the configuration of `record`, or else for the sweep's fastest."""
    if record and record.trial.key not in findings.points:
        raise InputError(f"{record.trial.name} has no timing to predict from.")
    curve = _sound(findings.curve_of(record))
    if not curve:
        raise InputError("This sweep has no timing to predict from, or only ones on shared devices.")
    base, settings = curve[0], curve[0].settings
    if not (base.measured[0].started and base.measured[0].started.gradient_bytes):
        raise InputError("This sweep did not record the size of its gradients, so its allreduce cannot be predicted.")
    kin = [point for other in findings.curves for point in _sound(other) if _model_of(point) == _model_of(base)]
    model = StepModel(settings, kin, network, per_node)
    if not model.shares:
        raise InputError("A step on XLA has no parts, so its compute can be told only from a trial on one device.")
    predictions = []
    for devices in counts:
        if not model.can_predict(devices):
            raise InputError("This sweep ran on one device, so it shows no network. Give --network or --bandwidth.")
        if math.ceil(batch_on(settings, devices) / (settings.micro_batch or 1)) < devices:
            raise InputError(f"--devices: a batch of {settings.global_batch} has no share for each of {devices}.")
        if per_node and devices > per_node and not network and all(nodes(point) == 1 for point in kin):
            raise InputError(f"{devices} devices span nodes, and this sweep ran on one. Give --network or --bandwidth.")
        own = model
        if any(point.devices == devices and (point.step_ms or devices == 1) for point in curve):
            own = StepModel(settings, [point for point in kin if point.devices == devices], network, per_node)
        prediction = _prediction(devices, own.samples_per_sec(devices), (base.devices, base.samples_per_sec), price)
        predictions.append(_with_times(prediction, findings, record, base, price))
    held_out = []
    for point in curve[1:]:
        blind = StepModel(settings, [each for each in kin if each.devices != point.devices], network, per_node)
        if blind.can_predict(point.devices):
            held_out.append(_held_out(point.devices, point.samples_per_sec, blind.samples_per_sec(point.devices)[1]))
    assumptions = [*_assumed(base, model, counts, network, per_node, bool(held_out))]
    if any(prediction.time_to_target for prediction in predictions):
        assumptions.append("The target takes as many samples as it did in the sweep, with the seeds that reached it.")
    return Forecast(predictions=predictions, baseline_devices=base.devices, held_out=held_out, assumptions=assumptions)


def _sound(curve: Curve) -> list[ScalingPoint]:
    """Contended timings count only where there are no others."""
    real = [point for point in curve if "simulated" not in point.measured[0].caveats]
    return [point for point in real if not point.contended] or real


def _model_of(point: ScalingPoint) -> object:
    key = speed_key(point.settings, ignoring=("batch_size", "batch_per_device", "devices_per_node"))
    return key, point.measured[0].hardware, point.measured[0].ranks[0].threads, point.contended


def _with_times(
    prediction: Prediction, findings: Findings, record: TrialRecord | None, base: ScalingPoint, price: float | None
) -> Prediction:
    rate, epoch_samples = prediction.samples_per_sec, base.measured[0].epoch_samples
    epoch = epoch_samples / rate if epoch_samples else None
    groups = findings.choice.groups if findings.choice else ()
    seeds = next((group.records for group in groups if any(each is record for each in group.records)), ())
    needed = [samples for each in seeds if (samples := samples_to_target(each, findings.info.target))]
    # Under weak scaling the batch grows, and with it the samples that are needed.
    seconds = statistics.fmean(needed) / rate if needed and not base.settings.batch_per_device else None
    cost = dollars(seconds * prediction.devices, price) if seconds and price else None
    return dataclasses.replace(prediction, sec_per_epoch=epoch, time_to_target=seconds, cost_to_target=cost)


def _assumed(
    base: ScalingPoint,
    model: StepModel,
    counts: Sequence[int],
    network: Network | None,
    per_node: int | None,
    tested: bool,
) -> Iterator[str]:
    settings, record = base.settings, base.measured[0]
    assert record.started and record.started.gradient_bytes
    batch = f"{settings.batch_per_device} a device" if settings.batch_per_device else f"{settings.global_batch} in all"
    yield (
        f"The devices are {record.hardware[0]}, unshared, with data as quick as in the sweep. The batch is "
        f"{batch}, and the gradients are {record.started.gradient_bytes / 1e6:.3g} MB."
    )
    yield f"Compute was measured at {', '.join(map(str, model.shares))} samples a device."
    if outside := sorted(
        {busiest_share(settings, count) for count in counts} - {*range(model.shares[0], model.shares[-1] + 1)}
    ):
        yield (
            f"At {', '.join(map(str, outside))} it is extrapolated, which makes the range wide. "
            f"A sweep with devices=1 batch_size={','.join(map(str, outside))} beside this batch would measure it."
        )
    if base.contended:
        yield "The timings are contended: other work ran on the same node."
    inside = model.own_exchange(inside_a_node=True)
    if network and per_node:
        how = f"is as measured on {inside.devices} devices" if inside else "is taken to cost nothing"
        yield f"Inside a node of {per_node}, the allreduce {how}. Beyond that, the network sets its pace."
    if network:
        if model.overlaps:
            yield "Buckets are sent while backward runs, at no cost to it. The range's low end hides none of them."
        else:
            yield "On CPUs, sending takes its time from backward, so none is hidden. The range's high end hides it."
        yield f"The network is carried from {network.ranks} ranks to more by the ring's 2(n−1)/n, with no congestion."
    elif own := model.own_exchange():
        yield (
            f"The network is as good as in the sweep, where {own.devices} devices ran on {nodes(own)} "
            f"node{'s' * (nodes(own) > 1)}. For devices on another network, give --network or --bandwidth."
        )
    if network and tested:
        yield "The errors on measured points mean something only if the sweep ran on that network."


def from_throughputs(
    rates: Mapping[int, float], counts: Sequence[int], per_node: int | None, price: float | None
) -> Forecast:
    """`rates` has samples per second by device count, at two counts or more."""
    fewest, most = min(rates), max(rates)
    held_out = [
        _held_out(devices, rate, _extrapolate({n: rates[n] for n in rates if n != devices}, devices, per_node))
        for devices, rate in sorted(rates.items())
        if devices > fewest and len(rates) > 2
    ]
    error = max([MIN_ERROR, *(abs(each.error) for each in held_out)]) if held_out else 5 * MIN_ERROR
    unseen = bool(per_node and most <= per_node < max(counts))
    predictions = []
    for devices in counts:
        rate = _extrapolate(rates, devices, per_node)
        lost = abs(math.log(_extrapolate(rates, most, per_node) / most * devices / rate)) if devices > most else 0
        doublings = max(1, math.log2(devices / most), math.log2(fewest / devices))
        low, high = rate / math.exp(lost + error * doublings), rate * math.exp(lost + error)
        high = min(high, max(rate, rates[most] * devices / most) * (1 + MIN_ERROR)) if devices > most else high
        low = min(low, rates[most] / 2) if unseen and devices > (per_node or 0) else low
        predictions.append(_prediction(devices, (low, rate, high), (fewest, rates[fewest]), price))
    limits = f"each further node of {per_node}" if per_node and most > per_node else "each further device"
    ring = "plus a multiple of the ring's (n−1)/n, " if len(rates) > 2 else ""
    assumptions = [
        f"A sample's device time is a constant, {ring}plus an equal amount for {limits}.",
        "All figures are of one model, hardware and way of setting the batch.",
        *(["No figure is from more than one node, so the network is unknown and the range is wide."] * unseen),
    ]
    return Forecast(predictions=predictions, baseline_devices=fewest, held_out=held_out, assumptions=assumptions)


def _extrapolate(rates: Mapping[int, float], devices: int, per_node: int | None) -> float:
    from scipy.optimize import nnls

    unit = per_node if per_node and max(rates) > per_node else 1

    def terms(count: int) -> list[float]:
        every = [1, math.ceil(count / unit) - 1, 1 - 1 / count]
        return every[: len(rates)]

    # Each row is scaled by its own time, so that errors count in proportion.
    weights, _ = nnls(
        [[term * rate / count for term in terms(count)] for count, rate in rates.items()], [1] * len(rates)
    )
    return float(devices / sum(weight * term for weight, term in zip(weights, terms(devices), strict=True)))
