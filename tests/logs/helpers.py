"""Reads a log that a test has as text."""

import tempfile
from pathlib import Path

from hypothesis import settings

from raydp.logs.reading import read_log

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def read(content, name="log", **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(Path(folder, name), **options)


def only(content, name="log", **options):
    (run,) = read(content, name, **options)[0]
    return run
