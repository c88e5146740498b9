"""The base class of log formats. A new format is a subclass, and a line in `reading.READERS`."""

import abc
from collections.abc import Iterator

from raydp.core.comparable import ComparableRun
from raydp.logs.collector import Collector
from raydp.logs.text import Line


class Reader(abc.ABC):
    """Reads one format from one file. Most subclasses only add each step's `loss` or `rate` to `self.collector`."""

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
        for name, steps in self.collector.runs:
            # A log does not say whether the rate that a rank prints is its own or that of all ranks.
            unit = "samples/s" if len(steps.sources) == 1 else "samples/s as one rank prints it"
            run = steps.as_run(name=name, kind=self.kind, rate_unit=unit)
            if run.losses or run.rates:
                yield run
