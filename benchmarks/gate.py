"""How `raydp compare` does on this machine's noise: identical runs, and runs that are really 30% slower."""

import dataclasses
import json
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.measuring import HERE, run

COMPARISONS, REPEATS = 10, 5


def build(side: str, turn: int):
    """A small classifier. On the slow side, each step spins until it has taken 1/0.7 of its time."""
    from tests.support.models import toy

    workload = toy.build(width=2048, samples=128 * 60)
    ended = [0.0]

    def spin(module, _) -> None:
        now = time.perf_counter()
        until = now + (now - ended[0]) * (1 / 0.7 - 1) * (now - ended[0] < 0.1)
        while module.training and time.perf_counter() < until:
            pass
        ended[0] = time.perf_counter()

    def model():
        module = workload.model()
        if side == "slow":
            module.register_forward_pre_hook(spin)
        return module

    return dataclasses.replace(workload, model=model)


def main() -> None:
    from raydp.commands.compare import compare
    from raydp.commands.loading import load_sides

    turns = [{"side": side, "turn": turn} for turn in range(COMPARISONS * REPEATS) for side in ("one", "same", "slow")]
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"RAYDP_HOME": folder, "MLFLOW_TRACKING_URI": ""}
        job = {"workload": f"{HERE / 'gate.py'}:build", "accelerator": "cpu", "sweep": {"args": turns}}
        Path(folder, "job.yaml").write_text(json.dumps(job))
        trials = json.loads(run("-m", "raydp", "sweep", f"{folder}/job.yaml", "--address", "local", "--json"))["trials"]
        for offset, name in ((1, "identical"), (2, "30% slower")):
            results = []
            for first in range(0, len(trials), 3 * REPEATS):
                ids = [trial["run_id"] for trial in trials[first : first + 3 * REPEATS]]
                sides = load_sides([",".join(ids[::3]), ",".join(ids[offset::3])], None)
                # The turn only sets the order, so it is no setting to pair by.
                plain = [[dataclasses.replace(each, facts={}) for each in side] for side in sides]
                results.append(compare(plain, 0.01, 0.02, range(2**62)).worst_speed)
            ratios = sorted(each.ratio for each in results)
            print(
                f"{name}: {dict(Counter(each.verdict for each in results))}, ratios {ratios[0]:.2f} to {ratios[-1]:.2f}"
            )


if __name__ == "__main__":
    main()
