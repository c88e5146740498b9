"""Reads CSV and JSON records that have a loss, a held-out metric or a speed."""

import json
import re
from collections.abc import Sequence
from typing import Any

from raydp.core.errors import InputError
from raydp.logs import vocabulary
from raydp.logs.columns import Columns, columns_of
from raydp.logs.csv_format import Header, find_header, parse_number
from raydp.logs.figures import Figure
from raydp.logs.layouts import split_numbers
from raydp.logs.reader import Reader
from raydp.logs.text import Line, SkipLine

_TENSORBOARD = ("Wall time", "Step", "Value")
_DECIMALS = re.compile(r"\.(?<![@_][0-9]\.)[0-9]")  # other than in a name such as mAP@0.5
_COUNTER_CELL = re.compile(r'(?i)(?:step|iter|iteration|epoch)"?\s*(?:[,;\t|](?!\s*\d)|$)')
_MAY_BE_READ = re.compile("loss|val|test|dev|sample|image|img|tok|rate|throughput|time|ms|sec|dt")
_decode = json.JSONDecoder().raw_decode


class _TableReader(Reader):
    """Reads rows of named values, which may come in any order."""

    def __init__(self, file_name: str) -> None:
        super().__init__(file_name)
        self.collector.in_order = False
        self._names: tuple[str, ...] = ()  # of the first table that had nothing to read

    def _add_row(self, columns: Columns, row: Sequence[Any], delimiter: str = ",") -> None:
        """Records one row of text, or of JSON's values. Raises `SkipLine` if it is unusable."""
        step = None if columns.step is None else _step(row[columns.step], delimiter)
        epoch = None if columns.epoch is None else _epoch(row[columns.epoch], delimiter)
        source = "" if columns.rank is None else str(row[columns.rank])
        prefix = "" if columns.run is None else str(row[columns.run] or "")
        split = "" if columns.split is None else str(row[columns.split])
        for name, found in columns.training.items():
            name = f"{prefix} {name}".strip() if prefix else name
            if split and vocabulary.is_held_out(split):
                self._add_others(
                    columns, _as_held_out(_values(found, row, delimiter), split), step, epoch, source, name
                )
            elif values := _values(found, row, delimiter):
                run = self.collector.add(step, values, epoch, source, name)
                run.trainer, run.is_sure = run.trainer or columns.trainer, True
        for name, found in columns.others.items():
            for figure, index in found:
                if row[index] != "" and (value := _number_or_none(row[index], delimiter)) is not None:
                    self._add_others(columns, {figure: value}, step, epoch, source, f"{prefix} {name}".strip())

    def _add_others(
        self,
        columns: Columns,
        values: dict[Figure, float],
        step: int | None,
        epoch: float | None,
        source: str,
        name: str,
    ) -> None:
        run = self.collector.current(name)
        run.trainer, run.is_sure = run.trainer or columns.trainer, True
        for figure, value in values.items():
            if figure.role == "held_out":
                self.collector.add_evaluation(step, {figure: value}, epoch, source, name)
            else:
                run.add_total(figure, value, step, epoch)

    def near_miss(self) -> str:
        """Returns the names that a table does have, as one of them may be its loss."""
        listed = ", ".join(name[:40] for name in self._names[:12])
        return f"Its columns are {listed}, and none of those is known as a loss or a speed." if listed else ""


def _are_names(cells: tuple[str, ...]) -> bool:
    return len(cells) > 1 and all(re.fullmatch(r"[^\s:=]*(?: [^\s:=]+)?", cell) for cell in cells)


def _number(cell: Any, delimiter: str, whole: bool = False) -> float | None:
    """Returns the number in a cell, or None if it is missing. Raises `SkipLine` if it has anything else."""
    if type(cell) in (int, float):
        return float(cell)
    return None if cell is None else parse_number(str(cell).strip(), delimiter, whole)


def _number_or_none(cell: Any, delimiter: str) -> float | None:
    """Returns the number in a cell of a column that may also hold text, such as the name of a dataset."""
    try:
        return _number(cell, delimiter)
    except SkipLine:
        return None


def _values(found: list[tuple[Figure, int]], row: Sequence[Any], delimiter: str) -> dict[Figure, float]:
    return {figure: value for figure, index in found if (value := _number(row[index], delimiter)) is not None}


def _step(cell: Any, delimiter: str) -> int:
    if type(cell) is int or (type(cell) is str and cell.isdecimal()):
        return int(cell)
    step = _number(cell, delimiter, whole=True)
    if step is None or not step.is_integer():
        raise SkipLine("its step is not a whole number")
    return int(step)


