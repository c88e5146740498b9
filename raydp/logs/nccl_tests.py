"""Reads the table that nccl-tests prints, in any of its layouts. `raydp allreduce` prints the same table."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import cast

from raydp.core.comparable import CollectiveResult, CollectiveTiming, ComparableRun, Operation
from raydp.logs.collector import check_run_count
from raydp.logs.reader import Reader
from raydp.logs.text import Line, SkipLine

MAX_ROWS = 100_000
_HEADER = re.compile(r"\bsize\s+count\s+type\b.*\bbusbw\b.*")
_ROW = re.compile(r"(?<![\w.:\[,/-])\d+\s+\d+\s+(?:u?int\d+|b?float\d*|half|double|fp?8\w*|bf16)\b.*")
_RANK = re.compile(r"#\s*Rank\s+(\d+)\b.*?\bon\s+(\S+)\s+device\s+\d+\s*(?:\[\S*\])?\s*(.*)")
_PROGRAM = re.compile(r"\b(all_reduce|all_gather|reduce_scatter|alltoall|broadcast|reduce)_perf")
_VERSION = re.compile(r"NCCL version (\S+)")
_FAILED = re.compile(r"Out of bounds values\s*:.*FAILED|Test (?:NCCL |CUDA )?failure")
_ABORTED = re.compile(r"exited on signal|non-zero exit code|srun: error|Segmentation fault")


@dataclass
class _Table:
    """What has been read of one run of a benchmark."""

    title: str
    program: Operation | None
    columns: list[str] = field(default_factory=list)
    hosts: dict[int, str] = field(default_factory=dict)  # by rank
    devices: set[str] = field(default_factory=set)
    rows: list[CollectiveResult] = field(default_factory=list)
    rooted: bool = False  # the collective has a root rank
    finished: bool = False
    version: str | None = None
    failure: str | None = None


class NcclTestsReader(Reader):
    """Reads each table as a run, with the ranks that its header lists and any failure that follows it."""

    kind = "nccl-tests"

    def __init__(self, file_name: str) -> None:
        super().__init__(file_name)
        self._tables: list[_Table] = []
        self._title = ""
        self._program: Operation | None = None
        self._rows = 0

    def read(self, line: Line) -> bool:
        """Reads a line of a table's header, body or footer."""
        text = line.text
        if self._tables and self._tables[-1].columns and (row := _ROW.search(text)):
            self._add_row(self._tables[-1], row[0].split())
        elif "busbw" in text and (header := _HEADER.search(text)):
            self._table_for_header().columns = header[0].split()
        elif "Rank" in text and (rank := _RANK.search(text)):
            table = self._table_for_header()
            table.hosts[int(rank[1])] = rank[2]
            table.devices.add(rank[3].strip())
        elif "_perf" in text and (program := _PROGRAM.search(text)):
            if "concluded" not in text:
                self._title, self._program = text[: program.start()].strip(" -#"), cast(Operation, program[1])
        elif "NCCL version" in text and self._tables and (version := _VERSION.search(text)):
            self._tables[-1].version = version[1]
        elif failed := _FAILED.search(text) or (_ABORTED.search(text) if self._is_unfinished() else None):
            table = self._tables[-1] if self._is_unfinished() else self._table_for_header()
            table.failure = f"line {line.number} says: {text[failed.start() :][:100]}"
        elif "Out of bounds values" in text and self._tables:
            self._tables[-1].finished = True
        else:
            return bool(self._tables) and text.startswith("#") and "|" not in text
        return True

    def _is_unfinished(self) -> bool:
        return bool(self._tables) and not self._tables[-1].finished

    def _table_for_header(self) -> _Table:
        """Returns the table that a header line belongs to, which is a new one if the last has rows or has failed."""
        if not self._tables or self._tables[-1].rows or self._tables[-1].failure:
            check_run_count(len(self._tables))
            self._tables.append(_Table(self._title if " node" in self._title else "", self._program))
            self._title, self._program = "", None
        return self._tables[-1]

    def _add_row(self, table: _Table, values: list[str]) -> None:
        """Adds a row. With `-d all`, `-o all` or `-N`, one header covers several runs, so it may start a new table."""
        columns = [name for name in table.columns if name != "timestamp"]
        if "timestamp" in table.columns:
            values = [value for value in values if not re.fullmatch(r"\d{4}-\d\d-\d\d\S*|\d\d:\d\d:\d\d\S*", value)]
        named = list(zip(columns, values, strict=False))
        wrong = next((value for name, value in named if name == "#wrong"), "0")
        if len(values) < len(columns) and wrong not in ("0", "N/A"):
            table.failure = f"wrong values at {values[0]} bytes, in a row that is cut off"
        if len(values) != len(columns) or self._rows >= MAX_ROWS:
            raise SkipLine("a row of nccl-tests that is cut off, or broken by other output")
        row = _parse_row(named)
        last = table.rows[-1] if table.rows else row
        if (row.type, row.redop) != (last.type, last.redop) or row.bytes < last.bytes:
            check_run_count(len(self._tables))
            table = replace(table, rows=[], rooted=False, finished=False, version=None, failure=None)
            self._tables.append(table)
        table.rooted |= dict(named).get("root", "-1") != "-1"
        table.rows.append(row)
        self._rows += 1
        if row.out_of_place.wrong or (row.in_place and row.in_place.wrong):
            table.failure = table.failure or f"wrong values at {row.bytes:,} bytes"

    def runs(self) -> Iterator[ComparableRun]:
        """Yields a run for each table that has rows, or that failed before its first row."""
        return (_as_run(table) for table in self._tables if table.rows or table.failure)


