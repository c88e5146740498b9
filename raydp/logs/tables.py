"""Reads CSV and JSON Lines that have a column for the step, and one for a loss or a rate."""

import functools
import json
import re
from typing import NamedTuple

from raydp.logs.csv_format import Header, find_header, name_in_words, parse_number
from raydp.logs.reader import Reader
from raydp.logs.text import Line, SkipLine

_NAMES_BY_ROLE = {
    "step": r"(?:trainer |global |train )*(?:step|iter|iteration)",
    "rate": r"rate|throughput|(?:train )?(?:samples|images|imgs?) (?:per )?s(?:ec|econd)?",
    "epoch": r"epoch",
    "rank": r"rank",
    "run": r"run(?: id| name)?|device",
    "split": r"split|phase|mode|stage",
}
_LOSS = re.compile(r"(?:train(?:ing)? )?loss(?: step)?")
_OTHER_LOSS = re.compile(r"(?!.*\b(?:val|valid|validation|eval|test|dev|scale|min|max|epoch)\b).*\bloss\b")
_JSON = re.compile(r'^\{|\{"')


class _Columns(NamedTuple):
    """The indices of the columns that are read: by their role, and for the losses by the name of their run."""

    roles: dict[str, int]
    losses: dict[str, int]


@functools.lru_cache(maxsize=64)
def _find_columns(names: tuple[str, ...]) -> _Columns | None:
    """Returns what to read from a table with these column names, or None if it is not a training log.

    If no column is plainly the loss, each column such as `gpu_loss` is a run of its own.
    """
    words = [name_in_words(name) for name in names]
    roles = {}
    for role, pattern in _NAMES_BY_ROLE.items():
        if found := [index for index, word in enumerate(words) if re.fullmatch(pattern, word)]:
            roles[role] = max(found, key=lambda index: "global" in words[index])
    others = {names[index].strip(): index for index, word in enumerate(words) if _OTHER_LOSS.match(word)}
    plain = [index for index, word in enumerate(words) if _LOSS.fullmatch(word)]
    losses = {f"column {index + 1}" if len(plain) > 1 else "": index for index in plain} or others
    return _Columns(roles, losses) if "step" in roles and (losses or "rate" in roles) else None


class _TableReader(Reader):
    """Reads rows of named values, which may come in any order."""

    def __init__(self, file_name: str) -> None:
        super().__init__(file_name)
        self.collector.in_order = False

    def _add_row(self, names: tuple[str, ...], values: list[str], delimiter: str = ",") -> bool:
        """Records one row, and returns whether its columns are those of a training log."""
        columns = _find_columns(names)
        if columns is None or not any(values):
            return columns is not None
        row = dict.fromkeys(_NAMES_BY_ROLE, "") | {role: values[index] for role, index in columns.roles.items()}
        if re.match(r"val|eval|test|dev", row["split"].lower()):
            raise SkipLine("not of training")
        step, rate = parse_number(row["step"], delimiter, whole=True), parse_number(row["rate"], delimiter)
        if step is None or not step.is_integer() or step < 0:
            raise SkipLine("its step is not a whole number")
        epoch = int(row["epoch"]) if row["epoch"].isdecimal() else 0
        losses = {name: parse_number(values[index], delimiter) for name, index in columns.losses.items()}
        for name, loss in (losses or {"": None}).items():
            if measured := {role: value for role, value in (("loss", loss), ("rate", rate)) if value is not None}:
                self.collector.add(int(step), measured, epoch, source=row["rank"], name=f"{row['run']} {name}".strip())
        return True


class CsvReader(_TableReader):
    """Reads CSV. Each header starts a new table, with runs of its own."""

    kind, description = "csv", "CSV"
    _header: Header | None = None

    def read(self, line: Line) -> bool:
        """Reads a header, or a row below one."""
        text = line.text
        if _JSON.search(text):
            return False
        if re.search("step|iter", text.lower()) and (header := find_header(text, _is_header)):
            self._header = header
            self.collector.end_runs()
            return True
        if self._header is None or self._header.delimiter not in text:
            return False
        return self._add_row(self._header.names, self._header.row(text), self._header.delimiter)


def _is_header(names: tuple[str, ...]) -> bool:
    """Returns whether these are a training log's column names, and not a line such as `step, loss 2.3`."""
    return bool(_find_columns(names)) and not any(re.search(r"(?:^|[\s:=])[-+]?\d*\.\d", name) for name in names)


class JsonLinesReader(_TableReader):
    """Reads lines that hold one JSON object each, which may follow a logger's prefix."""

    kind, description = "jsonl", "JSON Lines"

    def read(self, line: Line) -> bool:
        """Reads an object that has a step, and a loss or a rate."""
        if not _JSON.search(line.text):
            return False
        try:
            record, _ = json.JSONDecoder().raw_decode(line.text, line.text.index("{"))
        except (ValueError, RecursionError):
            if self.collector.runs and line.text.startswith("{"):
                raise SkipLine("a JSON record that is cut off or not valid") from None
            return False
        return self._add_row(tuple(record), ["" if each is None else str(each).strip() for each in record.values()])
