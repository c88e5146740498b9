"""Takes the measurements of `raydp doctor` and `raydp allreduce` inside a replica."""

import shutil
from collections.abc import Iterator

import pynvml
import torch

from raydp.cluster.messages import NodeFacts, TooLarge
from raydp.collectives.benchmark import measure
from raydp.collectives.protocol import Collective, gather
from raydp.collectives.request import BenchmarkRequest
from raydp.core.comparable import CollectiveResult
from raydp.core.memory import available_memory
from raydp.training.devices import Device
from raydp.workloads.archives import ARCHIVES, is_on_node

COPIES = 6  # input, result, expected values, their comparison, and room for the collective's own buffers


def node_facts(interface: str | None) -> NodeFacts:
    """Returns what `raydp doctor` checks on this node. `interface` is the one that has the node's Ray address."""
    try:
        shared_memory = shutil.disk_usage("/dev/shm").total
    except OSError:
        shared_memory = None
    data = tuple(name for name, archive in ARCHIVES.items() if is_on_node(archive))
    return NodeFacts(
        interface=interface,
        shared_memory_bytes=shared_memory,
        gpus=torch.cuda.device_count() if torch.cuda.is_available() else 0,
        driver=_driver_version(),
        cuda=torch.version.cuda,
        data=data,
    )


def _driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def benchmark(
    collective: Collective, device: Device, request: BenchmarkRequest, on_host: int, on_device: int
) -> Iterator[CollectiveResult | TooLarge | None]:
    """Yields the result for each size, and None now and then to show that it is alive.

    It ends with `TooLarge` at the first size that does not fit in memory. `on_host` and `on_device` are the largest
    numbers of ranks on one host and on one device.
    """
    for size in request.sizes:
        free = available_memory() / on_host
        if device.target.type == "cuda":
            torch.cuda.empty_cache()
            free = min(free, torch.cuda.mem_get_info(device.target)[0] / on_device)
        if gather(collective, [size * COPIES > free]).any():
            yield TooLarge(bytes=size)
            return
        yield (yield from measure(collective, device.target, device.synchronize, request, size))
