"""Tables and numbers as text. A table is never wrapped or cut, so it survives logs and pasting."""

import math
import re
from collections.abc import Mapping, Sequence

from rich.cells import cell_len


def columns(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """The rows' keys, less those that are empty throughout."""
    return [name for name in dict.fromkeys(name for row in rows for name in row) if any(row.get(name) for row in rows)]


def table(rows: Sequence[Mapping[str, str]], left: Sequence[str] = ()) -> list[str]:
    names = columns(rows)
    cells = [names, *([row.get(name) or ("" if name in left else "-") for name in names] for row in rows)]
    widths = [max(cell_len(line[column]) for line in cells) for column in range(len(names))]

    def padded(text: str, name: str, width: int) -> str:
        space = " " * (width - cell_len(text))
        return text + space if name in left else space + text

    return ["  ".join(map(padded, line, names, widths)).rstrip() for line in cells]


def markdown_text(text: str) -> str:
    """MLflow's renderer takes a backslash before some signs only, so the others become entities."""
    escaped = re.sub(r"([\\`*_\[\]>|#~])", r"\\\1", " ".join(text.split()))
    return re.sub(r"[<&$@]", lambda sign: f"&#{ord(sign[0])};", escaped)


def markdown_table(rows: Sequence[Mapping[str, str]]) -> list[str]:
    names = columns(rows)
    header, *body = ([markdown_text(row.get(name, "")) for name in names] for row in ({n: n for n in names}, *rows))
    return [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(names), *body)]


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def money(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.{1 - math.floor(math.log10(amount or 1))}f}"


def significant(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:#.{digits}g}"


def in_bytes(size: float) -> str:
    """As nccl-tests counts them, in powers of 1024."""
    power = max((power for power in range(4) if size >= 1024**power), default=0)
    return f"{size / 1024**power:.6g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
