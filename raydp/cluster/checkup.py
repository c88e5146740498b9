"""What `raydp doctor` measures inside a replica."""

import shutil
import statistics
import time

import torch

from raydp.cluster.messages import NodeFacts
from raydp.collectives.protocol import Collective, barrier
from raydp.training.devices import Device
from raydp.workloads.archives import ARCHIVES, is_on_node


def node_facts(interface: str | None) -> NodeFacts:
    try:
        shared_memory = shutil.disk_usage("/dev/shm").total
    except OSError:
        shared_memory = None
    data = tuple(name for name, archive in ARCHIVES.items() if is_on_node(archive))
    return NodeFacts(interface, shared_memory, torch.cuda.device_count(), data)


def allreduce_seconds(collective: Collective, device: Device, size_bytes: int) -> float:
    """The median of a few sums, each of which is checked."""
    seconds = []
    for _ in range(5):
        values = torch.full((size_bytes // 4,), collective.rank + 1.0, device=device.target)
        device.synchronize()
        barrier(collective)
        began = time.perf_counter()
        collective.allreduce(values)
        device.synchronize()
        seconds.append(time.perf_counter() - began)
        if not bool((values == collective.size * (collective.size + 1) / 2).all()):
            raise RuntimeError(f"an allreduce of {size_bytes:,} bytes gave wrong values.")
    return statistics.median(seconds)
