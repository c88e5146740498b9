"""The LeNet job under `plan: factored`, against the full plan."""

import math
import statistics
import time
from functools import partial

from benchmarks.measuring import accelerator, in_turns, ratio, row, sweep


def timed(plan: str) -> dict[str, float]:
    """Wall seconds, and each layout's seconds per epoch."""
    began = time.monotonic()
    trials = sweep("lenet", "epochs=1", f"plan={plan}", on=accelerator(2))["trials"]
    layouts: dict[str, list[float]] = {"wall time": [time.monotonic() - began]}
    for trial in trials:
        name = "sec/epoch at devices={devices} batch={batch_size}".format(**trial["params"])
        layouts.setdefault(name, []).append(trial["metrics"]["sec_per_epoch"])
    return {name: math.fsum(values) / len(values) for name, values in layouts.items()}


def main(repeats: int) -> None:
    full, factored = in_turns({plan: partial(timed, plan) for plan in ("full", "factored")}, repeats).values()
    for name in full[0]:
        values = [[each[name] for each in runs] for runs in (factored, full)]
        row(name, *(f"{statistics.median(each):.1f} s" for each in values), ratio(*values))
