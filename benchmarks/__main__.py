"""`make bench`: raydp beside its peers, on the same cores and in turns. It prints Markdown."""

import argparse

from benchmarks import allreduce, factored, hosts, scale, steps, sweeps
from benchmarks.measuring import row
from raydp.offline import stop_calls_home

PEERS = ("work", "peer", "ours", "times as fast", "goal")
PARTS = {  # its columns, how it is run, and its turns
    "steps": (PEERS, steps.main, 10),
    "hosts": (PEERS, lambda repeats: hosts.in_namespaces("ddp", repeats), 6),
    "tune": (PEERS, sweeps.against_tune, 2),
    "answers": (PEERS, sweeps.quick_answers, 11),
    "allreduce": ((), allreduce.main, 5),
    "factored": (("", "factored", "full", "ratio"), factored.main, 2),
    "prediction": (
        ("model", "link", "predicted samples/s", "measured", "ratio"),
        lambda repeats: hosts.in_namespaces("prediction", repeats),
        4,
    ),
    "trials": (
        ("trials", "wall, each", "driver CPU, each", "driver", "store, each", "ending", "report"),
        scale.trials,
        1,
    ),
    "data": (("replicas", "memory at 1×", "at 10×", "copies of what was added"), scale.data, 1),
    "nodes": (("replicas", "nodes", "a trial, outside its steps"), scale.nodes, 1),
    "ranks": (("ranks", "driver CPU a step", "a trial"), scale.ranks, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: the first five")
    parser.add_argument("--repeats", type=int)
    options, header = parser.parse_args(), None
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    stop_calls_home()
    for columns, part, repeats in map(PARTS.__getitem__, options.parts or list(PARTS)[:5]):
        if columns != header:
            print(flush=True)
        if columns and columns != header:
            row(*columns)
            row(*["---"] * len(columns))
        header = columns
        part(options.repeats or repeats)


if __name__ == "__main__":
    main()
