"""A training step under raydp and under the plain loops."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from benchmarks.measuring import accelerator, compare, in_turns
from benchmarks.sides import THIS_HOST, Host, Side, our_step, peer_step

NAMES = {
    "stock": "stock DDP",
    "ddp": "tuned DDP",
    "bare": "bare loop",
    "defaults": "bare loop with PyTorch's defaults",
    "auto": "raydp",
    "shm": "raydp with shm",
}

GPU_STEPS = 230  # as many as an epoch at batch 256 has room for; a CPU's few would last milliseconds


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
    work |= {"lr": 0.01}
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
    one, two = [THIS_HOST], [THIS_HOST] * 2
    lenet = {"workload": "lenet", "batch_size": 256, "max_steps": GPU_STEPS if accelerator(1) == "cuda" else 40}
    with contextlib.closing(Side("benchmarks.warm", one)) as ours:
        seconds = measure(ours, ("stock", "bare", "auto"), one, accelerator(1), repeats, **lenet)
        compare("LeNet, 1 replica", seconds, "stock DDP", "raydp")
        compare("… of that, data path, layout and allocator", seconds, "stock DDP", "bare loop")
        compare("… and orchestration", seconds, "bare loop", "raydp")

        seconds = measure(ours, ("stock", "ddp", "auto"), two, accelerator(2), repeats, **lenet)
        compare("LeNet, 2 replicas", seconds, "stock DDP", "raydp")
        compare("… of that, data path, layout and allocator", seconds, "stock DDP", "tuned DDP")
        compare("… and orchestration", seconds, "tuned DDP", "raydp")

        resnet = {"workload": "resnet18", "batch_size": 32, "max_steps": GPU_STEPS if accelerator(1) == "cuda" else 8}
        seconds = measure(ours, ("bare", "auto"), one, accelerator(1), repeats, **resnet)
        compare("ResNet-18 at batch 32, 1 replica", seconds, "bare loop", "raydp")

        seconds = measure(ours, ("ddp", "shm"), two, "cpu", repeats, **lenet | {"batch_size": 64, "max_steps": 200})
        compare("LeNet at batch 64, 2 replicas", seconds, "tuned DDP", "raydp with shm")
        seconds = measure(ours, ("bare", "shm"), two, "cpu", repeats, **lenet | {"max_steps": 80})
        compare("LeNet, 2 replicas against two loops", seconds, "bare loop", "raydp with shm")


def on_one_gpu(repeats: int) -> None:
    if accelerator(1) != "cuda":
        raise SystemExit("The part `gpu` needs a GPU.")
    with contextlib.closing(Side("benchmarks.warm", [THIS_HOST])) as ours:
        for name, workload, steps in (("LeNet", "lenet", GPU_STEPS), ("ResNet-18", "resnet18", 60)):
            for precision in ("fp32", "tf32", "bf16"):
                peers = ("bare", "defaults") if precision == "fp32" else ("bare",)
                work = {"workload": workload, "batch_size": 256, "max_steps": steps, "precision": precision}
                seconds = measure(ours, (*peers, "auto"), [THIS_HOST], "cuda", repeats, **work)
                for peer in peers:
                    compare(f"{name} in {precision}", seconds, NAMES[peer], "raydp")
