"""Finds the named numbers in a line of text, such as `val loss 1.23` or `'lr': 1e-3`.

Both the metric of a script's trial and the logs of other trainers are read with this.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

COLOURS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
PROGRESS_BAR = re.compile(r"%\||it/s|s/it")
NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?:\.\d+)?(?!\d)|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)"

# What follows a name: a colon or a space, any quote or `tensor(`, and a number, a percentage, a fraction or a time.
_VALUE = re.compile(
    r"""(?:['"\])]?\s*+(?P<aside>\([^()]{1,30}\)|\[[^][]{1,30}\])?\s*+[:=│┃]\s*+['"\[(]?|\s*+\|\s*+|\s++(?:is\s++)?)"""
    rf"(?:[a-z][\w.]{{1,20}}\(\[?)?(?P<number>(?>{NUMBER}))"
    r"(?:(?P<percent> ?%(?!\|))|/(?P<total>\d+)\b|(?P<unit>ms|s|sec| (?:ms|s|sec)\b(?!/|\s*[:=]|\s+\d)))?"
    r"(?![\w%]|[.,]\d)",
    re.IGNORECASE,
)
_WORD_END = re.compile(r"\w\b")
_TOKEN = r"(?:top \d|[a-z_])[\w/@.-]{0,80}"
_NAME = re.compile(rf"(?<![\w/@.-])(?:{_TOKEN} ){{0,4}}{_TOKEN}\Z", re.IGNORECASE)


class Field(NamedTuple):
    """A number in a line, with what is written around it. Its spans are positions in that line."""

    name: str  # up to five words before the number, which may begin with some of the sentence around them
    aside: str  # the text in brackets between the name and the number, such as `ms`
    unit: str  # of a time, where that follows the number
    has_suffix: bool  # the unit is joined to the number, as in `5s`
    span: tuple[int, int]
    total_span: tuple[int, int] | None  # of the 1000 in `873/1000`
    value: float  # a percentage or a fraction is divided out


def fields_in(line: str) -> Iterator[Field]:
    """Yields each number in a line that follows a name."""
    return (field for word in _WORD_END.finditer(line) if (field := field_after(line, word.end())) and field.name)


def field_after(line: str, name_end: int) -> Field | None:
    """Returns the field whose name ends at that position, or None if no number follows there."""
    if not (found := _VALUE.match(line, name_end)):
        return None
    name, aside = _NAME.search(line, max(0, name_end - 120), name_end), (found["aside"] or "")[1:-1]
    value = to_number(found["number"], percent=bool(found["percent"]) or aside == "%")
    if found["total"]:
        value = value / float(found["total"]) if float(found["total"]) else math.nan
    return Field(
        name=name[0] if name else "",
        aside=aside,
        unit=(found["unit"] or "").strip(),
        has_suffix=(found["unit"] or "").isalpha(),
        span=found.span("number"),
        total_span=found.span("total") if found["total"] else None,
        value=value,
    )


def to_number(text: str, percent: bool = False) -> float:
    """Returns the value of a number, in which commas may group thousands. Raises `ValueError` for other text."""
    value = float(text.replace(",", "") if "," in text and re.fullmatch(NUMBER, text) else text)
    return float(f"{value / 100:.12g}") if percent else value  # or 87.3% would be 0.8729999999999999
