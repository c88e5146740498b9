"""The base class of log formats. A new format is a subclass, and a line in `reading.READERS`."""

import abc
from collections.abc import Iterator

from raydp.core.comparable import ComparableRun
from raydp.logs.collector import Collector
from raydp.logs.runs import as_run, is_stray
from raydp.logs.text import Line


class Reader(abc.ABC):
    """Reads one format from one file. Most subclasses only add each step's figures to `self.collector`."""

    kind: str  # the format's name, which is stored with its runs
    description = ""  # how messages list the format, where `kind` does not say enough
    cues: tuple[str, ...] = ("",)  # to save time, the reader is offered no line until one of these texts is near

    def __init__(self, file_name: str) -> None:
        self.file_name, self.collector = file_name, Collector()

    @abc.abstractmethod
    def read(self, line: Line) -> bool:
        """Reads `line` if it is in this format, and returns whether it was. Raises `SkipLine` if it is unusable."""

    def runs(self) -> Iterator[ComparableRun]:
        """Yields the runs that were found, once every line has been read."""
        for records in self.collector.runs:
            run = as_run(records, self.kind)
            if (run.losses or run.rates or run.curves) and not is_stray(records):
                yield run

    def near_miss(self) -> str:
        """Returns a sentence on what was missing from a file that came close to this format, or an empty text."""
        return ""
