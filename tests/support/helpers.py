import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOY = f"{ROOT}/tests/support/models/toy.py:build"


def command(*words):
    return [sys.executable, "-m", "raydp", *map(str, words)]


def cli(*words, cwd=ROOT, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command(*words), cwd=cwd, env=environment, capture_output=True, text=True, timeout=800)


def history(client, run_id, metric="train_loss"):
    """A metric's values by step. No step may be there twice."""
    points = sorted((point.step, point.value) for point in client.get_metric_history(run_id, metric))
    assert len({step for step, _ in points}) == len(points)
    return dict(points)


def until(condition, seconds=600, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return result
