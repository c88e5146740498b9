"""What the benchmarks share: running a sweep as a user would, and paired ratios."""

import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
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
    return json.loads(run("-m", "raydp", "sweep", *words, "name=benchmark", "accelerator=cpu", "--json"))


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The geometric mean of the pairs' ratios, with its 95% interval."""
    logs = [math.log(one / other) for one, other in zip(numerators, denominators, strict=True)]
    middle = statistics.fmean(logs)
    if len(logs) < 2:
        return f"{math.exp(middle):.2f}×"
    margin = stdtrit(len(logs) - 1, 0.975) * statistics.stdev(logs) / math.sqrt(len(logs))
    return f"{math.exp(middle):.2f}× ({math.exp(middle - margin):.2f}–{math.exp(middle + margin):.2f})"
