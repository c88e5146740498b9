"""Measures for how long other processes keep a replica off its cores. Only Linux tells."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

Usage = dict[str, tuple[float, float]]  # by process, the seconds that it has run, and that it has waited for a core


def core_usage(workers: Iterable[int]) -> Usage:
    """Returns the usage so far of the calling thread, and of the loader workers with those process ids."""
    usage = {}
    for process in ("thread-self", *map(str, workers)):
        with contextlib.suppress(OSError):
            running, waiting, _ = Path("/proc", process, "schedstat").read_text().split()
            usage[process] = int(running) / 1e9, int(waiting) / 1e9
    return usage


def lost_seconds(before: Usage, after: Usage) -> float:
    """Returns the longest wait for a core in between that the replica's own processes cannot have caused.

    Two processes share a core fairly, so the wait that one causes the other is at most the shorter of their run times.
    """
    ran, waited = ({name: now[n] - before.get(name, (0, 0))[n] for name, now in after.items()} for n in (0, 1))
    own = {name: sum(min(ran[name], ran[other]) for other in ran if other != name) for name in ran}
    return max([0.0, *(waited[name] - own[name] for name in ran)])
