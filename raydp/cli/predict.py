"""Defines the arguments and the exit status of `raydp predict`."""

import re
from typing import Annotated

import typer

from raydp.cli.common import AsJson, SpeedOfOption, show, working
from raydp.core.errors import InputError

_BYTES_PER_UNIT = {
    f"{prefix}{unit}": 1000.0**power / per_byte
    for power, prefix in enumerate(("", "k", "M", "G", "T"))
    for unit, per_byte in (("bit", 8), ("bps", 8), ("b", 8), ("B", 1), ("Bps", 1))
}
_SECONDS_PER_UNIT = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0}


def predict(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...",
            help="A sweep or trial id, a job name or a devices,samples_per_sec CSV. Or several logs or imported runs.",
        ),
    ],
    devices: Annotated[
        str | None,
        typer.Option(help="The device counts to predict, such as 8,16. Default for logs and a CSV: twice the most."),
    ] = None,
    ranks: Annotated[str | None, typer.Option(help="The devices that each log ran on, in order, such as 8,16.")] = None,
    speed_of: SpeedOfOption = None,
    network: Annotated[str | None, typer.Option(help="An allreduce curve: a run's id, or an nccl-tests log.")] = None,
    bandwidth: Annotated[str | None, typer.Option(help="Or a link's bandwidth, such as 25Gbit or 3GB/s.")] = None,
    latency: Annotated[str | None, typer.Option(help="With --bandwidth, one hop's latency. Default: 50us.")] = None,
    devices_per_node: Annotated[int | None, typer.Option(min=1, help="How many share a node.")] = None,
    batch_per_device: Annotated[
        int | None, typer.Option(min=1, max=2**40, help="The samples of a step on each device. Default: raydp chooses.")
    ] = None,
    price: Annotated[
        float | None, typer.Option("--price-per-device-hour", help="In dollars. Default: the sweep's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Predict throughput, efficiency and cost on device counts that did not run."""
    with working():
        counts, logged = sorted(set(_counts("--devices", devices))), _counts("--ranks", ranks)
        if (network and bandwidth) or (latency and not bandwidth):
            raise InputError("Give the network as --network, or as --bandwidth with an optional --latency.")
        if price is not None and not 0 < price <= 1e6:
            raise InputError(f"--price-per-device-hour: {price:g} is not a price above 0.")
        from raydp.analysis.network import Network
        from raydp.analysis.step_model import Scenario
        from raydp.commands.predict import forecast_as_json, forecast_lines, run_predict

        link, stated = None, []
        if bandwidth:
            rate = _quantity("--bandwidth", bandwidth.removesuffix("/s"), _BYTES_PER_UNIT, "25Gbit or 3GB/s")
            hop = _quantity("--latency", latency or "50us", _SECONDS_PER_UNIT, "20us")
            if rate < 1:
                raise InputError("--bandwidth: it has to be above 0.")
            link = Network.stated(rate, hop)
            stated = [f"The link carries {rate / 1e9:g} GB/s, with {hop * 1e6:g} µs a hop."]
        scenario = Scenario(
            counts=counts, devices_per_node=devices_per_node, price=price, batch_per_device=batch_per_device
        )
        forecast = run_predict(sources, logged, speed_of, scenario, link or network)
        forecast.assumptions.extend(stated)
    show(as_json, forecast_as_json(forecast), forecast_lines(forecast))


def _counts(flag: str, text: str | None) -> list[int]:
    if text is None:
        return []
    if not re.fullmatch(r"[1-9]\d{0,5}(, ?[1-9]\d{0,5})*", text, re.ASCII):
        raise InputError(f"{flag}: {text!r} is not a list of counts from 1, such as 8,16.")
    return [int(count) for count in text.split(",")]


def _quantity(flag: str, text: str, units: dict[str, float], example: str) -> float:
    """Returns a number with a unit, such as `25Gbit`, in the base unit of `units`.

    A bare number is refused, because links are sold in bits but measured in bytes.
    """
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(\D+)", text, re.ASCII)
    unit = found and (found[2].capitalize() if found[2].endswith("bit") and found[2] not in units else found[2])
    if not (found and unit in units):
        raise InputError(f"{flag}: {text!r} is not a number with a unit, such as {example}.")
    return float(found[1]) * units[str(unit)]
