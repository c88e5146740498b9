"""Runs `raydp predict`: it loads the measurements and the network, and words the forecast. Files need no store."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from raydp.analysis.network import Network
from raydp.analysis.prediction import Forecast, Prediction, from_throughputs
from raydp.analysis.step_model import Scenario
from raydp.analysis.sweep_prediction import from_sweep
from raydp.commands.loading import load_runs
from raydp.commands.logged_throughputs import logged_throughputs
from raydp.core.comparable import SpeedOf
from raydp.core.errors import InputError
from raydp.core.formats import pick
from raydp.core.messages import counted
from raydp.logs.throughputs import read_throughputs
from raydp.report.table import money, significant, table

SURE = 1.5  # a time or a cost is printed as one figure only if the ends of its range are within this factor


def run_predict(
    sources: Sequence[str],
    ranks: Sequence[int],
    speed_of: SpeedOf | None,
    scenario: Scenario,
    network: str | Network | None,
) -> Forecast:
    """Returns the forecast from several logs or imported runs, or from one CSV file, sweep, trial or job's name.

    `ranks` has the device count of each log, or is empty. `network` may name a run or a log with an allreduce curve.
    """
    source, *others = sources
    if source.lower().endswith((".yaml", ".yml")):
        raise InputError(f"{source}: this is a job file. Give the job's name, or the id of one of its sweeps.")
    if (ranks or speed_of) and not others:
        raise InputError("--ranks and --speed-of describe logs, and a trend needs two logs or more.")
    is_file = source.lower().endswith((".csv", ".tsv")) or (os.path.exists(source) and not os.path.isdir(source))
    if not (others or is_file):
        if not scenario.counts:
            raise InputError("Give the device counts to predict, as in --devices 8,16.")
        return _from_stored_sweep(source, scenario, network)
    what = "log" if others else "CSV"
    if network:
        raise InputError(f"A {what} has no compute time or gradient size for a network. Give a sweep, or no network.")
    if scenario.batch_per_device:
        raise InputError(f"--batch-per-device: a {what} does not say how the batch changes the speed. Give a sweep.")
    if not others:
        return from_throughputs(read_throughputs(Path(source)), scenario)
    logged = logged_throughputs(sources, ranks, speed_of)
    forecast = from_throughputs(logged.rates, scenario, logged.batches)
    return dataclasses.replace(forecast, unit=logged.unit, assumptions=[*forecast.assumptions, *logged.notes])


def _from_stored_sweep(source: str, scenario: Scenario, network: str | Network | None) -> Forecast:
    from raydp.commands.report import stored_findings
    from raydp.tracking.store import KIND_TAG, PARENT_TAG, Store

    network, notes = _measured_network(network) if isinstance(network, str) else (network, [])
    store = Store(read_only=True)
    tags = store.find_run(source).data.tags if re.fullmatch(r"[0-9a-f]{32}", source) else {}
    if tags.get(KIND_TAG) == "observed":
        raise InputError(
            f"Run {source} is no sweep or trial. For a trend, give imported runs at two device counts or more."
        )
    parent = tags.get(PARENT_TAG)
    findings, run_ids = stored_findings(store, store.named_sweep(parent or source))
    record = findings.recommended
    if parent:
        record = next((each for each in findings.records if run_ids.get(each.trial.key) == source), None)
        if record is None:
            raise InputError(f"Run {source} has not ended, or its job has been edited since.")
    forecast = from_sweep(findings, record, dataclasses.replace(scenario, network=network, chooses_batch=not parent))
    subject = [f"The model and its other settings are those of {record.trial.name}."] if record else []
    return dataclasses.replace(forecast, assumptions=[*subject, *forecast.assumptions, *notes])


def _measured_network(reference: str) -> tuple[Network, list[str]]:
    """Returns the network that a run or a log measured, and the assumptions that come with it."""
    run, *others = load_runs(reference, None)
    if others:
        raise InputError(f"--network: {reference} holds {len(others) + 1} runs. Choose one, as in {reference}#1.")
    notes = [f"The network is {run.name}" + (f", on {run.facts['nodes']} node(s)." if "nodes" in run.facts else ".")]
    if run.caveats:
        notes.append(f"That curve is {' and '.join(run.caveats)}.")
    if "latency_us" not in run.metrics:
        notes.append("That curve has no small sizes, so latency does not grow with the ranks.")
    return Network.measured(run), notes


def forecast_as_json(forecast: Forecast) -> dict[str, Any]:
    """Returns the forecast as `--json` prints it."""
    keys = "devices samples_per_sec interval scaling_efficiency cost_per_million_samples sec_per_epoch time_to_target"
    return {
        "predictions": [pick(each, f"{keys} cost_to_target batch_size lr") for each in forecast.predictions],
        "baseline_devices": forecast.baseline_devices,
        "held_out": [pick(each, "devices measured predicted error") for each in forecast.held_out],
        "assumptions": forecast.assumptions,
        "hardware": forecast.hardware,
        "measured": [pick(each, "devices samples_per_sec speedup scaling_efficiency") for each in forecast.measured],
        "unit": forecast.unit,
    }


def forecast_lines(forecast: Forecast) -> list[str]:
    """Returns the forecast as text: any measurements, the predictions, the checks on them, and the assumptions."""
    rows = [
        {
            "devices": str(each.devices),
            "batch": str(each.batch_size or ""),
            "per device": str(math.ceil(each.batch_size / each.devices)) if each.batch_size else "",
            "lr": f"{each.lr:g}" if each.lr else "",
            f"predicted {forecast.unit}/s": f"~{significant(each.samples_per_sec)}",
            "range": "–".join(map(significant, each.interval)),
            "efficiency": f"~{each.scaling_efficiency:.2f}",
            "relative cost": f"~{1 / each.scaling_efficiency:.2f}×",
            f"cost/1M {forecast.unit}": _estimate(each.cost_per_million_samples, each, _rough),
            "sec/epoch": f"~{significant(each.sec_per_epoch)}" if each.sec_per_epoch else "",
            "sec to target": _estimate(each.time_to_target, each, significant, each.target_spread),
            "cost to target": _estimate(each.cost_to_target, each, _rough, each.target_spread),
        }
        for each in forecast.predictions
    ]
    checks = [
        {
            "devices": str(each.devices),
            f"measured {forecast.unit}/s": significant(each.measured),
            "predicted": f"~{significant(each.predicted)}",
            "error": f"{each.error:+.1%}",
        }
        for each in forecast.held_out
    ]
    measured = [
        {
            "devices": str(each.devices),
            f"{forecast.unit}/s": significant(each.samples_per_sec, 4),
            "speedup": f"{each.speedup:.2f}×",
            "efficiency": f"{each.scaling_efficiency:.2f}",
            "relative cost": f"{1 / each.scaling_efficiency:.2f}×",
        }
        for each in forecast.measured
    ]
    tested = ["As a check, each measured device count is predicted from the others:", *table(checks)] if checks else []
    device = forecast.hardware or "whatever the throughputs were measured on"
    price = f", at {money(forecast.price)} an hour" if forecast.price else ""
    return [
        *(["Measured:", *table(measured), ""] if measured else []),
        f"Predicted, not measured, where a device is {device}{price}.",
        f"Efficiency and relative cost are against {counted(forecast.baseline_devices, 'device')}.",
        *table(rows),
        "",
        *(tested or ["Too few device counts ran to check one against the others, so the error is unknown."]),
        "",
        "Assumptions:",
        *(f"- {assumption}" for assumption in forecast.assumptions),
    ]


def _estimate(value: float | None, each: Prediction, text: Callable[[float], str], spread: float = 1.0) -> str:
    """Returns a time or a cost, or the ends of its range if one figure would look surer than it is."""
    if not value:
        return ""
    slowest, fastest = each.interval
    low, high = value * each.samples_per_sec / fastest / spread, value * each.samples_per_sec / slowest * spread
    return f"~{text(value)}" if high < SURE * low else f"{text(low)}–{text(high)}"


def _rough(dollars: float) -> str:
    """Returns a cost with two digits."""
    rounded = float(f"{dollars:.2g}")
    return money(rounded) if rounded < 1 else f"${rounded:,.{int(rounded < 10)}f}"
