"""Reads the lines that the user's own regular expression matches."""

import re

from raydp.core.errors import InputError
from raydp.core.fields import to_number
from raydp.logs import figures
from raydp.logs.reader import Reader
from raydp.logs.text import Line, SkipLine

_STEP_MS = figures.speed(1, figures.Speed("steps", seconds=1e-3))
_FIGURES = {"loss": figures.LOSS, "rate": figures.RATE, "seconds": figures.STEP_SECONDS, "ms": _STEP_MS}
_GROUPS = {*_FIGURES, "step", "epoch", "rank"}


class PatternReader(Reader):
    """Reads the named groups of the user's regular expression. It is used alone, in place of the other readers."""

    kind = "pattern"

    def __init__(self, file_name: str, pattern: str) -> None:
        super().__init__(file_name)
        try:
            self._pattern = re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"--pattern: not a regular expression: {error}.") from None
        names = self._pattern.groupindex.keys()
        if not names & _FIGURES.keys() or names - _GROUPS:
            rule = "needs the group loss, rate, seconds or ms; step, epoch and rank are the only others"
            raise InputError(rf"--pattern: {rule}. For example: 'it (?P<step>\d+) L=(?P<loss>\S+)'.")
        self._last_match: dict[str, str] = {}

    def read(self, line: Line) -> bool:
        """Reads a line that the pattern matches, with or without its launcher's prefix."""
        found = self._pattern.search(line.text) or (line.source and self._pattern.search(f"{line.source} {line.text}"))
        if not found:
            return False
        groups = self._last_match = {name: text for name, text in found.groupdict().items() if text}
        try:
            values = {figure: to_number(groups[name]) for name, figure in _FIGURES.items() if name in groups}
            step, epoch = (to_number(groups[name]) if name in groups else None for name in ("step", "epoch"))
        except ValueError:
            raise SkipLine("--pattern matched something that is not a number") from None
        if step is not None and not step.is_integer():
            raise SkipLine("its step is not a whole number")
        if values:
            step = None if step is None else int(step)
            self.collector.add(step, values, epoch, groups.get("rank", line.source)).is_sure = True
        return bool(values)

    def near_miss(self) -> str:
        """Returns what the pattern matched, if anything."""
        groups = ", ".join(f"{name}={text[:40]!r}" for name, text in self._last_match.items())
        return f"--pattern last matched {groups}." if groups else "--pattern matches no line."
