"""Whole commands, from start to exit: sweeps beside Ray Tune and Ray alone, and the two that have to answer at once."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import HERE, accelerator, compare, in_turns, row, run, sweep
from benchmarks.watched import gaps


def timed(command: Callable[[str], object]) -> tuple[float, ...]:
    """Its seconds in all, and the median and the longest between its trials."""
    with tempfile.TemporaryDirectory() as notes:
        began = time.monotonic()
        command(notes)
        seconds, between = time.monotonic() - began, gaps(notes)
    assert len(between) == 7
    return seconds, statistics.median(between), max(between)


def against_tune(repeats: int) -> None:
    on, job = accelerator(2), ["lenet", f"workload={HERE / 'watched.py'}:build", "data=fashion-mnist", "epochs=1"]
    sides = {
        "Tune": lambda: timed(lambda notes: run("-m", "benchmarks.peers.tune", notes, on)),
        "raydp": lambda: timed(lambda notes: sweep(*job, f"args.folder={notes}", on=on)),
    }
    results = in_turns(sides, repeats)
    for index, work in enumerate(("8 trials of 1 epoch", "between trials, median", "… and longest")):
        compare(work, {name: [each[index] for each in runs] for name, runs in results.items()}, "Tune", "raydp")


def fixed_cost(repeats: int) -> None:
    """The sweep has a new home each time, so it also makes its store."""

    def seconds(command: Callable[[], object]) -> float:
        began = time.monotonic()
        command()
        return time.monotonic() - began

    one_step = ["lenet", "devices=1", "batch_size=128", "lr=0.1", "max_steps=1", "test_samples=2"]
    sides = {
        "Ray alone": lambda: seconds(lambda: run("-m", "benchmarks.peers.one_task")),
        "raydp": lambda: seconds(lambda: sweep(*one_step)),
    }
    compare("a sweep of one step", in_turns(sides, repeats), "Ray alone", "raydp")


def quick_answers(repeats: int) -> None:
    def seconds(status: int, *words: str) -> float:
        began = time.monotonic()
        assert subprocess.run([sys.executable, "-m", "raydp", *words], capture_output=True).returncode == status
        return time.monotonic() - began

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.yaml").write_text("workload: lenet\nlr: fast\n")
        cases = {"`--help`": (0, "--help"), "a bad job file": (2, "sweep", f"{folder}/job.yaml")}
        for work, command in cases.items():
            row(work, "", f"raydp: {statistics.median(seconds(*command) for _ in range(repeats)):.2f} s", "")
