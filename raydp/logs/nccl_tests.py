"""The table of nccl-tests, in any of its layouts, and of `raydp allreduce`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from raydp.core.comparable import CollectiveResult, CollectiveTiming, ComparableRun, Operation
from raydp.logs.collector import Damaged, check_run_count
from raydp.logs.text import Line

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
    title: str
    program: Operation | None
    columns: list[str] = field(default_factory=list)
    hosts: dict[int, str] = field(default_factory=dict)
    devices: set[str] = field(default_factory=set)
    rows: list[CollectiveResult] = field(default_factory=list)
    rooted: bool = False
    finished: bool = False
    version: str | None = None
    failure: str | None = None


class NcclTests:
    def __init__(self) -> None:
        self._tables: list[_Table] = []
        self._title = ""
        self._program: Operation | None = None
        self._rows = 0

    def take(self, line: Line) -> bool:
        text = line.text
        if self._tables and self._tables[-1].columns and (row := _ROW.search(text)):
            self._add_row(self._tables[-1], row[0].split())
        elif "busbw" in text and (header := _HEADER.search(text)):
            self._open().columns = header[0].split()
        elif "Rank" in text and (rank := _RANK.search(text)):
            table = self._open()
            table.hosts[int(rank[1])] = rank[2]
            table.devices.add(rank[3].strip())
        elif "_perf" in text and (program := _PROGRAM.search(text)):
            if "concluded" not in text:
                self._title, self._program = text[: program.start()].strip(" -#"), program[1]  # type: ignore[assignment]
        elif "NCCL version" in text and self._tables and (version := _VERSION.search(text)):
            self._tables[-1].version = version[1]
        elif failed := _FAILED.search(text) or (_ABORTED.search(text) if self._is_unfinished() else None):
            table = self._tables[-1] if self._is_unfinished() else self._open()
            table.failure = f"line {line.number} says: {text[failed.start() :][:100]}"
        elif "Out of bounds values" in text and self._tables:
            self._tables[-1].finished = True
        else:
            return bool(self._tables) and text.startswith("#") and "|" not in text
        return True

    def _is_unfinished(self) -> bool:
        return bool(self._tables) and not self._tables[-1].finished

    def _open(self) -> _Table:
        """The table that a header line belongs to."""
        if not self._tables or self._tables[-1].rows or self._tables[-1].failure:
            check_run_count(len(self._tables))
            self._tables.append(_Table(self._title if " node" in self._title else "", self._program))
            self._title, self._program = "", None
        return self._tables[-1]

    def _add_row(self, table: _Table, cells: list[str]) -> None:
        columns = [name for name in table.columns if name != "timestamp"]
        if "timestamp" in table.columns:
            cells = [cell for cell in cells if not re.fullmatch(r"\d{4}-\d\d-\d\d\S*|\d\d:\d\d:\d\d\S*", cell)]
        if (
            len(cells) < len(columns)
            and "#wrong" in columns[: len(cells)]
            and cells[columns.index("#wrong")] not in ("0", "N/A")
        ):
            table.failure = f"wrong values at {cells[0]} bytes, in a row that is cut off"
        if len(cells) != len(columns) or self._rows >= MAX_ROWS:
            raise Damaged("a row of nccl-tests that is cut off, or broken by other output")
        starts = [index for index, name in enumerate(columns) if name in ("time", "cputime")] or [len(columns)]
        sections = [
            dict(zip(columns[start:end], cells[start:end], strict=True))
            for start, end in zip([0, *starts], [*starts, None], strict=True)
        ]
        front = sections[0]
        try:
            timings = [_timing(section) for section in sections[1:3]]
            row = CollectiveResult(
                bytes=int(front["size"]),
                count=int(front["count"]),
                type=front["type"],
                redop=front.get("redop"),
                out_of_place=timings[0],
                in_place=next(iter(timings[1:]), None),
            )
        except (ValueError, KeyError, IndexError):
            raise Damaged("a row of nccl-tests with a value that is not a number") from None
        last = table.rows[-1] if table.rows else row
        if (row.type, row.redop) != (last.type, last.redop) or row.bytes < last.bytes:  # -d all, -o all, or -N
            check_run_count(len(self._tables))
            self._tables.append(
                table := _Table(
                    title=table.title,
                    program=table.program,
                    columns=table.columns,
                    hosts=table.hosts,
                    devices=table.devices,
                )
            )
        table.rooted |= front.get("root", "-1") != "-1"
        table.rows.append(row)
        self._rows += 1
        if any(timing.wrong for timing in timings):
            table.failure = table.failure or f"wrong values at {row.bytes:,} bytes"

    def runs(self) -> Iterator[ComparableRun]:
        for table in self._tables:
            if not table.rows and not table.failure:
                continue
            ranks = len(table.hosts) if table.hosts and len(table.hosts) == max(table.hosts) + 1 else None
            facts = {"hardware": ", ".join(sorted(table.devices)), "version.nccl": table.version}
            facts |= {"nodes": str(len(set(table.hosts.values())))} if ranks else {}
            facts |= {"type": table.rows[0].type, "redop": table.rows[0].redop} if table.rows else {}
            yield ComparableRun(
                name=table.title,
                kind="nccl-tests",
                ranks=ranks,
                rows=tuple(table.rows),
                operation=_operation(table, ranks) or table.program,
                facts={name: value for name, value in facts.items() if value},
                notes=()
                if table.finished or table.failure
                else ("It has no footer, so the run may have been cut short.",),
                failure=table.failure,
            )


def _timing(cells: dict[str, str]) -> CollectiveTiming:
    # The older `error` column is a float's rounding error, which only the footer judges.
    wrong = cells.get("#wrong", "N/A")
    time = cells.get("time") or cells["cputime"]
    return CollectiveTiming(
        time_us=float(time),
        algbw=float(cells["algbw"]),
        busbw=float(cells["busbw"]),
        wrong=None if wrong == "N/A" else int(float(wrong)),
    )


def _operation(table: _Table, ranks: int | None) -> Operation | None:
    """The headers of several programs are the same, but busbw over algbw tells them apart."""
    row = max(table.rows, key=lambda row: row.out_of_place.algbw, default=None)
    if row is None:
        return None
    reduces = row.redop not in (None, "none")
    if table.rooted:
        return "reduce" if reduces else "broadcast"
    if row.out_of_place.algbw < 0.1 or ranks == 1:  # two decimals do not give the ratio
        return None
    if row.out_of_place.busbw >= row.out_of_place.algbw * 0.9999:
        return (
            "all_reduce" if reduces and (ranks == 2 or row.out_of_place.busbw > 1.2 * row.out_of_place.algbw) else None
        )
    if reduces:
        return "reduce_scatter"
    if row.redop is None:
        return "all_gather"
    if row.in_place and row.out_of_place.wrong is not None:
        return "alltoall" if row.in_place.wrong is None else "all_gather"
    return None
