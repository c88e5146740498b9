"""`make bench`: raydp beside its peers, on the same cores and in turns. It prints Markdown."""

import argparse
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import (
    allreduce,
    equivalence,
    factored,
    hosts,
    huggingface,
    logs,
    planning,
    planning_trained,
    probe,
    scale,
    scripts,
    steps,
    sweeps,
    trends,
)
from benchmarks.measuring import accelerator, fetch_data, row
from raydp.core.offline import stop_calls_home

PEERS = ("work", "peer", "ours", "times as fast")
PARTS = {  # its columns, how it is run, and its turns, if it takes any
    "steps": (PEERS, steps.on_cpus, 10),
    "hosts": (PEERS, partial(hosts.in_namespaces, "ddp"), 6),
    "tune": (PEERS, sweeps.against_tune, 3),
    "start": (PEERS, sweeps.fixed_cost, 5),
    "answers": (PEERS, sweeps.quick_answers, 11),
    "allreduce": ((), allreduce.main, 7),
    "gpu": (PEERS, steps.on_gpus, 4),
    "bert": (PEERS, huggingface.against_the_trainer, 10),
    "streams": (("what grows tenfold", "memory at 1×", "at 10×"), huggingface.memory, None),
    "scripts": (("script", "devices", "its own clock", "raydp", "raydp / its own"), scripts.throughput, None),
    "faults": (("planted", "named"), scripts.planted_faults, None),
    "probe": (("model", "without", "with the probe", "cost", "ratio"), probe.main, 150),
    "factored": (("", "factored", "full", "ratio"), factored.main, 3),
    "equivalence": (("job", "found", "first check", "median"), equivalence.main, 3),
    "prediction": (("model", "link", "predicted", "measured", "ratio"), partial(hosts.in_namespaces, "prediction"), 4),
    "steplaw": (("method", "within 0.25%", "median gap", "worst gap"), planning.step_law, None),
    "replay": (("the grid", "objective", "within 10%", "worst", "share spent", "confirmed"), planning.replay, None),
    "trends": (("seen", "scaling", "series", "line", "median", "90th percentile", "covered"), trends.main, None),
    "auto": (("model", "sweep", "trials", "device time", "choice", "its time"), planning_trained.main, None),
    "trials": (("trials", "wall time each", "driver CPU each", "driver memory"), scale.trials, None),
    "data": (("replicas", "memory at 1×", "at 10×", "copies of what was added"), scale.data, None),
    "nodes": (("replicas", "nodes", "a trial, outside its steps"), scale.nodes, None),
    "logs": (("100 MB of", "lines", "`raydp import`", "peak memory", "at 300 MB"), logs.main, None),
    "ranks": (("ranks", "CPU, at once", "CPU a step, at the real pace", "of a core"), scale.ranks, None),
}
ON_CPUS = ("steps", "hosts", "tune", "start", "answers", "allreduce")
ON_GPUS = ("gpu", "bert", "scripts")  # these need no network and no data set
PUBLISHED = ("steplaw", "replay", "trends")  # these replay other people's measurements, and train nothing
NEEDS = {"bert": ("transformers", "datasets", "accelerate"), "scripts": ("transformers", "accelerate", "lightning")}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: {ON_CPUS}, or with a GPU {ON_GPUS}")
    parser.add_argument("--repeats", type=int, help="of the parts that take turns")
    parser.add_argument(
        "--published", type=Path, help=f"the folder of measurements for {PUBLISHED}, which it then runs"
    )
    options, header = parser.parse_args(), None
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    stop_calls_home()
    names = options.parts or (PUBLISHED if options.published else ON_GPUS if accelerator(1) == "cuda" else ON_CPUS)
    if set(names) & set(PUBLISHED) and not (options.published and (options.published / "scaling.json").exists()):
        parser.error("--published has to be the folder with scaling.json, grids and replay; see docs/benchmarks.md")
    if set(names) - {*ON_GPUS, *PUBLISHED, "logs"}:
        fetch_data()
    for name in names:
        if missing := [library for library in NEEDS.get(name, ()) if not find_spec(library)]:
            print(f"\nThe part `{name}` is left out, as it needs {' and '.join(missing)}.")
            continue
        columns, part, repeats = PARTS[name]
        if columns != header:
            print(flush=True)
        if columns and columns != header:
            row(*columns)
            row(*["---"] * len(columns))
        header = columns
        if name in PUBLISHED:
            part(options.published)
        else:
            part(options.repeats or repeats) if repeats else part()


if __name__ == "__main__":
    main()
