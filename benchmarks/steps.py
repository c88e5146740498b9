"""A training step under raydp and under the plain loops."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from benchmarks.measuring import accelerator, compare, in_turns
from benchmarks.sides import THIS_HOST, Host, Side, our_step, peer_step

NAMES = {"stock": "stock DDP", "ddp": "tuned DDP", "bare": "bare loop", "auto": "raydp", "shm": "raydp with shm"}


def measure(
    ours: Side, sides: Sequence[str], hosts: Sequence[Host], on: str, repeats: int, **work: Any
) -> dict[str, list[float]]:
    """Returns the seconds of a step in each turn, for each of `sides`, which name a plain loop or a collective."""
    variables = {
        "ACCELERATOR": on,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if THIS_HOST in hosts else "eth0",
    }
    own = {"devices": len(hosts), "devices_per_node": hosts.count(hosts[0]), "accelerator": on, "test_samples": 2}
    work |= {"lr": 0.01} | ({"max_steps": 230} if on == "cuda" else {})  # a GPU's turn would last milliseconds
    with contextlib.ExitStack() as stack:
        turns = {}
        for side in sides:
            if side in ("auto", "shm"):
                turns[NAMES[side]] = partial(our_step, ours, collective=side, **own, **work)
            else:
                peer = stack.enter_context(contextlib.closing(Side("benchmarks.peers.loops", hosts, **variables)))
                turns[NAMES[side]] = partial(peer_step, peer, loop=side, **work)
        return {name: seconds[1:] for name, seconds in in_turns(turns, repeats + 1).items()}  # the first is cold


def main(repeats: int) -> None:
    one, two, lenet = [THIS_HOST], [THIS_HOST] * 2, {"workload": "lenet", "batch_size": 256, "max_steps": 40}
    with contextlib.closing(Side("benchmarks.warm", one)) as ours:
        seconds = measure(ours, ("stock", "bare", "auto"), one, accelerator(1), repeats, **lenet)
        compare("LeNet, 1 replica", seconds, "stock DDP", "raydp")
        compare("… of that, data path, layout and allocator", seconds, "stock DDP", "bare loop")
        compare("… and orchestration", seconds, "bare loop", "raydp")

        seconds = measure(ours, ("stock", "ddp", "auto"), two, accelerator(2), repeats, **lenet)
        compare("LeNet, 2 replicas", seconds, "stock DDP", "raydp")
        compare("… of that, data path, layout and allocator", seconds, "stock DDP", "tuned DDP")
        compare("… and orchestration", seconds, "tuned DDP", "raydp")

        resnet = {"workload": "resnet18", "batch_size": 32, "max_steps": 8}
        seconds = measure(ours, ("bare", "auto"), one, accelerator(1), repeats, **resnet)
        compare("ResNet-18 at batch 32, 1 replica", seconds, "bare loop", "raydp")

        seconds = measure(ours, ("ddp", "shm"), two, "cpu", repeats, **lenet | {"batch_size": 64, "max_steps": 200})
        compare("LeNet at batch 64, 2 replicas", seconds, "tuned DDP", "raydp with shm")
        seconds = measure(ours, ("bare", "shm"), two, "cpu", repeats, **lenet | {"max_steps": 80})
        compare("LeNet, 2 replicas against two loops", seconds, "bare loop", "raydp with shm")
