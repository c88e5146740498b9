"""Formats tables and numbers as text."""

import io
import math
import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from raydp.analysis.target import dollars
from raydp.core.budget import Limits

Rows = list[dict[str, str]]  # each row has its text by the name of the column


def columns(rows: Rows) -> list[str]:
    """Returns the names of the columns that have text in at least one row."""
    return [name for name in dict.fromkeys(name for row in rows for name in row) if any(row.get(name) for row in rows)]


def table(rows: Rows, left: Sequence[str] = ()) -> list[str]:
    """Returns the lines of a plain table. Columns not named in `left` are right-aligned, with `-` for no value."""
    names = columns(rows)
    layout = Table(*(Column(name, justify="left" if name in left else "right") for name in names), box=None)
    layout.pad_edge = False
    return _render(layout, [[row.get(name) or ("" if name in left else "-") for name in names] for row in rows])


def markdown_table(rows: Rows) -> list[str]:
    """Returns the lines of a Markdown table, with its text escaped."""
    names = columns(rows)
    layout = Table(*map(markdown_text, names), box=box.MARKDOWN)
    return _render(layout, [[markdown_text(row.get(name, "")) for name in names] for row in rows])


def _render(layout: Table, rows: list[list[str]]) -> list[str]:
    """Returns the lines of a table. They are never wrapped or cut, so that they survive logs and pasting."""
    for row in rows:
        layout.add_row(*row)
    console = Console(file=io.StringIO(), width=10**6, height=1, markup=False, emoji=False, legacy_windows=False)
    lines = ("".join(segment.text for segment in line).rstrip() for line in console.render_lines(layout, pad=False))
    return list(filter(None, lines))


def markdown_text(text: str) -> str:
    """Escapes `text` for Markdown. MLflow accepts a backslash only before some signs, so others become entities."""
    escaped = re.sub(r"([\\`*_\[\]>|#~])", r"\\\1", " ".join(text.split()))
    return re.sub(r"[<&$@]", lambda sign: f"&#{ord(sign[0])};", escaped)


def duration(seconds: float) -> str:
    """Returns a time in seconds, minutes or hours, whichever is easiest to read."""
    if seconds < 120:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def device_time(seconds: float, price: float | None) -> str:
    """Returns an amount of device time in words, with its cost if there is a price per device-hour."""
    return f"{duration(seconds)} of device time" + (f" ({money(dollars(seconds, price))})" if price else "")


def money(amount: float) -> str:
    """Returns an amount in dollars, with at least two significant digits."""
    return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.{1 - math.floor(math.log10(amount or 1))}f}"


def limits_text(limits: Limits) -> str:
    """Returns limits in the units that the job gave, such as `60 min and $50.00`."""
    parts = [f"{limits.minutes:g} min"] if limits.minutes else []
    if hours := limits.device_hours:
        parts.append("1 device-hour" if hours == 1 else f"{hours:g} device-hours")
    return " and ".join([*parts, *([money(limits.dollars)] if limits.dollars else [])])


def significant(value: float, digits: int = 3) -> str:
    """Returns a number with that many significant digits. A large one is written in full, with no exponent."""
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:#.{digits}g}".rstrip(".")


def in_bytes(size: float) -> str:
    """Returns a size with its unit, in powers of 1024 as nccl-tests counts them."""
    power = max((power for power in range(4) if size >= 1024**power), default=0)
    return f"{size / 1024**power:.6g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
