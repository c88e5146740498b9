"""Reads the lines of a log, and removes what terminals, launchers and web pages have added to them."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

import webencodings

from raydp.core.errors import InputError

MAX_LINE = 65_536
NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"
NUMBER_ENDS = r"(?![\w%]|[.,'’]\d)"  # so that `2,5` and `2.5k` are not read as 2 and 2.5

_COLOURS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_TO_ASCII = str.maketrans({"\xa0": " ", "\u2007": " ", "\u202f": " ", "\u2212": "-", "\ufeff": None, "\u200b": None})
_TIMESTAMP = r"\d{4}-\d\d-\d\dT[\d:.]+Z "  # from kubectl and CI services
_PROCESS = r"\[\d+,\d+\]<std\w+>:|\[(?:rank|default)\d+\]:?|\(\w+ pid=\d+[^)]*\) | *\d+: (?=.*[^\d\s.])"
_PREFIX = re.compile(rf"(?:{_TIMESTAMP})?({_PROCESS}|)")
_LAST_NUMBER = re.compile(r"(\d*)(\.?\d*(?:[eE][-+]?\d*)?)$")


class Line(NamedTuple):
    """One line of a log, without its launcher's prefix."""

    number: int
    source: str  # the process that printed it, if mpirun, torchrun, Ray or srun named one
    text: str


class SkipLine(Exception):
    """A line is in a known format, but cannot be used. The message is the reason that the user is given."""


class SkippedLines:
    """Counts the lines that were left out, by reason."""

    def __init__(self) -> None:
        self._reasons: dict[str, tuple[int, int]] = {}

    def add(self, number: int, reason: str) -> None:
        """Records that the line with this number was skipped."""
        count, first = self._reasons.get(reason, (0, number))
        self._reasons[reason] = count + 1, first

    def notes(self) -> list[str]:
        """Returns a sentence for each reason, with the first line that it applied to."""
        return [
            f"Skipped {f'line {first:,}' if count == 1 else f'{count:,} lines, the first at {first:,}'}: {reason}."
            for reason, (count, first) in self._reasons.items()
        ]


def read_lines(path: Path, skipped: SkippedLines) -> Iterator[Line]:
    """Yields the lines of a file that are not blank. Those that cannot be trusted are added to `skipped` instead."""
    number, previous = 0, ""
    try:
        for number, (raw, has_newline) in enumerate(_raw_lines(path), 1):
            text = _COLOURS.sub("", raw if raw.isascii() else raw.translate(_TO_ASCII)).rstrip("\0\x1a ")
            if text.startswith("|") and text.endswith("|"):  # copied from a table on a web page
                text = text.strip("| ")
            if len(raw) >= MAX_LINE:
                skipped.add(number, f"over {MAX_LINE:,} characters long")
            elif raw and not has_newline and not raw.endswith("|") and _looks_cut(text, previous):
                skipped.add(number, "it ends the file, and looks cut off")
            elif text.strip() and (prefix := _PREFIX.match(text)):
                previous = text
                yield Line(number=number, source=prefix[1].strip(), text=text[prefix.end() :])
    except (EOFError, zlib.error, gzip.BadGzipFile):
        skipped.add(number + 1, "the gzip data ends or is damaged there, so all after it is lost")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}.") from None


def _raw_lines(path: Path) -> Iterator[tuple[str, bool]]:
    """Yields each line of a plain or gzipped file, and whether a newline ends it.

    A line longer than `MAX_LINE` may lose its middle, so that memory stays bounded.
    """
    newlines, rest = io.IncrementalNewlineDecoder(None, translate=True), ""
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        chunks, _ = webencodings.iter_decode(iter(stream.read1, b""), "utf-8", errors="replace")
        for chunk in cast(Iterator[str], chunks):
            *lines, rest = (rest[:MAX_LINE] + newlines.decode(chunk)).split("\n")
            yield from ((line, True) for line in lines)
    yield rest, newlines.decode("", final=True) == "\n"


def _looks_cut(text: str, previous: str) -> bool:
    """Returns whether a file's last line stops short of the previous line, or ends in a number with fewer digits."""
    shape, whole = (re.sub(r"\s+", " ", re.sub(r"\d+", "0", each)).strip() for each in (text, previous))
    if whole.startswith(shape) and whole != shape:
        return True
    last, above = (_LAST_NUMBER.search(each[-40:]) for each in (text, previous))
    if not last or not last[1] or not above or not above[1]:
        return False
    return len(last[2]) < len(above[2]) or (not last[2] and len(last[1]) < len(above[1]))
