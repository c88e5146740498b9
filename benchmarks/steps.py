"""A training step under raydp and under the plain loops."""

import contextlib
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from benchmarks.measuring import MLP, accelerator, compare, in_turns
from benchmarks.sides import THIS_HOST, Host, Side, our_step, peer_step

NAMES = {
    "stock": "stock DDP",
    "ddp": "tuned DDP",
    "bare": "bare loop",
    "auto": "raydp",
    "gloo": "raydp with Gloo",
    "shm": "raydp with shm",
    "compile": "raydp with compile",
}
OURS = {"auto": {}, "gloo": {"collective": "gloo"}, "shm": {"collective": "shm"}, "compile": {"compile": "true"}}

GPU_STEPS = 230  # as many as an epoch at batch 256 has room for; a CPU's few would last milliseconds


def start_peer(hosts: Sequence[Host], on: str) -> contextlib.closing[Side]:
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo" if THIS_HOST in hosts else "eth0"}
    return contextlib.closing(Side("benchmarks.peers.loops", hosts, ACCELERATOR=on, **variables))


def measure(
    ours: Side,
    sides: Sequence[str],
    hosts: Sequence[Host],
    on: str,
    repeats: int,
    bare: Side | None = None,
    **work: Any,
) -> dict[str, list[float]]:
    """Returns the seconds of a step in each turn, for each of `sides`, which are keys of `NAMES`.

    `bare` is a peer that is already running, for the bare loop.
    """
    own = {"devices": len(hosts), "devices_per_node": hosts.count(hosts[0]), "accelerator": on, "test_samples": 2}
    work = {"lr": 0.01, "data": "fashion-mnist"} | work
    with contextlib.ExitStack() as stack:
        turns = {}
        for side in sides:
            if side in OURS:
                turns[NAMES[side]] = partial(our_step, ours, **OURS[side], **own, **work)
            else:
                peer = bare if side == "bare" and bare else stack.enter_context(start_peer(hosts, on))
                turns[NAMES[side]] = partial(peer_step, peer, loop=side, **work)
        for cold_turn in turns.values():
            cold_turn()
        return in_turns(turns, repeats)


def on_cpus(repeats: int) -> None:
    one, two = [THIS_HOST], [THIS_HOST] * 2
    lenet = {"workload": "lenet", "batch_size": 256, "max_steps": 40}
    with contextlib.closing(Side("benchmarks.warm", one)) as ours:
        seconds = measure(ours, ("bare", "auto"), one, "cpu", 6 * repeats, workload=MLP, batch_size=64, max_steps=500)
        compare("MLP at batch 64, 1 replica", seconds, "bare loop", "raydp")

        seconds = measure(ours, ("stock", "bare", "auto"), one, "cpu", repeats, **lenet)
        for peer in ("stock DDP", "bare loop"):
            compare("LeNet, 1 replica", seconds, peer, "raydp")

        seconds = measure(ours, ("stock", "auto"), two, "cpu", repeats, **lenet)
        compare("LeNet, 2 replicas", seconds, "stock DDP", "raydp")
        for batch, steps in ((256, 30), (64, 70)):
            work = lenet | {"batch_size": batch, "max_steps": steps}
            seconds = measure(ours, ("gloo", "ddp", "shm"), two, "cpu", 4 * repeats, **work)
            for side in ("raydp with Gloo", "raydp with shm"):
                compare(f"LeNet at batch {batch}, 2 replicas", seconds, "tuned DDP", side)


def on_gpus(repeats: int) -> None:
    """Its data is synthetic, so it needs no network."""
    if accelerator(1) != "cuda":
        raise SystemExit("The part `gpu` needs a GPU.")
    one = [THIS_HOST]
    lenet = {"workload": "lenet", "data": "synthetic", "batch_size": 256, "max_steps": GPU_STEPS}
    resnet18 = lenet | {"workload": "resnet18", "max_steps": 60}
    resnet50 = lenet | {"workload": "resnet50", "batch_size": 64, "max_steps": 40}
    with contextlib.closing(Side("benchmarks.warm", one)) as ours, start_peer(one, "cuda") as bare:
        sides = "stock", "bare", "auto", "compile"
        seconds = measure(ours, sides, one, "cuda", repeats, bare, **lenet, precision="stock")
        for peer, side in itertools.product(("stock DDP", "bare loop"), ("raydp", "raydp with compile")):
            compare("LeNet in stock", seconds, peer, side)
        for name, work, precisions in (
            ("LeNet", lenet, ("fp32", "tf32", "bf16")),
            ("ResNet-18", resnet18, ("fp32", "tf32", "bf16")),
            ("ResNet-50", resnet50, ("bf16",)),
        ):
            for precision in precisions:
                seconds = measure(ours, ("bare", "auto"), one, "cuda", repeats, bare, **work, precision=precision)
                compare(f"{name} in {precision}", seconds, "bare loop", "raydp")
        for name, work in (("LeNet", lenet), ("ResNet-50", resnet50)) if accelerator(2) == "cuda" else ():
            seconds = measure(ours, ("ddp", "auto"), one * 2, "cuda", repeats, **work, precision="bf16")
            compare(f"{name} in bf16, 2 GPUs", seconds, "tuned DDP", "raydp")
