"""Records when this process waits for other ranks, so that the driver can find the rank that hangs."""

import contextlib
from collections.abc import Iterator

SPIN_SECONDS = 0.01  # waking a sleeping process takes longer than a small allreduce

_waits: list[None] = []  # one entry for each wait in progress; appending and popping are safe across threads


@contextlib.contextmanager
def waiting_for_peers() -> Iterator[None]:
    """Marks a block or a function that cannot end until the other ranks have reached the same point."""
    _waits.append(None)
    try:
        yield
    finally:
        _waits.pop()


def is_waiting_for_peers() -> bool:
    """Returns whether any thread of this process is in such a block."""
    return bool(_waits)