def _as_run(table: _Table) -> ComparableRun:
    """Returns the run in a table. The number of ranks is known only if the header lists every one of them."""
    ranks = len(table.hosts) if table.hosts and len(table.hosts) == max(table.hosts) + 1 else None
    facts = {"hardware": ", ".join(sorted(table.devices)), "version.nccl": table.version}
    facts |= {"nodes": str(len(set(table.hosts.values())))} if ranks else {}
    facts |= {"type": table.rows[0].type, "redop": table.rows[0].redop} if table.rows else {}
    return ComparableRun(
        name=table.title,
        kind=NcclTestsReader.kind,
        ranks=ranks,
        rows=tuple(table.rows),
        operation=_operation(table, ranks) or table.program,
        facts={name: value for name, value in facts.items() if value},
        notes=() if table.finished or table.failure else ("It has no footer, so the run may have been cut short.",),
        failure=table.failure,
    )


def _parse_row(named: list[tuple[str, str]]) -> CollectiveResult:
    """Returns the row that has these column names and values.

    A row has up to three sections: the message, the out-of-place timing and the in-place timing. Each timing starts
    with its time.
    """
    starts = [index for index, (name, _) in enumerate(named) if name in ("time", "cputime")]
    message, *timings = (dict(named[start:end]) for start, end in zip([0, *starts], [*starts, None], strict=True))
    try:
        return CollectiveResult(
            bytes=int(message["size"]),
            count=int(message["count"]),
            type=message["type"],
            redop=message.get("redop"),
            out_of_place=_parse_timing(timings[0]),
            in_place=_parse_timing(timings[1]) if len(timings) > 1 else None,
        )
    except (ValueError, KeyError, IndexError):
        raise SkipLine("a row of nccl-tests with a value that is not a number") from None


def _parse_timing(values: dict[str, str]) -> CollectiveTiming:
    """Returns one timing. The older `error` column is ignored: it is a rounding error, which the footer judges."""
    wrong = values.get("#wrong", "N/A")
    return CollectiveTiming(
        time_us=float(values.get("time") or values["cputime"]),
        algbw=float(values["algbw"]),
        busbw=float(values["busbw"]),
        wrong=None if wrong == "N/A" else int(float(wrong)),
    )


def _operation(table: _Table, ranks: int | None) -> Operation | None:
    """Returns the collective that was measured. Several print the same header, but differ in busbw / algbw."""
    if not table.rows:
        return None
    row = max(table.rows, key=lambda row: row.out_of_place.algbw)
    timing, reduces = row.out_of_place, row.redop not in (None, "none")
    if table.rooted:
        return "reduce" if reduces else "broadcast"
    if timing.algbw < 0.1 or ranks == 1:  # two decimals are too few to give the ratio
        return None
    if timing.busbw >= timing.algbw * 0.9999:
        return "all_reduce" if reduces and (ranks == 2 or timing.busbw > 1.2 * timing.algbw) else None
    if reduces:
        return "reduce_scatter"
    if row.redop is None:
        return "all_gather"
    if row.in_place and timing.wrong is not None:
        return "alltoall" if row.in_place.wrong is None else "all_gather"
    return None
