"""Turns Ctrl-C, SIGTERM and SIGHUP into one exception."""

import math
import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

CLEAN_UP_SECONDS = 5.0  # in which a second signal is ignored


class Interrupted(KeyboardInterrupt):
    """The command got SIGINT, SIGTERM or SIGHUP."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number
        self.outcome: Any = None  # of the trials that had run by then


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes those signals raise `Interrupted` inside the block. Outside the main thread it does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    raised_at = -math.inf

    def interrupt(number: int, _: object) -> None:
        nonlocal raised_at
        if time.monotonic() - raised_at > CLEAN_UP_SECONDS:
            raised_at = time.monotonic()
            drop_closed_output()
            raise Interrupted(number)

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    if (on_hangup := signal.getsignal(signal.SIGHUP)) != signal.SIG_IGN:  # under nohup, the sweep goes on
        before[signal.SIGHUP] = on_hangup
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


def drop_closed_output() -> None:
    """Points stdout and stderr at /dev/null if their terminal or pipe has closed, so that printing cannot raise."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLHUP | select.POLLERR)
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        for descriptor, _ in outputs.poll(0):
            os.dup2(nowhere.fileno(), descriptor)
