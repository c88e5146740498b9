"""Reads the lines of a log, and removes what terminals, launchers and web pages have added to them."""

import gzip
import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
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


class Block:
    """Some whole lines of a log. `raw_lines` has those that are not empty, still with their prefixes."""

    def __init__(self, text: str, first_number: int) -> None:
        self.text, every = text, text.split("\n")
        self.raw_lines = list(filter(None, every))
        self._numbers = list(itertools.compress(itertools.count(first_number), every))

    def lines(self, indices: Sequence[int]) -> list[Line]:
        """Returns those of `raw_lines`, without what launchers and web pages have added, unless that leaves nothing."""
        texts = [self.raw_lines[index].rstrip("\0\x1a ") for index in indices]
        numbers = [self._numbers[index] for index in indices]
        if not _MAY_BE_ADDED.search("\n".join(["", *texts])):
            return [Line(number, "", text) for number, text in zip(numbers, texts, strict=True) if text.strip()]
        # A line may be copied from a table on a web page.
        texts = [text.strip("| ") if text.startswith("|") and text.endswith("|") else text for text in texts]
        parts = zip(numbers, _PREFIX_AND_REST.findall("\n".join(texts)), strict=True)
        return [Line(number, prefix.strip(), rest) for number, (prefix, rest) in parts if rest.strip()]

    def last_line(self) -> Line | None:
        """Returns the last line that is not blank."""
        return next((line for index in reversed(range(len(self.raw_lines))) for line in self.lines([index])), None)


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


def read_blocks(path: Path, skipped: SkippedLines, on_progress: Callable[[int], object]) -> Iterator[Block]:
    """Yields a file's text in blocks.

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
                block = Block(_cleaned("\n".join(raw_lines)), count + 1)
                count, previous = count + len(raw_lines), last.text if (last := block.last_line()) else previous
                yield block
    except DamagedArray:
        skipped.add(count + 1, "the JSON ends or is damaged there, so all after it is lost")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}.") from None
    if len(rest) >= MAX_LINE:
        skipped.add(count + 1, f"over {MAX_LINE:,} characters long")
    elif last := (block := Block(_cleaned(rest), count + 1)).last_line():
        if block.text.endswith("|") or not _looks_cut(last.text, previous):
            yield block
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


def _looks_cut(text: str, previous: str) -> bool:
    """Returns whether a file's last line stops short of the previous line, or ends in a number with fewer digits."""
    shape, whole = (re.sub(r"\s+", " ", re.sub(r"\d+", "0", each)).strip() for each in (text, previous))
    if whole.startswith(shape) and whole != shape:
        return True
    last, above = (_LAST_NUMBER.search(each[-40:]) for each in (text, previous))
    if not last or not last[1] or not above or not above[1]:
        return False
    return len(last[2]) < len(above[2]) or (not last[2] and len(last[1]) < len(above[1]))
