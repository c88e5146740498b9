"""Reads the table that nccl-tests prints, in any of its layouts. `raydp allreduce` prints the same table."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

from raydp.core.comparable import CollectiveResult, ComparableRun, Operation
from raydp.logs.collector import check_run_count
from raydp.logs.nccl_rows import OPERATIONS, REDOPS, Layout, Table, layout_of_header, layout_of_row
from raydp.logs.reader import Reader
from raydp.logs.text import Line, SkipLine

MAX_ROWS = 100_000
MAX_COLUMNS = 64
_ROW_CUES = ("float", "half", "double", "int8", "int32", "int64")  # the types of rows that are read without a header
_TYPE = r"u?int\d{0,2}|char|b?float\d{0,2}|half|double|fp?8\w{0,9}|bf16"
_ROW = re.compile(rf"(?<![\w.:\[,/-])\d{{1,20}}\s+\d{{1,20}}\s+(?:{_TYPE})\b(?!\s+(?!{'|'.join(REDOPS)})[A-Za-z])")
_HEADER = re.compile(r"\b(?:size\s+count|bytes\s+N)\s+type\s")
_TAG = re.compile(r"\[\w+(?:,\d+)?\](?:<std\w+>)?:?")  # a launcher's prefix
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d\S*|\d\d:\d\d:\d\d\S*")
_WRONG = re.compile(r"[1-9][\d.]*(?:e\+\d+)?")
_RANK = re.compile(
    r"# +Rank +(?P<rank>\d{1,9})\s+(?:Group\s+(?P<group>\S+)\s+)?(?:Pid\s+\S+\s+)?"
    r"on\s+(?P<host>\S+)\s+device\s+\d+\s*(?:\[\S*\])?\s*(?P<device>.*)"
)
_BANNER = re.compile(r"Collective test (starting|concluded): *(\S+)")
_PROGRAM = re.compile(rf"\b({'|'.join(sorted(OPERATIONS))})_perf")
_VERSION = re.compile(r"NCCL version (\S+)")
_FOOTER = re.compile(r"(?:Out of bounds values|Avg bus bandwidth)\s*:\s*\S+(\s+FAILED)?")
_CRASHED = re.compile(r"Test (?:[A-Z]+ )?failure [\w./-]+:\d")
_ABORTS = ("exited on signal", "non-zero exit code", "srun: error", "Segmentation fault")
_REMARK = re.compile(r"#\s*(?:$|out-of-place|\(B\)|nThread |nccl-tests version|NCCL Tests |Errors with|raydp )")


@dataclass(kw_only=True)
class _Launch:
    """What one start of a program printed. With `-d all`, `-o all` or `-N`, it has several tables."""

    title: str = ""
    banner: str | None = None  # the name that the program gave itself
    mention: Operation | None = None  # the program that other text names, such as a command line
    ranks: dict[int, tuple[str | None, str]] = field(default_factory=dict)  # each rank's group and host
    devices: set[str] = field(default_factory=set)
    layout: Layout | None = None  # that of the header
    tables: list[Table] = field(default_factory=list)
    version: str | None = None
    finished: bool = False
    verdict: str | None = None  # the failure that the footer reports, which is that of every table
    crash: str | None = None  # the failure that ended the launch, which is that of the last table

    def hosts(self) -> list[str]:
        """Returns the host of each rank that the tables measure, or nothing if the list of ranks has gaps.

        With NCCL_TESTS_SPLIT, groups of ranks run side by side, and the tables are those of rank 0's group.
        """
        if not self.ranks or len(self.ranks) != max(self.ranks) + 1:
            return []
        return [host for group, host in self.ranks.values() if group == self.ranks[0][0]]


class NcclTestsReader(Reader):
    """Reads each table as a run, with the ranks that its header lists and any failure that follows it."""

    kind = "nccl-tests"
    cues = ("busbw", "_perf", "Collective test", " Rank ", " failure ", *_ROW_CUES)

    def __init__(self, file_name: str) -> None:
        super().__init__(file_name)
        self._launches: list[_Launch] = []
        self._title = ""
        self._mention: Operation | None = None
        self._rows = self._tables = 0

    def read(self, line: Line) -> bool:
        """Reads a line of a table's header, body or footer."""
        return self._read_row(line) or self._read_header(line.text) or self._read_ending(line)

    def _running(self) -> _Launch | None:
        """Returns the last launch, unless its footer has been read."""
        return self._launches[-1] if self._launches and not self._launches[-1].finished else None

    def _starting(self) -> _Launch:
        """Returns the launch that a header line belongs to, which is a new one if the last has rows or has ended."""
        launch = self._running()
        if not launch or launch.tables or launch.crash:
            check_run_count(len(self._launches))
            self._launches.append(launch := _Launch())
        if self._mention:
            launch.title, launch.mention, self._mention = self._title, self._mention, None
        return launch

    def _read_header(self, text: str) -> bool:
        """Reads a line above the rows. A line that only mentions a program or a version is noted, and not claimed."""
        if "_perf" in text and "Collective test" not in text and (program := _PROGRAM.search(text)):
            title = text[: program.start()].strip(" -#")
            self._title = title if " node" in title else ""
            self._mention = cast(Operation, program[1]) if len(set(_PROGRAM.findall(text))) == 1 else None
        if "NCCL version" in text and (launch := self._running()) and (version := _VERSION.search(text)):
            launch.version = version[1]
        if "busbw" in text and (header := _HEADER.search(text)):
            names = text[header.start() :].split()
            if "busbw" not in names or len(names) > MAX_COLUMNS:
                return False
            self._starting().layout = layout_of_header(names)
        elif " Rank " in text and (rank := _RANK.search(text)):
            launch = self._starting()
            launch.ranks[int(rank["rank"])] = rank["group"], rank["host"]
            launch.devices.add(rank["device"].strip())
        elif "Collective test" in text and (banner := _BANNER.search(text)):
            if banner[1] == "starting":
                self._restart().banner = banner[2]
            elif self._launches and not self._launches[-1].banner:
                self._launches[-1].banner = banner[2]
        elif "# Using devices" in text:
            if (launch := self._running()) and launch.ranks:
                self._restart()
        else:
            return text.startswith("#") and bool(_REMARK.match(text))
        return True

    def _restart(self) -> _Launch:
        """Returns a new launch. It takes the place of one that has listed its ranks and has gone no further."""
        if (launch := self._running()) and launch.ranks and not launch.tables and not launch.crash:
            self._launches.pop()
        return self._starting()

    def _read_ending(self, line: Line) -> bool:
        """Reads a line of the footer, or one that reports a crash."""
        text, last = line.text, self._launches[-1] if self._launches else None
        if last and ("Out of bounds" in text or "Avg bus" in text) and (footer := _FOOTER.search(text)):
            last.finished = True
            last.verdict = last.verdict or (_quoted(line, footer.start()) if footer[1] else None)
        elif " failure " in text and (crashed := _CRASHED.search(text)):
            launch = last if last and (last.verdict or not last.finished) else self._starting()
            launch.crash = launch.crash or _quoted(line, crashed.start())
        elif last and not last.finished and (abort := next((each for each in _ABORTS if each in text), None)):
            last.crash = last.crash or _quoted(line, text.index(abort))
        else:
            return False
        return True

    def _read_row(self, line: Line) -> bool:
        """Reads a row, under its launch's header if there is one."""
        launch = self._running()
        header = launch.layout if launch else None
        if not (header or any(map(line.text.__contains__, _ROW_CUES))) or not (found := _ROW.search(line.text)):
            return False
        values = _row_values(line, found.start())
        if not (layout := header or layout_of_row(values)):
            return False
        launch = launch or self._starting()
        named = layout.pair(values)
        try:
            row = layout.parse(values)
        except SkipLine:
            if len(named) < len(layout.columns) and _counts_wrong_values(named):
                launch.crash = launch.crash or f"wrong values at {values[0]} bytes, in a row that is cut off"
            raise
        self._add_row(launch, layout, row, rooted=dict(named).get("root", "-1") != "-1")
        return True

    def _add_row(self, launch: _Launch, layout: Layout, row: CollectiveResult, rooted: bool) -> None:
        """Adds a row to the launch's last table. A smaller size, or another type or reduction, starts a new table."""
        if self._rows >= MAX_ROWS:
            raise SkipLine(f"only the first {MAX_ROWS:,} rows of nccl-tests are kept")
        table = launch.tables[-1] if launch.tables else None
        last = table.rows[-1] if table else row
        continues = (last.type, last.redop) == (row.type, row.redop) and last.bytes <= row.bytes
        if not table or table.layout != layout or not continues:
            check_run_count(self._tables)
            self._tables += 1
            if self._mention:  # a command line stands between two pasted tables
                launch = self._starting()
                launch.layout = layout if layout.from_header else None
            launch.tables.append(table := Table(layout=layout, rooted=rooted))
        table.rows.append(row)
        self._rows, self._mention = self._rows + 1, None
        if row.out_of_place.wrong or (row.in_place and row.in_place.wrong):
            table.failure = table.failure or f"wrong values at {row.bytes:,} bytes"

    def runs(self) -> Iterator[ComparableRun]:
        """Yields a run for each table, and for each launch that failed before its first row."""
        for launch in self._launches:
            yield from (_as_run(launch, table) for table in launch.tables)
            if not launch.tables and (launch.verdict or launch.crash):
                yield _as_run(launch, None)


