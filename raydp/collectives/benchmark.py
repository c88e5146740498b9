"""Times an allreduce of one size, and checks every value of its result."""

import time
from collections.abc import Callable, Generator

import torch

from raydp.collectives.protocol import COMBINE, Collective, Op, barrier, gather
from raydp.collectives.request import TYPES, BenchmarkRequest
from raydp.core.comparable import CollectiveResult, CollectiveTiming

_IDENTITY = {"sum": 0, "prod": 1, "max": 0, "min": 100}


def measure(
    collective: Collective, target: torch.device, wait: Callable[[], None], request: BenchmarkRequest, size_bytes: int
) -> Generator[None, None, CollectiveResult]:
    """Yields now and then, to show that it is alive. `wait` returns when the device has finished."""
    dtype = getattr(torch, TYPES[request.type][0])
    count = size_bytes // dtype.itemsize
    op: Op = "sum" if request.op == "avg" else request.op

    def filled(period: torch.Tensor) -> torch.Tensor:
        return period.to(target, dtype).repeat(-(-count // len(period)))[:count]

    def averaged(tensor: torch.Tensor) -> torch.Tensor:
        if request.op == "avg":
            tensor.div_(collective.size, rounding_mode=None if dtype.is_floating_point else "trunc")
        return tensor

    own, combined = _values(collective, op)
    source, result = filled(own), filled(own)

    def once(in_place: bool) -> None:
        if not in_place:  # torch's collectives work in place, so this is what keeping the input costs
            result.copy_(source)
        collective.allreduce(result, op)
        averaged(result)

    timings = []
    for in_place in (False, True):
        for _ in range(request.warmup):
            once(in_place)
            yield
        wait()
        barrier(collective)
        began = said = time.perf_counter()
        for _ in range(request.iterations):
            once(in_place)
            if time.perf_counter() - said > 5:
                yield
                said = time.perf_counter()
        wait()
        seconds = (time.perf_counter() - began) / request.iterations
        wrong = 0
        for _ in range(request.checks):
            result.copy_(source if in_place else torch.zeros_like(source))
            once(in_place)
            wrong += int(torch.count_nonzero(result != averaged(filled(combined))))
        slowest, all_wrong = (ranks := gather(collective, [seconds, wrong]))[:, 0].max().item(), int(ranks[:, 1].sum())
        algbw = count * dtype.itemsize / slowest / 1e9
        busbw = algbw * 2 * (collective.size - 1) / collective.size
        timings.append(
            CollectiveTiming(
                time_us=slowest * 1e6, algbw=algbw, busbw=busbw, wrong=all_wrong if request.checks else None
            )
        )
    return CollectiveResult(count * dtype.itemsize, count, request.type, request.op, *timings)


def _values(collective: Collective, op: Op) -> tuple[torch.Tensor, torch.Tensor]:
    """One period of this rank's input, and of the result.

    Two ranks give each element a small value and the rest give none, so that the result is exact in every
    type, in any order and for any number of ranks.
    """
    index, size = torch.arange(15 * collective.size), collective.size
    first, second = index // size % 5 + 4, index // size % 3 + 1
    own = torch.where(index % size == collective.rank, first, _IDENTITY[op])
    if size == 1:
        return own, own
    return torch.where((index + 1) % size == collective.rank, second, own), COMBINE[op](first, second)
