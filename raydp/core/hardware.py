"""Reads facts about this machine that need neither torch nor Ray."""

import os
import platform
import re
from pathlib import Path

import psutil


def from_proc(path: str, pattern: str) -> str | None:
    """Returns the first group that `pattern` matches in a file of Linux's `/proc`, or None."""
    try:
        found = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return found[1] if found else None


def processor_name() -> str:
    """Returns the model name of the processor."""
    return from_proc("/proc/cpuinfo", r"model name\s*: (.*)") or platform.processor() or platform.machine()


def usable_cores() -> int:
    """Returns the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def interface_of(address: str) -> str | None:
    """Returns the name of the network interface that has `address`, if any does."""
    interfaces = psutil.net_if_addrs().items()
    return next((str(name) for name, entries in interfaces if any(each.address == address for each in entries)), None)
