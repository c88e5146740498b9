"""Parses the rows of an nccl-tests table, and works out which programs and how many ranks could have printed them."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import get_args

from raydp.analysis.network import ANY_RANKS, busbw_ratio, ranks_at_ratio
from raydp.core.comparable import CollectiveResult, CollectiveTiming, Operation
from raydp.logs.text import SkipLine

OPERATIONS: frozenset[Operation] = frozenset(get_args(Operation))
REDOPS = ("sum", "prod", "max", "min", "avg", "mulsum", "none")

_ROOTED = {"broadcast", "reduce", "gather", "scatter"}
_REDUCING = {"all_reduce", "reduce_scatter", "reduce"}
_OLDEST = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"}  # the programs that printed ms
_UNCHECKED_IN_PLACE = {"alltoall", "alltoallv", "sendrecv"}
_BUSBW_IS_ALGBW = {"broadcast", "reduce", "sendrecv", "hypercube"}
_COUNT_IS_A_SHARE = {"all_gather", "reduce_scatter", "alltoall", "alltoallv", "gather", "scatter", "hypercube"}

_NUMBER = re.compile(r"\d{1,20}(?:\.\d{1,20})?(?:e[-+]\d\d)?")
_ROUNDING_ERROR = re.compile(r"\de[-+]\d\d")
_MILLISECONDS = re.compile(r"\d+\.\d{3}")  # microseconds have at most two decimals
_TYPE_BITS = {"char": 8, "half": 16, "int": 32, "float": 32, "double": 64}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The columns of a table, under their newest names."""

    columns: tuple[str, ...]
    in_ms: bool
    from_header: bool

    def pair(self, values: list[str]) -> list[tuple[str, str]]:
        """Returns each value with its column's name, as far as both go. A blank `redop` gets an empty value."""
        if self.columns[3] == "redop" and len(values) > 3 and not values[3].isalpha():
            values = [*values[:3], "", *values[3:]]
        return list(zip(self.columns, values, strict=False))

    def parse(self, values: list[str]) -> CollectiveResult:
        """Returns the row with these values. Raises `SkipLine` if they do not fit the columns."""
        message, *timings = self._sections(values)
        try:
            return CollectiveResult(
                bytes=int(message["size"]),
                count=int(message["count"]),
                type=message["type"],
                redop=message.get("redop") or None,
                out_of_place=self._timing(timings[0]),
                in_place=self._timing(timings[1]) if len(timings) > 1 else None,
            )
        except (ValueError, KeyError, IndexError):
            raise SkipLine("a row of nccl-tests with a value that is not a number") from None

    def adds_up(self, values: list[str]) -> bool:
        """Returns whether size / time = algbw in every timing of a row, to within the rounding of both."""
        try:
            row = self.parse(values)
        except SkipLine:
            return False
        sizes = row.bytes, row.bytes - _count_bytes(row)  # some programs leave out the share that a rank keeps
        nanoseconds = 10**6 if self.in_ms else 10**3
        for timing in self._sections(values)[1:]:
            (shortest, longest), (least, most) = _unrounded(timing["time"]), _unrounded(timing["algbw"])
            moved = (size / nanoseconds for size in sizes if size > 0 or not row.bytes)
            if shortest <= 0 or not any(least * shortest <= size <= most * longest for size in moved):
                return False
        return True

    def _sections(self, values: list[str]) -> list[dict[str, str]]:
        """Returns the values by name for the message, and then for each timing. A timing starts with its time."""
        named = self.pair(values)
        if len(named) != len(self.columns) or sum(1 for _, value in named if value) != len(values):
            raise SkipLine("a row of nccl-tests that is cut off, or broken by other output")
        starts = [index for index, name in enumerate(self.columns) if name == "time"]
        return [dict(named[start:end]) for start, end in zip([0, *starts], [*starts, None], strict=True)]

    def _timing(self, values: dict[str, str]) -> CollectiveTiming:
        """Returns one timing. The older `error` column is ignored: it is a rounding error, which the footer judges."""
        time, wrong = _number(values["time"]), values.get("#wrong", "N/A")
        return CollectiveTiming(
            time_us=round(time * 1000, 3) if self.in_ms else time,
            algbw=_number(values["algbw"]),
            busbw=_number(values["busbw"]),
            wrong=None if wrong == "N/A" else int(_number(wrong)),
        )


def layout_of_header(names: list[str]) -> Layout:
    """Returns the layout that a header names. The oldest, which starts with `bytes`, has times in milliseconds."""
    newest = {"bytes": "size", "N": "count", "op": "redop", "cputime": "time"}
    columns = tuple(newest.get(name, name) for name in names if name != "timestamp")
    return Layout(columns=columns, in_ms=names[0] == "bytes", from_header=True)


