"""Parses CSV as spreadsheets and loggers write it. It goes line by line, as a table may lie among other output."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass

from raydp.core.errors import InputError
from raydp.logs.text import NUMBER, SkipLine

_MISSING = {"", "-", "na", "n/a", "#n/a", "null", "none"}
_PLAIN_NUMBER = re.compile(NUMBER).fullmatch
AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # the mark could be decimal, or could group thousands


@dataclass(frozen=True)
class Header:
    """The column names of a table, and the delimiter between them."""

    names: tuple[str, ...]
    delimiter: str

    def row(self, text: str, strict: bool = False) -> list[str]:
        """Returns the values in one line of the table. Raises `SkipLine` unless there is one for each column.

        Unless it is `strict`, it tolerates stray quotes, and delimiters that end only the header or only the row.
        """
        values = _split(text, self.delimiter, strict)
        if len(values) == len(self.names) and self.names[-1]:
            return values
        width = len(self.names) if strict else max(index for index, name in enumerate(self.names, 1) if name)
        if len(values) < width or any(values[width:]):
            raise SkipLine("a row with more or fewer values than the header")
        return values


def find_header(text: str, accept: Callable[[tuple[str, ...]], object]) -> Header | None:
    """Returns `text` as a header, if one of the usual delimiters splits it into names that `accept` approves."""
    for delimiter in (each for each in ",;\t|" if each in text):
        if accept(names := tuple(_split(text, delimiter))):
            return Header(names, delimiter)
    return None


def _split(text: str, delimiter: str, strict: bool = False) -> list[str]:
    if '"' not in text:
        return list(map(str.strip, text.split(delimiter))) if " " in text else text.split(delimiter)
    rows = csv.reader([text], delimiter=delimiter, skipinitialspace=strict or delimiter != "\t", strict=strict)
    try:
        return [each.strip() for each in next(rows)]
    except csv.Error:
        raise SkipLine("a row that is not CSV") from None


def parse_number(value: str, delimiter: str, whole: bool = False) -> float | None:
    """Returns the number in `value`, or None if it is missing. It may have a decimal comma or grouped digits.

    Raises `InputError` for a number such as `1,234`, unless the context decides it: commas are decimal in a table
    with semicolons, and elsewhere they group thousands in a number that has to be `whole`.
    """
    if not value or (not whole and _PLAIN_NUMBER(value)):
        return float(value) if value else None
    text = re.sub(r"(?<=\d)[\s'’](?=\d{3})", "", value)
    if text.lower() in _MISSING:
        return None
    if AMBIGUOUS_NUMBER.fullmatch(text):
        may_group = "," in text and delimiter != ";"
        if whole != may_group:
            raise InputError(f"{value} could have decimals or thousands. Save numbers ungrouped, with a point.")
        text = text.replace(",", "") if whole else text
    marks = re.findall(r"[.,]", text)
    if len(marks) > 1 and re.fullmatch(r"-?\d{1,3}(?:[.,]\d{3})+(?:[.,]\d+)?", text):
        text = text.replace(marks[0], "")
    text = text.replace(",", ".")
    if not _PLAIN_NUMBER(text):
        raise SkipLine("a value that should be a number is not")
    return float(text)
