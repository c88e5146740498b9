"""Runs `raydp predict`: it loads the measurements and the network, and words the forecast. A CSV needs no store."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raydp.analysis.network import Network
from raydp.analysis.prediction import Forecast, from_sweep, from_throughputs
from raydp.analysis.step_model import Scenario
from raydp.commands.compare import load_runs
from raydp.core.errors import InputError
from raydp.core.formats import pick
from raydp.core.messages import counted
from raydp.logs.throughputs import read_throughputs
from raydp.report.table import money, significant, table


def run_predict(
    source: str, counts: Sequence[int], network: str | Network | None, per_node: int | None, price: float | None
) -> Forecast:
    """Returns the forecast from `source`, which is a CSV file, the id of a sweep or a trial, or the name of a job.

    `network` may name a run or a log that holds an allreduce curve.
    """
    scenario = Scenario(counts=counts, devices_per_node=per_node, price=price)
    if source.lower().endswith((".csv", ".tsv")) or (os.path.exists(source) and not os.path.isdir(source)):
        if network:
            raise InputError("A CSV has no compute time or gradient size for a network. Give a sweep, or no network.")
        return from_throughputs(read_throughputs(Path(source)), scenario)
    from raydp.commands.report import stored_findings
    from raydp.tracking.store import PARENT_TAG, Store

    network, notes = _measured_network(network) if isinstance(network, str) else (network, [])
    store = Store(read_only=True)
    parent = store.find_run(source).data.tags.get(PARENT_TAG) if re.fullmatch(r"[0-9a-f]{32}", source) else None
    findings, run_ids = stored_findings(store, store.named_sweep(parent or source))
    record = findings.recommended
    if parent:
        record = next((each for each in findings.records if run_ids.get(each.trial.key) == source), None)
        if record is None:
            raise InputError(f"Run {source} has not ended, or its job has been edited since.")
    forecast = from_sweep(findings, record, dataclasses.replace(scenario, network=network))
    subject = [f"The configuration is that of {record.trial.name}."] if record else []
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
        "predictions": [pick(each, f"{keys} cost_to_target") for each in forecast.predictions],
        "baseline_devices": forecast.baseline_devices,
        "held_out": [pick(each, "devices measured predicted error") for each in forecast.held_out],
        "assumptions": forecast.assumptions,
    }


def forecast_lines(forecast: Forecast) -> list[str]:
    """Returns the forecast as text: the predictions, the checks on held-out points, and the assumptions."""
    rows = [
        {
            "devices": str(each.devices),
            "predicted samples/s": f"~{significant(each.samples_per_sec)}",
            "range": "–".join(map(significant, each.interval)),
            "efficiency": f"~{each.scaling_efficiency:.2f}",
            "relative cost": f"~{1 / each.scaling_efficiency:.2f}×",
            "cost/1M samples": f"~{money(each.cost_per_million_samples)}" if each.cost_per_million_samples else "",
            "sec/epoch": f"~{significant(each.sec_per_epoch)}" if each.sec_per_epoch else "",
            "sec to target": f"~{significant(each.time_to_target)}" if each.time_to_target else "",
            "cost to target": f"~{money(each.cost_to_target)}" if each.cost_to_target else "",
        }
        for each in forecast.predictions
    ]
    checks = [
        {
            "devices": str(each.devices),
            "measured samples/s": significant(each.measured),
            "predicted": f"~{significant(each.predicted)}",
            "error": f"{each.error:+.1%}",
        }
        for each in forecast.held_out
    ]
    tested = ["As a check, each measured device count is predicted from the others:", *table(checks)] if checks else []
    return [
        f"Predicted, not measured. Efficiency and cost are against {counted(forecast.baseline_devices, 'device')}.",
        *table(rows),
        "",
        *(tested or ["Too few device counts ran to check one against the others, so the error is unknown."]),
        "",
        "Assumptions:",
        *(f"- {assumption}" for assumption in forecast.assumptions),
    ]