def _epoch(cell: Any, delimiter: str) -> float | None:
    """Returns the epoch in a cell, which may also be written as `3/10`, or None if there is none."""
    if type(cell) is not str:
        return _number_or_none(cell, delimiter)
    return float(cell) if cell.isdecimal() else _number_or_none(cell.partition("/")[0], delimiter)


def _as_held_out(values: dict[Figure, float], split: str) -> dict[Figure, float]:
    """Returns the losses of a row that is about the held-out `split`, under that split's name."""
    named = {
        vocabulary.held_out_metric(f"{split} {each.name}", any_name=True): values[each] for each in values if each.name
    }
    return {figure: value for figure, value in named.items() if figure}


class CsvReader(_TableReader):
    """Reads CSV. A new header starts a new table, with runs of its own, unless it just repeats the one before."""

    kind, description = "csv", "CSV"
    _header: Header | None = None
    _columns: Columns | None = None
    _next_header: Header | None = None  # which may be a sentence, until a row fits it

    def read(self, line: Line) -> bool:
        """Reads a header, or a row below one."""
        text = line.text
        if (text[0] == '"' or not _DECIMALS.search(text)) and (header := self._header_in(text)):
            self._next_header = None if header == self._header else header
            return True
        if self._next_header and self._fits(self._next_header, text):
            self._header, self._next_header = self._next_header, None
            self._columns = self._meaning(self._header.names)
            self.collector.end_runs()
        if self._header is None or self._columns is None or self._header.delimiter not in text or '{"' in text:
            return False
        if any(row := self._header.row(text)):
            self._add_row(self._columns, row, self._header.delimiter)
        return True

    def _header_in(self, text: str) -> Header | None:
        """Returns the header that a line may be. Beside numbers, or amid a table, it has to name a step or an epoch."""
        if text[0].isdecimal() or '{"' in text:
            return None
        if (self._header or len(split_numbers(text, 1)) > 1) and not _COUNTER_CELL.search(text):
            return None
        if not self._names and (any_header := find_header(text, _are_names)):
            self._names = any_header.names
        return find_header(text, self._meaning)

    def _fits(self, header: Header, text: str) -> bool:
        """Returns whether a line is a row of that table, with a number in a column that is read."""
        if header.delimiter not in text or (columns := self._meaning(header.names)) is None:
            return False
        try:
            row, found = header.row(text), [*columns.training.values(), *columns.others.values()]
        except SkipLine:
            return False
        return any(re.match(r"(?i)[-+.\d]|nan|inf", row[index]) for each in found for _, index in each)

    def _meaning(self, names: tuple[str, ...]) -> Columns | None:
        """Returns what the columns mean. TensorBoard names the metric only in the name of its export."""
        if names[:3] != _TENSORBOARD:
            return columns_of(names) if _MAY_BE_READ.search(" ".join(names).lower()) else None
        run, _, tag = re.sub(r"(?i)( ?\(\d+\))?(\.(csv|txt|gz))*$", "", self.file_name).rpartition("tag-")
        split = vocabulary.in_words(run).rpartition(" ")[2]  # Keras, for one, makes a run of each split
        name = f"{split} {tag}" if vocabulary.is_held_out(split) and not vocabulary.is_held_out(tag) else tag
        if columns := columns_of((*names[:2], name)):
            return columns
        raise InputError(
            "this is TensorBoard's export, which names its metric only in the file's name, and that names no loss, "
            "held-out metric or speed. Rename it after the metric, as in run1-tag-train_loss.csv."
        )


class JsonReader(_TableReader):
    """Reads lines that hold one JSON object each, which may follow a logger's prefix."""

    kind, description = "jsonl", "JSON records"
    cues = ("{",)

    def read(self, line: Line) -> bool:
        """Reads an object that has a loss, a held-out metric or a speed."""
        text = line.text
        if (start := 0 if text[0] == "{" else text.find('{"')) < 0 or text.startswith("{'"):
            return False
        try:
            record, _ = _decode(text, start)
            if dict in map(type, record.values()):
                record = _flattened(record)
        except (ValueError, RecursionError):
            if self.collector.runs and start == 0:
                raise SkipLine("a JSON record that is cut off or not valid") from None
            return False
        if (columns := columns_of(tuple(record))) is None:
            self._names = self._names or tuple(record)
            return False
        self._add_row(columns, list(record.values()))
        return True


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a record without nested ones, in which `{"train": {"loss": 1}}` is `{"train/loss": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        inner = _flattened(value) if isinstance(value, dict) else None
        flat |= {key: value} if inner is None else {f"{key}/{name}": each for name, each in inner.items()}
    return flat
