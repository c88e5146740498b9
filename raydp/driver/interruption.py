"""Turns Ctrl-C and SIGTERM into one exception."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

CLEAN_UP_SECONDS = 5.0  # in which a second signal is ignored


class Interrupted(KeyboardInterrupt):
    """The command got SIGINT or SIGTERM."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number
        self.outcome: Any = None  # of the trials that had run by then


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes either signal raise `Interrupted` inside the block. Outside the main thread it does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    raised_at = -math.inf

    def interrupt(number: int, _: object) -> None:
        nonlocal raised_at
        if time.monotonic() - raised_at > CLEAN_UP_SECONDS:
            raised_at = time.monotonic()
            raise Interrupted(number)

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in before:
        signal.signal(number, interrupt)
    try:
        yield
    except SystemExit as error:
        if error.code != signal.SIGTERM:
            raise
        raise Interrupted(signal.SIGTERM) from None  # Ray's own handler, while Ray starts
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
