"""`make bench`: raydp beside its peers, on the same cores and in turns. It prints Markdown."""

import argparse
from functools import partial

from benchmarks import allreduce, equivalence, factored, hosts, huggingface, probe, scale, scripts, steps, sweeps
from benchmarks.measuring import accelerator, row
from raydp.core.offline import stop_calls_home

PEERS = ("work", "peer", "ours", "times as fast")
PARTS = {  # its columns, how it is run, and its turns, if it takes any
    "steps": (PEERS, steps.main, 10),
    "hosts": (PEERS, partial(hosts.in_namespaces, "ddp"), 6),
    "tune": (PEERS, sweeps.against_tune, 3),
    "answers": (PEERS, sweeps.quick_answers, 11),
    "allreduce": ((), allreduce.main, 7),
    "gpu": (PEERS, steps.on_one_gpu, 5),
    "bert": (PEERS, huggingface.against_the_trainer, 10),
    "streams": (("what grows tenfold", "memory at 1×", "at 10×"), huggingface.memory, None),
    "scripts": (("script", "devices", "its own clock", "raydp", "raydp / its own"), scripts.throughput, None),
    "faults": (("planted", "named"), scripts.planted_faults, None),
    "probe": (("model", "without", "with the probe", "cost", "ratio"), probe.main, 150),
    "factored": (("", "factored", "full", "ratio"), factored.main, 3),
    "equivalence": (("job", "found", "first check", "median"), equivalence.main, 3),
    "prediction": (("model", "link", "predicted", "measured", "ratio"), partial(hosts.in_namespaces, "prediction"), 4),
    "trials": (("trials", "wall time each", "driver CPU each", "driver memory"), scale.trials, None),
    "data": (("replicas", "memory at 1×", "at 10×", "copies of what was added"), scale.data, None),
    "nodes": (("replicas", "nodes", "a trial, outside its steps"), scale.nodes, None),
    "ranks": (("ranks", "CPU, at once", "CPU a step, at the real pace", "of a core"), scale.ranks, None),
}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: the first five")
    parser.add_argument("--repeats", type=int, help="of the parts that take turns")
    options, header = parser.parse_args(), None
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    stop_calls_home()
    print(f"One replica runs on {accelerator(1)}, and two on {accelerator(2)}. shm and two hosts always run on cpu.")
    for columns, part, repeats in map(PARTS.__getitem__, options.parts or list(PARTS)[:5]):
        if columns != header:
            print(flush=True)
        if columns and columns != header:
            row(*columns)
            row(*["---"] * len(columns))
        header = columns
        part(options.repeats or repeats) if repeats else part()


if __name__ == "__main__":
    main()
