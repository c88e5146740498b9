"""What the benchmarks share: running a sweep as a user would, taking turns, and paired ratios."""

import functools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from scipy.special import stdtrit

from raydp.core.home import home

HERE = Path(__file__).parent
MLP = f"{HERE}/mlp.py:build"
T = TypeVar("T")


def run(*words: object, **variables: str) -> str:
    done = subprocess.run(
        [sys.executable, *map(str, words)], env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def accelerator(devices: int) -> str:
    return "cuda" if _gpus() >= devices else "cpu"


@functools.cache
def _gpus() -> int:
    return int(run("-c", "import torch; print(torch.cuda.device_count())"))


def fetch_data() -> None:
    run("-c", "import raydp; raydp.load_images('fashion-mnist')")


def lend_data(other_home: Path) -> None:
    """Links the data cache into another home, so that no side decodes or downloads while it is timed."""
    other_home.mkdir(parents=True, exist_ok=True)
    (home() / "data").mkdir(parents=True, exist_ok=True)
    (other_home / "data").symlink_to(home() / "data")


def sweep(*words: object, on: str = "cpu", home: Path | None = None, script: Sequence[str] = ()) -> dict[str, Any]:
    """Runs `raydp sweep` on this machine, into a store of its own, and returns its JSON. Only a `home` is kept."""
    with tempfile.TemporaryDirectory() as temporary:
        lend_data(Path(folder := str(home or temporary)))
        fixed = [f"accelerator={on}", "--address", "local", "--json", *(["--", *script] if script else [])]
        return json.loads(run("-m", "raydp", "sweep", *words, *fixed, RAYDP_HOME=folder, MLFLOW_TRACKING_URI=""))


def in_turns(sides: Mapping[str, Callable[[], T]], repeats: int) -> dict[str, list[T]]:
    """Returns each side's results. The order alternates, so that a machine whose speed drifts favours no side."""
    results: dict[str, list[T]] = {name: [] for name in sides}
    for turn in range(repeats):
        for name in reversed(list(sides)) if turn % 2 else sides:
            results[name].append(sides[name]())
    return results


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def compare(work: str, seconds: Mapping[str, Sequence[float]], peer: str, ours: str) -> None:
    """Prints a row that says how many times as fast `ours` is as `peer`."""
    unit, scale = ("s", 1) if statistics.median(seconds[peer]) >= 2 else ("ms", 1000)
    medians = (f"{name}: {statistics.median(seconds[name]) * scale:.4g} {unit}" for name in (peer, ours))
    row(work, *medians, ratio(seconds[peer], seconds[ours]))


def ratio(numerators: Sequence[float], denominators: Sequence[float], digits: int = 2) -> str:
    """Returns the geometric mean of the pairs' ratios, with its 95% interval."""
    logs = [math.log(one / other) for one, other in zip(numerators, denominators, strict=True)]
    middle = statistics.fmean(logs)
    if len(logs) < 2:
        return f"{math.exp(middle):.{digits}f}×"
    margin = stdtrit(len(logs) - 1, 0.975) * statistics.stdev(logs) / math.sqrt(len(logs))
    mean, low, high = (f"{math.exp(middle + shift):.{digits}f}" for shift in (0, -margin, margin))
    return f"{mean}× ({low}–{high})"
