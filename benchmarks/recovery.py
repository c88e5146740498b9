"""How soon training goes on after a replica is killed, under raydp and under Ray Train."""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.measuring import in_turns, ratio, run, sweep
from tests.support.helpers import TOY


def pause(peer: bool) -> float:
    """The longest time in which no replica began a step."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"fault": "kill", "at_step": 15, "once": f"{folder}/once", "clock": f"{folder}/clock", "on_rank": 1}
        if peer:
            run("-m", "benchmarks.peers.ray_train", json.dumps(options))
        else:
            sweep("lenet", f"workload={TOY}", "devices=2", "batch_size=16", "lr=0.1", f"args={json.dumps(options)}")
        assert Path(options["once"]).exists()
        times = sorted(float(line.split()[0]) for line in Path(options["clock"]).read_text().splitlines())
    return max(after - before for before, after in itertools.pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--repeats", type=int, default=3)
    sides = {"Ray Train": lambda: pause(True), "raydp": lambda: pause(False)}
    theirs, ours = in_turns(sides, parser.parse_args().repeats).values()
    print(f"Ray Train {median(theirs):.1f} s, raydp {median(ours):.1f} s, {ratio(theirs, ours)} as soon")


if __name__ == "__main__":
    main()
