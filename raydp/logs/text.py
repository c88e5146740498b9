"""Reads the lines of a log, and removes what terminals, launchers and web pages have added to them."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import webencodings

from raydp.core.errors import InputError
from raydp.core.fields import COLOURS
from raydp.logs.json_arrays import DamagedArray, with_records_as_lines

MAX_LINE = 65_536
NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"

_BLOCK_BYTES = 2**16
_TO_ASCII = {"\xa0": " ", "\u2007": " ", "\u202f": " ", "\u2212": "-", "\ufeff": "", "\u200b": ""}
_TIMESTAMP = r"\d{4}-\d\d-\d\dT[\d:.]+Z "  # from kubectl and CI services
_PROCESS = r"\[\d+,\d+\]<std\w+>:|\[(?:rank|default)\d+\]:?|\(\w+ pid=\d+[^)\n]*\) | *\d+: (?=.*[^\d\s.])"
_PREFIX_AND_REST = re.compile(rf"^(?:{_TIMESTAMP})?({_PROCESS}|)(.*)", re.MULTILINE)
_MAY_BE_ADDED = re.compile(r"\n(?:[\[(|]| *+[0-9]++(?:: |-))")  # at the start of a line
_LAST_NUMBER = re.compile(r"(\d*)(\.?\d*(?:[eE][-+]?\d*)?)$")


class Line:
    """One line of a log, without its launcher's prefix. `source` is the process that this names, if any."""

    __slots__ = ("number", "source", "text")  # a log has millions, and a named tuple is slower to make

    def __init__(self, number: int, source: str, text: str) -> None:
        self.number, self.source, self.text = number, source, text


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


def read_blocks(
    path: Path, skipped: SkippedLines, on_progress: Callable[[int], object]
) -> Iterator[tuple[str, list[Line]]]:
    """Yields a file's text in blocks, each with its lines that are not blank.

    Lines that cannot be trusted are added to `skipped` instead. One that is longer than `MAX_LINE` may lose its middle
    on the way, so that memory stays bounded.
    """
    count, rest, previous = 0, "", ""
    try:
        for chunk in with_records_as_lines(_chunks(path, skipped, on_progress)):
            text, newline, rest = (rest[:MAX_LINE] + chunk).rpartition("\n")
            if newline:
                raw_lines = text.split("\n")
                for index, raw in enumerate(raw_lines if max(map(len, raw_lines)) >= MAX_LINE else ()):
                    if len(raw) >= MAX_LINE:
                        skipped.add(count + index + 1, f"over {MAX_LINE:,} characters long")
                        raw_lines[index] = ""
                text = _cleaned("\n".join(raw_lines))
                lines = _lines(text, count + 1)
                count, previous = count + len(raw_lines), lines[-1].text if lines else previous
                yield text, lines
    except DamagedArray:
        skipped.add(count + 1, "the JSON ends or is damaged there, so all after it is lost")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}.") from None
    if len(rest) >= MAX_LINE:
        skipped.add(count + 1, f"over {MAX_LINE:,} characters long")
    elif last := _lines(rest := _cleaned(rest), count + 1):
        if rest.endswith("|") or not _looks_cut(last[0].text, previous):
            yield rest, last
        else:
            skipped.add(count + 1, "it ends the file, and looks cut off")


def _chunks(path: Path, skipped: SkippedLines, on_progress: Callable[[int], object]) -> Iterator[str]:
    """Yields the text of a plain or gzipped file, with `\\n` for every kind of line end."""
    newlines, count = io.IncrementalNewlineDecoder(None, translate=True), 0
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            chunks, _ = webencodings.iter_decode(iter(lambda: stream.read1(_BLOCK_BYTES), b""), "utf-8", "replace")
            for chunk in cast(Iterator[str], chunks):
                on_progress(file.tell() if file.seekable() else 0)
                count += (text := newlines.decode(chunk)).count("\n")
                yield text
        except (EOFError, zlib.error, gzip.BadGzipFile):
            skipped.add(count + 1, "the gzip data ends or is damaged there, so all after it is lost")
    yield newlines.decode("", final=True)


def _cleaned(text: str) -> str:
    """Returns text without colours, and with the spaces and minus signs of web pages as plain ones."""
    text = COLOURS.sub("", text) if "\x1b" in text else text
    for fancy, plain in () if text.isascii() else _TO_ASCII.items():
        text = text.replace(fancy, plain)
    return text


def _lines(text: str, first_number: int) -> list[Line]:
    """Returns the lines of `text` that are not blank, without what launchers and web pages have added."""
    lines = [raw.rstrip("\0\x1a ") for raw in text.split("\n")]
    if not _MAY_BE_ADDED.search(f"\n{text}"):
        return [Line(number, "", line) for number, line in enumerate(lines, first_number) if line.strip()]
    if "|" in text:  # a line may be copied from a table on a web page
        lines = [line.strip("| ") if line.startswith("|") and line.endswith("|") else line for line in lines]
    numbered = enumerate(_PREFIX_AND_REST.findall("\n".join(lines)), first_number)
    return [Line(number, prefix.strip(), rest) for number, (prefix, rest) in numbered if rest.strip()]


def _looks_cut(text: str, previous: str) -> bool:
    """Returns whether a file's last line stops short of the previous line, or ends in a number with fewer digits."""
    shape, whole = (re.sub(r"\s+", " ", re.sub(r"\d+", "0", each)).strip() for each in (text, previous))
    if whole.startswith(shape) and whole != shape:
        return True
    last, above = (_LAST_NUMBER.search(each[-40:]) for each in (text, previous))
    if not last or not last[1] or not above or not above[1]:
        return False
    return len(last[2]) < len(above[2]) or (not last[2] and len(last[1]) < len(above[1]))
