"""Holds predictions for device counts that did not run, and makes them from a table of throughputs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from raydp.analysis.step_model import USUAL_NODES, Bounds, Scenario
from raydp.analysis.target import dollars
from raydp.analysis.trend import Scaling, Trend

MAX_EFFICIENCY = 1.25  # above this, a mistake is likelier than a gain from caches or memory


class Prediction:
    """Derives the efficiency, the times and the costs at one device count from its predicted throughput.

    `baseline` is the throughput of one device at the smallest count that ran. `epoch` and `target` are the numbers of
    samples in an epoch and on the way to the target, where those are known. The latter may be off by the factor
    `target_spread`, if it is fitted.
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
        target_spread: float = 1.0,
        batch_size: int | None = None,
        lr: float | None = None,
    ) -> None:
        low, expected, high = rate
        self.devices, self.samples_per_sec, self.interval = devices, expected, (low, high)
        self.batch_size, self.lr, self.target_spread = batch_size, lr, target_spread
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
class Measured:
    """Holds a measured throughput, and how it compares with that at the smallest device count."""

    devices: int
    samples_per_sec: float
    speedup: float
    scaling_efficiency: float


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """Holds the predictions, with the checks and the assumptions that say how far to trust them."""

    predictions: list[Prediction]
    baseline_devices: int
    held_out: list[HeldOut]
    assumptions: list[str]
    hardware: str | None = None  # what one device is, if that is known
    price: float | None = None  # of one such device, for an hour
    measured: Sequence[Measured] = ()  # where no sweep's own table has them
    unit: str = "samples"  # or tokens, which then stand for the samples in every figure


def from_throughputs(
    rates: Mapping[int, float], scenario: Scenario, batches: Mapping[int, int] | None = None
) -> Forecast:
    """Returns the forecast from `rates`, which has the samples per second at two or more device counts.

    `batches` has the global batch at each of them, if that is known. With no counts to predict, it doubles the largest.
    """
    scenario, batches = replace(scenario, counts=scenario.counts or [2 * max(rates)]), batches or {}
    fewest, per_node, scaling, held_out = min(rates), scenario.devices_per_node, _scaling(batches), []
    for devices in sorted(rates)[1:] if len(rates) > 2 else ():
        without = Trend({count: rates[count] for count in rates if count != devices}, per_node, scaling=scaling)
        held_out.append(HeldOut(devices=devices, measured=rates[devices], predicted=without.throughput(devices)[1]))
    trend, baseline = Trend(rates, per_node, scaling=scaling), rates[fewest] / fewest
    predictions = [
        Prediction(devices, trend.throughput(devices), baseline=baseline, price=scenario.price)
        for devices in scenario.counts
    ]
    assumptions = [*_doubts(rates), *_assumptions(trend, scenario, fewest, max(rates)), *_on_batches(batches, scenario)]
    return Forecast(
        predictions=predictions,
        baseline_devices=fewest,
        held_out=held_out,
        assumptions=assumptions,
        price=scenario.price,
        measured=[
            Measured(
                devices=count,
                samples_per_sec=rate,
                speedup=rate / rates[fewest],
                scaling_efficiency=rate / count / baseline,
            )
            for count, rate in sorted(rates.items())
        ],
    )


def _scaling(batches: Mapping[int, int]) -> Scaling | None:
    """Returns which of the global batch and the per-device batch stays the same, if either does."""
    if len(set(batches.values())) == 1:
        return "strong"
    return "weak" if len({batch / devices for devices, batch in batches.items()}) == 1 else None


def _doubts(rates: Mapping[int, float]) -> Iterator[str]:
    """Yields a warning for each measurement that may rather be a mix-up of runs or of device counts."""
    advice = "Check that the runs are of one job, and that each has its right device count."
    for fewer, more in itertools.pairwise(sorted(rates)):
        if rates[more] < rates[fewer]:
            yield f"{more} devices are slower than {fewer}. {advice}"
        elif (efficiency := rates[more] / more / (rates[fewer] / fewer)) > MAX_EFFICIENCY:
            yield f"{more} devices are {efficiency:.2f}× as efficient as {fewer}. {advice}"


def _on_batches(batches: Mapping[int, int], scenario: Scenario) -> Iterator[str]:
    """Yields what is known of the global batch, as sentences."""
    if batches:
        yield f"The global batch is {', '.join(f'{batch} on {devices}' for devices, batch in batches.items())} devices."
    if _scaling(batches) == "strong" and (most := max(scenario.counts)) > (batch := max(batches.values())):
        yield f"{most} devices are more than the {batch} samples of a step, so they would have to split the model."


def _assumptions(trend: Trend, scenario: Scenario, fewest: int, most: int) -> Iterator[str]:
    """Yields what a prediction from throughputs takes for granted, as sentences."""
    yield "All throughputs are of one model, hardware and way of setting the batch."
    trends = {
        0.0: "the losses die down with more devices, as they do when the per-device batch is fixed",
        0.5: "one and two devices cannot show how the losses grow, so the range is wide",
        1.0: "the losses grow with the devices, as they do when the global batch is fixed",
    }
    beyond = [count for count in scenario.counts if count > most]
    for share, counts in itertools.groupby(beyond, key=trend.overhead_share):
        yield f"For {', '.join(map(str, counts))} devices, {trends[share]}."
    if beyond and trend.has_just_left_a_node and not trend.scaling:
        yield "The loss on leaving the first node is paid once. If the global batch is fixed, expect the low end."
    if min(scenario.counts) < fewest:
        yield f"Fewer than {fewest} devices are no less efficient than those, and no faster."
    if any(map(trend.leaves_a_node, scenario.counts)):
        sure = "is" if scenario.devices_per_node else "may be"
        yield f"Every throughput {sure} from one node, so the network is unknown and the range beyond a node is wide."
    if not scenario.devices_per_node:
        yield f"A node has {' or '.join(map(str, USUAL_NODES))} devices. To say how many, give --devices-per-node."
