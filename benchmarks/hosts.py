"""On two hosts made of namespaces, with a shaped link between them: a step beside DDP's, and `raydp predict`."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

from benchmarks import steps
from benchmarks.measuring import compare, in_turns, lend_data, ratio, row
from benchmarks.sides import Host, Side, our_step
from tests.support.lab import Lab
from tests.support.laptop import Laptop

CONVOLVING = "from torch import conv2d, rand\na, b = rand(32, 64, 28, 28), rand(64, 64, 3, 3)\nwhile 1: conv2d(a, b)"
WORK = {"lenet": (256, 30), "resnet18": (64, 4)}  # the global batch, and the steps of a turn


def in_namespaces(part: str, repeats: int) -> None:
    """All that the hosts start ends with these."""
    namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("sshd") or subprocess.run([*namespaces, "true"], capture_output=True).returncode:
        print("Two hosts need root, namespaces and sshd, so that part is left out.", file=sys.stderr)
        return
    words = [sys.executable, "-m", "benchmarks.hosts", part, str(repeats)]
    subprocess.run([*namespaces, "sh", "-c", '"$@"; exit $?', "sh", *words], check=True)


@contextlib.contextmanager
def two_hosts() -> Iterator[tuple[Lab, list[Host], Side]]:
    with tempfile.TemporaryDirectory() as folder:
        laptop = Laptop(Path(folder))
        with contextlib.closing(laptop.lab):
            for index in range(2):
                lend_data(Path(folder, f"host{index}/home/raydp_results"))
            laptop.ray("up", "-y", laptop.file)
            hosts = laptop.lab.shells()
            with contextlib.closing(Side("benchmarks.warm", hosts[:1], CLUSTER="auto")) as ours:
                yield laptop.lab, hosts, ours


def against_ddp(repeats: int) -> None:
    with two_hosts() as (lab, hosts, ours):
        lab.shape("1gbit")
        work = {"workload": "resnet18", "batch_size": 64, "max_steps": 8}
        seconds = steps.measure(ours, ("ddp", "auto"), hosts, "cpu", repeats, **work)
    compare("ResNet-18 at batch 64, two hosts at 1 Gbit/s", seconds, "tuned DDP", "raydp")


def predicted_step(ours: Side, neighbour: psutil.Process, network: str, batch_size: int, **keys: object) -> float:
    """From one replica at the batch that each of two would get.

    These hosts are two cores of one machine, which slow each other as real hosts would not. So the other core computes
    meanwhile, as it does in the measured run.
    """
    words = [f"{name}={value}" for name, value in keys.items()]
    neighbour.resume()
    sweep = ours.ask(words=["sweep", "lenet", "devices=1", f"batch_per_device={batch_size // 2}", *words])
    neighbour.suspend()
    forecast = ours.ask(words=["predict", sweep["sweep_id"], "--devices", "2", "--network", network])
    return batch_size / forecast["predictions"][0]["samples_per_sec"]


def prediction(repeats: int) -> None:
    neighbour = psutil.Popen([sys.executable, "-c", CONVOLVING], env=os.environ | {"OMP_NUM_THREADS": "1"})
    neighbour.suspend()  # it ends with the namespace
    with two_hosts() as (lab, _, ours):
        our_step(ours, devices=2, devices_per_node=1, batch_size=64, lr=0.01, max_steps=4)  # starts the replicas
        for rate, largest in (("1gbit", "16M"), ("100mbit", "4M")):
            lab.shape(rate)
            words = f"allreduce -b 16 -e {largest} -f 4 -n 3 -w 1 --devices-per-node 1".split()
            curve = ours.ask(words=words)["run_id"]
            for workload, (batch, length) in WORK.items():
                keys = {"workload": workload, "batch_size": batch, "max_steps": length, "lr": 0.01, "test_samples": 2}
                sides = {
                    "predicted": partial(predicted_step, ours, neighbour, curve, **keys),
                    "measured": partial(our_step, ours, devices=2, devices_per_node=1, **keys),
                }
                predicted, measured = in_turns(sides, repeats).values()
                rates = (f"{batch / statistics.median(each):,.1f}" for each in (predicted, measured))
                row(workload, rate, *rates, ratio(measured, predicted))


if __name__ == "__main__":
    {"ddp": against_ddp, "prediction": prediction}[sys.argv[1]](int(sys.argv[2]))
