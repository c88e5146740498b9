"""What must not grow faster than the job: with the trials, the data, the nodes and the ranks."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measuring import HERE, row, run
from benchmarks.sides import THIS_HOST, Side
from tests.helpers import TOY, command
from tests.models.large import replica_memory
from tests.nodes import Nodes

MIB = 2**20


def trials(_: int) -> None:
    for count in (100, 1000):
        seeds = ",".join(map(str, range(count // 4)))
        job = ["lenet", f"workload={TOY}", "batch_size=16", "epochs=1", f"seed={seeds}", "accelerator=cpu"]
        with tempfile.TemporaryDirectory() as folder:
            home = {"RAYDP_HOME": folder, "MLFLOW_TRACKING_URI": "", "RAY_ADDRESS": "local"}
            pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
            driver, marks = psutil.Popen(command("sweep", *job), env=os.environ | home, **pipes), []
            for line in driver.stderr:
                if line.startswith(("[1/", f"[{count}/")):
                    marks.append((time.monotonic(), sum(driver.cpu_times()[:2]), driver.memory_info().rss))
            assert driver.wait() == 0
            (began, used, _), (ended, busy, memory) = marks
            finished = time.monotonic()
            stored = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
            run("-m", "raydp", "report", **home)
            each = (f"{seconds / (count - 1) * 1000:.0f} ms" for seconds in (ended - began, busy - used))
            sizes = f"{memory / MIB:.0f} MiB", f"{stored / count / 1024:.0f} KiB"
            row(count, *each, *sizes, f"{finished - ended:.1f} s", f"{time.monotonic() - finished:.1f} s")


def data(_: int) -> None:
    job = ["sweep", "lenet", f"workload={HERE.parent}/tests/models/large.py:build", "batch_size=1024", "epochs=1"]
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


def nodes(_: int) -> None:
    job = ["sweep", "lenet", f"workload={TOY}", "batch_size=16", "lr=0.1", "epochs=1", "seed=0,1,2,3,4,5,6,7,8,9"]
    with (
        contextlib.closing(Nodes(4, cpus=2)) as cluster,
        contextlib.closing(Side("benchmarks.warm", [THIS_HOST], CLUSTER=cluster.address)) as side,
    ):
        for devices in (2, 4, 8):
            _, *warm = (each["metrics"] for each in side.ask(words=[*job, f"devices={devices}"])["trials"])
            outside = sum(each["wall_seconds"] - each["sec_per_epoch"] for each in warm) / len(warm)
            row(devices, devices // 2, f"{outside:.2f} s")


def ranks(_: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(run("-m", "benchmarks.replay", RAYDP_HOME=folder, MLFLOW_TRACKING_URI=""), end="", flush=True)
