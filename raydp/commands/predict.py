"""`raydp predict`: finds the measurements and the network. A CSV needs no store."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from raydp.analysis.network import Network
from raydp.analysis.prediction import Forecast, from_sweep, from_throughputs
from raydp.commands.compare import load_runs
from raydp.core.errors import InputError
from raydp.logs.throughputs import read_throughputs


def run_predict(
    source: str,
    counts: Sequence[int],
    network: str | Network | None,
    per_node: int | None,
    price: float | None,
    tell: Callable[[str], None],
) -> Forecast:
    """`network` may name a run or a log that holds an allreduce curve."""
    if source.lower().endswith((".csv", ".tsv")) or (os.path.exists(source) and not os.path.isdir(source)):
        if network:
            raise InputError(
                "A CSV has no compute or gradient size to join with a network. Give a sweep, or no network."
            )
        return from_throughputs(read_throughputs(Path(source)), counts, per_node, price)
    from raydp.driver.report import stored_findings
    from raydp.tracking.store import PARENT_TAG, Store

    notes: list[str] = []
    if isinstance(network, str):
        network, notes = _measured(network, tell)
    store = Store(must_exist=True)
    parent = store.find_run(source).data.tags.get(PARENT_TAG) if re.fullmatch(r"[0-9a-f]{32}", source) else None
    findings, run_ids = stored_findings(store, store.named_sweep(parent or source))
    record = findings.recommended
    if parent:
        record = next((each for each in findings.records if run_ids[each.trial.key] == source), None)
        if record is None:
            raise InputError(f"Run {source} has not ended, or its job has been edited since.")
    forecast = from_sweep(findings, record, counts, network, per_node, price or findings.info.price)
    subject = [f"The configuration is that of {record.trial.name}."] if record else []
    return dataclasses.replace(forecast, assumptions=[*subject, *forecast.assumptions, *notes])


def _measured(reference: str, tell: Callable[[str], None]) -> tuple[Network, list[str]]:
    run, *others = load_runs(reference, None, tell)
    if others:
        raise InputError(f"--network: {reference} holds {len(others) + 1} runs. Choose one, as in {reference}#1.")
    notes = [f"The network is {run.name}" + (f", on {run.facts['nodes']} node(s)." if "nodes" in run.facts else ".")]
    notes += [f"That curve is {' and '.join(run.caveats)}."] if run.caveats else []
    notes += ["That curve has no small sizes, so latency does not grow with the ranks."] * (
        "latency_us" not in run.metrics
    )
    return Network.measured(run), notes
