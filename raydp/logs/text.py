"""A log's lines, freed of what compression, encodings, terminals, launchers and web pages add."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from raydp.core.errors import InputError

MAX_LINE = 65_536
NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"
# What follows a number that is whole. `2,5` and `2.5k` are not 2 and 2.5.
NUMBER_ENDS = r"(?![\w%]|[.,'’]\d)"

_COLOURS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_SPACES = str.maketrans({"\xa0": " ", "\u2007": " ", "\u202f": " ", "\u2212": "-", "\ufeff": None, "\u200b": None})
_LAUNCHER = re.compile(
    r"(?:\d{4}-\d\d-\d\dT[\d:.]+Z )?"  # kubectl, and CI services
    r"(\[\d+,\d+\]<std\w+>:|\[(?:rank|default)\d+\]:?|\(\w+ pid=\d+[^)]*\) | *\d+: (?=.*[^\d\s.]))?"
)
_LAST_NUMBER = re.compile(r"(\d*)(\.?\d*(?:[eE][-+]?\d*)?)$")


class Line(NamedTuple):
    number: int
    source: str  # the process that printed it, where a launcher says
    text: str


class Skipped:
    """What was left out, counted by reason."""

    def __init__(self) -> None:
        self._reasons: dict[str, list[int]] = {}

    def add(self, line: int, reason: str) -> None:
        self._reasons.setdefault(reason, [0, line])[0] += 1

    def notes(self) -> list[str]:
        return [
            f"Skipped {f'line {first:,}' if count == 1 else f'{count:,} lines, the first at {first:,}'}: {reason}."
            for reason, (count, first) in self._reasons.items()
        ]


def read_lines(path: Path, skipped: Skipped) -> Iterator[Line]:
    try:
        with path.open("rb") as file:
            yield from _cleaned(_decoded(file), skipped)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}.") from None


def _decoded(file: io.BufferedReader) -> IO[str]:
    stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    try:
        head = stream.peek(256)[:256]
    except (EOFError, zlib.error):
        raise OSError("the gzip data is damaged") from None
    encoding = "utf-8"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif head.count(0) > len(head) / 4:
        encoding = "utf-16-be" if head[0::2].count(0) > head[1::2].count(0) else "utf-16-le"
    return io.TextIOWrapper(stream, encoding, errors="replace")


def _cleaned(stream: IO[str], skipped: Skipped) -> Iterator[Line]:
    number, before = 0, ""
    try:
        while raw := stream.readline(MAX_LINE):
            number += 1
            if len(raw) == MAX_LINE and raw[-1] != "\n":
                while (rest := stream.readline(MAX_LINE)) and rest[-1] != "\n":
                    pass
                skipped.add(number, f"over {MAX_LINE:,} characters long")
                continue
            text = raw if raw.isascii() else raw.translate(_SPACES)
            text = (_COLOURS.sub("", text) if "\x1b" in text else text).rstrip("\n\x1a ")
            if text.startswith("|") and text.endswith("|"):  # copied off a web page
                text = text.strip("| ")
            if raw[-1] not in "\n|" and _looks_cut(text, before):
                skipped.add(number, "it ends the file, and looks cut off")
            elif text.strip():
                prefix = _LAUNCHER.match(before := text)
                assert prefix
                yield Line(number=number, source=(prefix[1] or "").strip(), text=text[prefix.end() :])
    except (EOFError, zlib.error, gzip.BadGzipFile):
        skipped.add(number + 1, "the gzip data ends or is damaged there, so all after it is lost")


def _looks_cut(text: str, before: str) -> bool:
    """With no newline after it, a line that stops short of the one above, or whose last number does, may be cut."""
    shape, whole = (re.sub(r"\s+", " ", re.sub(r"\d+", "0", each)).strip() for each in (text, before))
    if whole.startswith(shape) and whole != shape:
        return True
    last, above = (_LAST_NUMBER.search(each[-40:]) for each in (text, before))
    if not last or not last[1] or not above or not above[1]:
        return False
    return len(last[2]) < len(above[2]) or (not last[2] and len(last[1]) < len(above[1]))
