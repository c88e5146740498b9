"""Marks the times when this process waits for other ranks, which tells the rank that hangs from those it holds up."""

import contextlib
from collections.abc import Iterator

_waits: list[None] = []  # one entry for each wait in progress; appending and popping are safe across threads


@contextlib.contextmanager
def waiting_for_peers() -> Iterator[None]:
    """Marks a block or a function that cannot end until the other ranks have got as far."""
    _waits.append(None)
    try:
        yield
    finally:
        _waits.pop()


def is_waiting_for_peers() -> bool:
    """Returns whether any thread of this process is in such a block."""
    return bool(_waits)
