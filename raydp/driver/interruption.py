"""Makes Ctrl-C and SIGTERM one exception, which is raised once so that cleaning up is not itself interrupted."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number
        self.result: Any = None  # what had been done by then


@contextmanager
def interruptible() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(number: int, _: object) -> None:
        for each in before:
            signal.signal(each, lambda *_: None)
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
