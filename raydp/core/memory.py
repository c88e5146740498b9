"""Reads how much memory this process may use. A container or a SLURM job has less than its machine."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from raydp.core.slurm import granted_memory

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# For each version of cgroups, by the name of its controller: the limit, the usage, and the usage's cached files.
_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def memory_limit() -> int:
    """Returns the number of bytes that this process and its peers on the node may use in all."""
    return min(limit for limit, _ in _limits())


def available_memory() -> int:
    """Returns how many of those bytes are free."""
    return max(0, min(limit - used for limit, used in _limits()))


def _limits() -> Iterator[tuple[int, int]]:
    """Yields each limit on this process with what is in use of it."""
    machine = psutil.virtual_memory()
    yield machine.total, machine.total - machine.available
    if granted := granted_memory():  # which not every cluster enforces with a cgroup
        yield granted, psutil.Process().memory_info().rss
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _FILES:
            limit, usage, cached = _FILES[controller]
            for group in (Path(path), *Path(path).parents):
                folder = CGROUPS / controller / group.relative_to("/")
                with contextlib.suppress(OSError, ValueError):  # a container hides the group, or its limit is `max`
                    most = int((folder / limit).read_text())
                    amounts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield most, int((folder / usage).read_text()) - sum(int(amounts.get(name, 0)) for name in cached)
