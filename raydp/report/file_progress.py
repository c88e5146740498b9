"""Shows how much of a large file has been read."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import progress as bars
from rich.console import Console

MIN_BYTES = 2**20  # a smaller file is read before a bar could be seen


@contextlib.contextmanager
def file_progress(path: Path) -> Iterator[Callable[[int], object]]:
    """Shows a bar on stderr if that is a terminal. It yields a function that takes the number of bytes read so far."""
    size = path.stat().st_size if os.path.isfile(path) else 0
    if size < MIN_BYTES or not sys.stderr.isatty():
        yield lambda _: None
        return
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(bar_width=20), bars.DownloadColumn()
    with bars.Progress(*columns, bars.TimeRemainingColumn(), console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(f"Reading {path.name}", total=size)
        yield lambda done: progress.update(task, completed=done)
