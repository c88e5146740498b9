"""The logger that carries raydp's messages to the user, and help with their wording."""

import contextlib
import logging
import sys

from raydp.core.secrets import without_passwords

logger = logging.getLogger("raydp")


class _Stderr(logging.Handler):
    """Prints to whatever `sys.stderr` is at the time, as the progress bars replace it while they are shown."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed pipe must not stop a sweep or its clean-up
            sys.stderr.write(f"{self.format(record)}\n")


def _hide_passwords(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_passwords(record.getMessage()), None
    return True


def show_messages() -> None:
    """Sends messages to stderr, unless the program has given the `raydp` logger a handler of its own."""
    logger.addFilter(_hide_passwords)
    logger.setLevel(logger.level or logging.INFO)
    if not logger.handlers:
        logger.addHandler(_Stderr())
        logger.propagate = False


def counted(amount: float, noun: str) -> str:
    """Returns a number with its noun, such as `1 trial` or `2 trials`."""
    return f"{amount:,} {noun}" if amount == 1 else f"{amount:,} {noun}s"
