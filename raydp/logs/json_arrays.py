"""Puts each record of a JSON array on a line of its own, so that a file of any size is read like JSON Lines.

Streaming JSON libraries refuse the `NaN` that Python writes for a loss that has diverged.
"""

import itertools
import json
import re
from collections.abc import Generator, Iterator

from raydp.core.errors import InputError

MAX_RECORD = 2**20
_HEAD = 2**16  # the array has to begin within this many characters
_ARRAY_BEGINS = re.compile(
    r'\s*(?:(?:```|//|#)[^\n]*\n\s*)?(?:\{\s*(?=").*?"log_history"\s*:\s*)?\[(?=\s*\{\s*")', re.DOTALL
)
_NCCL_TESTS = re.compile(r'\{\s*"version":\s*\d+,\s*"start_time":.*"nccl_version"|\{"version":\d+,"start_time":"', re.S)
_BETWEEN = re.compile(r"[\s,]*")
_decode = json.JSONDecoder().raw_decode


class DamagedArray(Exception):
    """A JSON array stops short, or has something in it that is not JSON."""


def with_records_as_lines(chunks: Iterator[str]) -> Iterator[str]:
    """Yields a file's text. If that is an array of records or the Trainer's state, it yields a line for each record."""
    text = ""
    while len(text) < _HEAD and (chunk := next(chunks, None)) is not None:
        text += chunk
    if _NCCL_TESTS.match(text):
        raise InputError("this is the JSON that nccl-tests writes with -J. Give the table that it prints instead.")
    if begins := _ARRAY_BEGINS.match(text, 0, _HEAD):
        yield "\n" * begins[0].count("\n")
        text = yield from _records(text[begins.end() :], chunks)
        if "log_history" in begins[0]:
            return  # the rest of the state has only settings
    yield text
    yield from chunks


def _records(text: str, chunks: Iterator[str]) -> Generator[str, None, str]:
    """Yields the records up to the end of the array, and returns the text after it. Each keeps its line's number."""
    for chunk in itertools.chain([""], chunks):
        text, position, lines = text + chunk, 0, list[str]()
        while True:
            start = _BETWEEN.match(text, position).end()  # type: ignore[union-attr]
            if text.startswith("]", start):
                yield "".join(lines)
                return text[start + 1 :]
            try:
                _, end = _decode(text, start)
            except (ValueError, RecursionError):
                break
            record = text[start:end]
            lines += ["\n" * max(0, text.count("\n", position, start) - 1), record.replace("\n", " ")]
            lines.append("\n" * (record.count("\n") + 1))
            position = end
        yield "".join(lines)
        if len(text := text[position:]) > MAX_RECORD:
            break
    raise DamagedArray
