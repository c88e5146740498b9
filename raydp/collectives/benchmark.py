"""Times an allreduce of one size, and checks every value of its result."""

import time
from collections.abc import Callable, Generator

import torch

from raydp.collectives.protocol import COMBINE, Collective, Op, barrier, gather
from raydp.collectives.request import TYPES, BenchmarkRequest
from raydp.core.comparable import CollectiveResult, CollectiveTiming

_IDENTITY = {"sum": 0, "prod": 1, "max": 0, "min": 100}


def measure(
    collective: Collective, device: torch.device, sync: Callable[[], None], request: BenchmarkRequest, size_bytes: int
) -> Generator[None, None, CollectiveResult]:
    """Times an allreduce of `size_bytes`, out of place and then in place, and returns both timings.

    It is a generator, which yields every few seconds to show that it is alive. `sync` waits until the device has
    finished its work. Each time is that of the slowest rank.
    """
    dtype = getattr(torch, TYPES[request.type][0])
    count = size_bytes // dtype.itemsize
    nbytes = count * dtype.itemsize
    op: Op = "sum" if request.op == "avg" else request.op

    def tiled(pattern: torch.Tensor) -> torch.Tensor:
        return pattern.to(device, dtype).repeat(-(-count // len(pattern)))[:count]

    def averaged(tensor: torch.Tensor) -> torch.Tensor:
        if request.op == "avg":
            tensor.div_(collective.size, rounding_mode=None if dtype.is_floating_point else "trunc")
        return tensor

    own, expected = _patterns(collective, op)
    source, result = tiled(own), tiled(own)

    def allreduce(in_place: bool) -> None:
        if not in_place:  # torch's collectives work in place, so this is what keeping the input costs
            result.copy_(source)
        collective.allreduce(result, op)
        averaged(result)

    timings = []
    for in_place in (False, True):
        for _ in range(request.warmup):
            allreduce(in_place)
            yield
        sync()
        barrier(collective)
        allreduce(in_place)  # ranks leave the host's barrier far less evenly than a device's collective
        sync()
        began = yielded_at = time.perf_counter()
        for _ in range(request.iterations):
            allreduce(in_place)
            if time.perf_counter() - yielded_at > 5:
                yield
                yielded_at = time.perf_counter()
        sync()
        seconds = (time.perf_counter() - began) / request.iterations
        wrong = 0
        for _ in range(request.checks):
            result.copy_(source if in_place else torch.zeros_like(source))
            allreduce(in_place)
            wrong += int(torch.count_nonzero(result != averaged(tiled(expected))))
        by_rank = gather(collective, [seconds, wrong])
        slowest = by_rank[:, 0].max().item()
        algbw = nbytes / slowest / 1e9
        busbw = algbw * 2 * (collective.size - 1) / collective.size
        total_wrong = int(by_rank[:, 1].sum()) if request.checks else None
        timings.append(CollectiveTiming(time_us=slowest * 1e6, algbw=algbw, busbw=busbw, wrong=total_wrong))
    return CollectiveResult(
        bytes=nbytes, count=count, type=request.type, redop=request.op, out_of_place=timings[0], in_place=timings[1]
    )


def _patterns(collective: Collective, op: Op) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the repeating pattern of this rank's input, and that of the expected result.

    Two ranks give each element a small value and the others give the identity of `op`. So the result is exact in every
    dtype, in any order and for any number of ranks.
    """
    index, size = torch.arange(15 * collective.size), collective.size
    first, second = index // size % 5 + 4, index // size % 3 + 1
    own = torch.where(index % size == collective.rank, first, _IDENTITY[op])
    if size == 1:
        return own, own
    return torch.where((index + 1) % size == collective.rank, second, own), COMBINE[op](first, second)