def layout_of_row(values: list[str]) -> Layout | None:
    """Returns the layout of a row that has no header, or None unless the row's own arithmetic confirms it."""
    redop = values[3] if len(values) > 3 and values[3] in REDOPS else None
    numbers = values[4 if redop else 3 :]
    root, timed = numbers[: len(numbers) % 4], numbers[len(numbers) % 4 :]
    if not timed or (root and not re.fullmatch(r"-1|\d+", " ".join(root))):
        return None
    in_ms, checks = bool(_MILLISECONDS.fullmatch(timed[0])), timed[3::4]
    is_oldest_broadcast = in_ms and root and not redop
    if len(checks) != (1 if is_oldest_broadcast else 2):
        return None
    if not all(check == "N/A" or _NUMBER.fullmatch(check) for check in checks):
        return None
    counts_wrong = root == ["-1"] or redop == "none" or (root and not any(map(_ROUNDING_ERROR.fullmatch, checks)))
    message = ["size", "count", "type", *(["redop"] if redop else []), *(["root"] if root else [])]
    timing = ["time", "algbw", "busbw", "#wrong" if counts_wrong else "error"]
    layout = Layout(columns=(*message, *timing * len(checks)), in_ms=in_ms, from_header=False)
    return layout if layout.adds_up(values) else None


@dataclass(kw_only=True)
class Table:
    """The rows of one sweep over the sizes."""

    layout: Layout
    rooted: bool  # the collective has a root rank
    rows: list[CollectiveResult] = field(default_factory=list)
    failure: str | None = None

    def possible_operations(self, listed: int | None) -> set[Operation]:
        """Returns the programs that could have printed these rows, in a log that lists `listed` ranks.

        A list of ranks may have been cut short, so it is only a lower bound.
        """
        row, columns = self.rows[-1], self.layout.columns
        possible = set(OPERATIONS & _ROOTED if self.rooted else OPERATIONS - _ROOTED)
        prints_redop = _REDUCING | {"sendrecv"} if "root" in columns else _REDUCING
        possible = possible - prints_redop if row.redop in (None, "none") else possible & prints_redop
        if row.redop == "none":
            possible.discard("hypercube")
        if self.layout.in_ms:
            possible &= _OLDEST
        if "root" not in columns:
            possible.discard("alltoallv")
            if self.layout.from_header:
                possible.discard("all_gather" if "redop" in columns else "alltoall")
        if row.in_place and row.out_of_place.wrong is not None:
            possible = possible & _UNCHECKED_IN_PLACE if row.in_place.wrong is None else possible - _UNCHECKED_IN_PLACE
        possible = {each for each in possible if (ranks := self.possible_ranks(each)) and ranks[-1] >= (listed or 1)}
        shares = self._shares()
        if shares and shares > 1:
            possible &= _COUNT_IS_A_SHARE
            if "alltoall" in possible:
                possible.discard("alltoallv")  # it is newer than the banner, and its shares are uneven by default
        elif shares == 1 and ((listed or 1) > 1 or (row.out_of_place.busbw and not self.layout.in_ms)):
            # One rank's share is the whole, and the tests that came with NCCL 1 give a share as the size.
            possible = possible - _COUNT_IS_A_SHARE or possible
        return possible

    def possible_ranks(self, operation: Operation) -> range:
        """Returns each number of ranks on which `operation` could have printed these rows."""
        least, most = busbw_ratio(self.rows)
        was_algbw = operation in ("all_gather", "reduce_scatter") and "root" not in self.layout.columns
        if least <= 1 <= most and (operation in _BUSBW_IS_ALGBW or was_algbw):
            ranks = ANY_RANKS
        elif operation in _BUSBW_IS_ALGBW:
            ranks = range(0)
        else:
            ranks = ranks_at_ratio(self.rows, passes=2 if operation == "all_reduce" else 1)
        shares = self._shares() if operation in _COUNT_IS_A_SHARE and operation != "alltoallv" else None
        if shares and shares > 1:
            return range(shares, shares + 1) if shares in ranks else range(0)
        return ranks

    def _shares(self) -> int | None:
        """Returns how many times `count` elements fit into the size, if that is one whole number in every row."""
        each = {divmod(row.bytes, count_bytes) for row in self.rows if (count_bytes := _count_bytes(row))}
        shares, remainder = each.pop() if len(each) == 1 else (None, 0)
        return None if remainder else shares


def _count_bytes(row: CollectiveResult) -> int:
    """Returns the bytes in `count` elements of the row's type."""
    bits = re.search(r"8|16|32|64", row.type)
    return row.count * (int(bits[0]) if bits else _TYPE_BITS.get(row.type, 0)) // 8


def _number(text: str) -> float:
    """Returns a finite number that is not negative. Raises `ValueError` for any other text."""
    if not _NUMBER.fullmatch(text):
        raise ValueError(text)
    return float(text)


def _unrounded(text: str) -> tuple[float, float]:
    """Returns the least and the most that a number can have been, before it was rounded to `text`."""
    error = 0.51 * 10.0 ** int(Decimal(text).as_tuple().exponent)
    return float(text) - error, float(text) + error
