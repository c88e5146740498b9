"""What must not grow faster than the job: with the trials, the data, the nodes and the ranks."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measuring import HERE, row, run
from benchmarks.sides import THIS_HOST, Side
from tests.support.helpers import TOY, command
from tests.support.models.large import replica_memory
from tests.support.nodes import Nodes

MIB = 2**20


def trials() -> None:
    seeds = ",".join(map(str, range(250)))
    job = ["lenet", f"workload={TOY}", "batch_size=16", "epochs=1", f"seed={seeds}", "accelerator=cpu"]
    with tempfile.TemporaryDirectory() as folder:
        home = {"RAYDP_HOME": folder, "MLFLOW_TRACKING_URI": "", "RAY_ADDRESS": "local"}
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        driver, marks = psutil.Popen(command("sweep", *job), env=os.environ | home, **pipes), {}
        for line in driver.stderr:
            if count := re.match(r"\[(\d+00)/", line):
                marks[int(count[1])] = time.monotonic(), sum(driver.cpu_times()[:2]), driver.memory_info().rss
        assert driver.wait() == 0
        exited = time.monotonic()
        run("-m", "raydp", "report", **home)
        reported = time.monotonic()
        stored = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    for first, last in ((100, 400), (700, 1000)):
        wall, busy = ((marks[last][kind] - marks[first][kind]) / (last - first) * 1000 for kind in (0, 1))
        row(f"{first}–{last}", f"{wall:.0f} ms", f"{busy:.0f} ms", f"{marks[last][2] / MIB:.0f} MiB")
    ending, report = exited - marks[1000][0], reported - exited
    print(f"\nEnding took {ending:.0f} s, and `raydp report` {report:.0f} s. The store holds {stored / MIB:.0f} MiB.")


def data() -> None:
    job = [
        "sweep",
        "lenet",
        f"workload={HERE.parent}/tests/support/models/large.py:build",
        "batch_size=1024",
        "epochs=1",
    ]
    job += ["accelerator=cpu", "share_devices=true"]
    with contextlib.closing(Side("benchmarks.warm", [THIS_HOST])) as side:
        for devices in (1, 4):
            memory = []
            for times in (1, 10):
                side.ask(words=[*job, f"devices={devices}", f"args.times={times}"])
                memory.append(replica_memory(os.getpid()) / MIB)
            row(
                devices,
                *(f"{each:,.0f} MiB" for each in memory),
                f"{(memory[1] - memory[0]) * MIB / (630_000 * 784):.2f}",
            )


def nodes() -> None:
    job = ["sweep", "lenet", f"workload={TOY}", "batch_size=16", "lr=0.1", "epochs=1", "seed=0,1,2,3,4,5,6,7,8,9"]
    with (
        contextlib.closing(Nodes(4, cpus=2)) as cluster,
        contextlib.closing(Side("benchmarks.warm", [THIS_HOST], CLUSTER=cluster.address)) as side,
    ):
        for devices in (2, 4, 8):
            _, *warm = (each["metrics"] for each in side.ask(words=[*job, f"devices={devices}"])["trials"])
            outside = sum(each["wall_seconds"] - each["sec_per_epoch"] for each in warm) / len(warm)
            row(devices, devices // 2, f"{outside:.2f} s")


def ranks() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(run("-m", "benchmarks.replay", RAYDP_HOME=folder, MLFLOW_TRACKING_URI=""), end="", flush=True)
