"""What the benchmarks share: running a sweep as a user would, and paired ratios."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from scipy.special import stdtrit

HERE = Path(__file__).parent


def run(*words: object, **variables: str) -> str:
    done = subprocess.run(
        [sys.executable, *map(str, words)], env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def sweep(*words: object) -> dict[str, Any]:
    """On this machine's cores, and into a store of its own."""
    with tempfile.TemporaryDirectory() as folder:
        fixed = ["accelerator=cpu", "--address", "local", "--json"]
        return json.loads(run("-m", "raydp", "sweep", *words, *fixed, RAYDP_HOME=folder, MLFLOW_TRACKING_URI=""))


def in_turns(one: Callable[[], float], other: Callable[[], float], repeats: int) -> tuple[list[float], list[float]]:
    """Each goes first in every other pair, so that a machine that drifts favours neither."""
    results: dict[object, list[float]] = {one: [], other: []}
    for turn in range(repeats):
        for side in (one, other) if turn % 2 else (other, one):
            results[side].append(side())
    return results[one], results[other]


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The geometric mean of the pairs' ratios, with its 95% interval."""
    logs = [math.log(one / other) for one, other in zip(numerators, denominators, strict=True)]
    middle = statistics.fmean(logs)
    if len(logs) < 2:
        return f"{math.exp(middle):.2f}×"
    margin = stdtrit(len(logs) - 1, 0.975) * statistics.stdev(logs) / math.sqrt(len(logs))
    return f"{math.exp(middle):.2f}× ({math.exp(middle - margin):.2f}–{math.exp(middle + margin):.2f})"
