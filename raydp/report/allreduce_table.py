"""The table of `raydp allreduce`, laid out as nccl-tests has it so that the same scripts read both."""

import statistics
from collections.abc import Sequence

from raydp.collectives.request import BenchmarkRequest
from raydp.core.comparable import CollectiveResult, CollectiveTiming
from raydp.core.records import RankInfo

_WIDTHS = (12, 13, 9, 7, 7, *(10, 9, 9, 7) * 2)


def _cells(*cells: object) -> str:
    return "".join(f" {cell!s:>{width}}" for cell, width in zip(cells, _WIDTHS, strict=True))


def header(request: BenchmarkRequest, seats: Sequence[RankInfo], collective: str) -> str:
    lines = [
        f"# raydp all_reduce_perf over {collective}: minBytes {request.sizes[0]} maxBytes {request.sizes[-1]} "
        f"warmup iters: {request.warmup} iters: {request.iterations} validation: {request.checks}",
        "#",
        "# Using devices",
    ]
    for rank, seat in enumerate(seats):
        index = sum(other.node_id == seat.node_id for other in seats[:rank])
        lines.append(f"#  Rank {rank:>2} on {seat.host} device {index:>2} {seat.device}")
    names = _cells("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2)
    units = _cells("(B)", "(elements)", "", "", "", *("(us)", "(GB/s)", "(GB/s)", "") * 2)
    return "\n".join([*lines, "#", f"#{'out-of-place':>79}{'in-place':>37}", f"#{names[1:]}", f"#{units[1:].rstrip()}"])


def line(row: CollectiveResult) -> str:
    def timing(each: CollectiveTiming) -> list[object]:
        # Four decimals, as two would show an Ethernet link as 0.01.
        return [
            f"{each.time_us:.1f}",
            f"{each.algbw:.4f}",
            f"{each.busbw:.4f}",
            "N/A" if each.wrong is None else each.wrong,
        ]

    assert row.in_place
    return _cells(row.bytes, row.count, row.type, row.redop, -1, *timing(row.out_of_place), *timing(row.in_place))


def footer(rows: Sequence[CollectiveResult]) -> str:
    timings = [timing for row in rows for timing in (row.out_of_place, row.in_place) if timing]
    wrong = sum(timing.wrong or 0 for timing in timings)
    average = statistics.fmean([timing.busbw for timing in timings] or [0])
    return f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}\n# Avg bus bandwidth    : {average:.4f}\n#"