def _quoted(line: Line, start: int) -> str:
    return f"line {line.number} says: {line.text[start : start + 100].strip()}"


def _row_values(line: Line, start: int) -> list[str]:
    """Returns the values of the row at `start`. It is printed in parts, and a launcher may put its prefix on each."""
    text = line.text[start:] + " "
    for prefix in (line.source, line.text[:start].strip()):
        if prefix.endswith((":", ")")):
            text = text.replace(f"{prefix} ", " ")
    return [value for value in _TAG.sub(" ", text).split() if not _TIMESTAMP.fullmatch(value)]


def _counts_wrong_values(named: list[tuple[str, str]]) -> bool:
    """Returns whether part of a row reports wrong values. Other output that breaks into the row reports none."""
    values = dict(named)
    is_intact = all(values.get(name, "")[:1].isdigit() for name in ("time", "algbw", "busbw"))
    return is_intact and bool(_WRONG.fullmatch(values.get("#wrong", "")))


def _as_run(launch: _Launch, table: Table | None) -> ComparableRun:
    """Returns the run in one table of a launch, or without a table the run that failed before its first row."""
    hosts, groups = launch.hosts(), len({group for group, _ in launch.ranks.values()})
    listed = len(hosts) or None
    possible = _operations(launch, table, listed)
    ranks = _ranks(table, possible, listed) if table else listed
    is_last = not table or table is launch.tables[-1]
    failure = (table and table.failure) or launch.verdict or (launch.crash if is_last else None)
    facts = {
        "hardware": ", ".join(sorted(launch.devices)),
        "version.nccl": launch.version,
        "nodes": str(len(set(hosts))) if listed and ranks == listed else None,
        "groups": str(groups) if groups > 1 else None,
        "type": table.rows[0].type if table else None,
        "redop": table.rows[0].redop if table else None,
    }
    notes = {
        f"It lists {listed} ranks, which its rows contradict.": listed and ranks != listed,
        f"Its {ranks} ranks are worked out from its rows.": ranks and ranks != listed,
        f"Its figures are those of one of {groups} groups of ranks that ran side by side.": groups > 1,
        "It has no footer, so the run may have been cut short.": is_last and not launch.finished and not failure,
    }
    return ComparableRun(
        name=launch.title,
        kind=NcclTestsReader.kind,
        ranks=ranks,
        rows=tuple(table.rows) if table else (),
        operation=next(iter(possible)) if len(possible) == 1 else None,
        facts={name: value for name, value in facts.items() if value},
        notes=tuple(note for note, applies in notes.items() if applies),
        failure=failure,
    )


def _operations(launch: _Launch, table: Table | None, listed: int | None) -> set[Operation]:
    """Returns the programs that may have run. The banner decides, and a mention counts only if the table agrees."""
    if launch.banner:
        return set(_PROGRAM.findall(launch.banner))
    possible = table.possible_operations(listed) if table else set(OPERATIONS)
    return {launch.mention} if launch.mention and launch.mention in possible else possible


def _ranks(table: Table, operations: set[Operation], listed: int | None) -> int | None:
    """Returns the listed number of ranks if the rows allow it, or else the only number that they allow, if any."""
    allowed = {ranks for operation in operations or OPERATIONS if (ranks := table.possible_ranks(operation))}
    if listed and any(listed in ranks for ranks in allowed):
        return listed
    return ranks[0] if operations and len(allowed) == 1 and len(ranks := allowed.pop()) == 1 else None
