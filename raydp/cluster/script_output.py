"""Reads what one rank of a script prints: it finds the metric there, and keeps the text without its secrets."""

import re
from collections.abc import Collection
from pathlib import Path

from raydp.core.metric import Found, Metric, is_progress_bar, lines_of, names_in
from raydp.core.secrets import without_secrets

KEPT_BYTES = 2**20  # the first quarter of them from the start, and the rest from the end
LAST_LINES = 25
MAX_LINE = 4000
MAX_NAMES = 30
_READ_BYTES = 16 * 2**20  # of what is printed between two steps, only the end is searched
_CPP_FRAME = re.compile(r"^(\[rank\d+\]: ?)?frame #\d+: .*[(\[]0x[\da-f]+.*\n", re.M)  # dozens follow a GPU's error
_TORCH_WARNING = re.compile(r"(\[rank\d+\]:)?\[?[WEI]\d{3,4} |\S+\.py:\d+: \w*Warning")


class ScriptOutput:
    """The file that has a rank's stdout and stderr."""

    def __init__(self, path: Path, metric: Metric | None, secrets: Collection[str]) -> None:
        self.path, self._metric, self._secrets = path, metric, secrets
        self._searched, self._last_line = 0, ""
        self._last: Found | None = None

    @property
    def size(self) -> int:
        """The number of bytes that have been printed."""
        return self.path.stat().st_size

    def value_before(self, end: int) -> float | None:
        """Returns the metric's last value between the previous `end` and this one, or None if there is no new one."""
        start, self._searched, value = max(self._searched, end - _READ_BYTES), end, None
        for line in lines_of(self._text(start, end)) if self._metric else ():
            found = self._metric.find(line[-MAX_LINE:]) if self._metric else None
            if found is None or (self._last and found.word_before not in ("", self._last.word_before)):
                continue  # one figure is followed throughout, unless the exact name turns up
            if not (is_progress_bar(line) and repr(found) == repr(self._last)):
                value, self._last, self._last_line = found.value, found, line[-MAX_LINE:]
        return value

    @property
    def metric_line(self) -> str | None:
        """The line that had the metric's last value, so that the user can see whether it is the right figure."""
        line = " ".join(without_secrets(self._last_line, self._secrets).split())
        return (line if len(line) <= 200 else f"{line[:60]}…{line[-139:]}") or None

    def names_seen(self) -> tuple[str, ...]:
        """Returns the names of the figures that were printed, with the latest first, if the metric never was."""
        if not self._metric or self._last:
            return ()
        lines = (line for line in reversed(lines_of(self.kept().decode())[-2000:]) if not _TORCH_WARNING.match(line))
        return tuple(dict.fromkeys(name for line in lines for name in names_in(line[-MAX_LINE:])))[:MAX_NAMES]

    def last_lines(self) -> str:
        """Returns the last lines, indented, without torch's C++ frames. Of a progress bar, it has the last state."""
        text = _CPP_FRAME.sub("", self._shown(max(0, self.size - 2**16), self.size).replace("\r\n", "\n"))
        states = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
        return "\n".join(f"  {line[:400]}" for line in lines_of("\n".join(states))[-LAST_LINES:])

    def kept(self) -> bytes:
        """Returns the output to store with the trial's run."""
        size, head = self.size, KEPT_BYTES // 4
        if size <= KEPT_BYTES:
            return self._shown(0, size).encode()
        gap = f"\n[raydp left out {size - KEPT_BYTES:,} bytes here.]\n"
        return (self._shown(0, head) + gap + self._shown(size - KEPT_BYTES + head, size)).encode()

    def _shown(self, start: int, end: int) -> str:
        """Returns a part of the output without secrets, and without a word that is cut, as it may be half of one."""
        text = self._text(start, end)
        if start:
            text = "".join(text.split(None, 1)[1:])
        if end < self.size:
            text = "".join(text.rsplit(None, 1)[:-1])
        return without_secrets(text, self._secrets)

    def _text(self, start: int, end: int) -> str:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(max(0, end - start)).decode(errors="replace")
