"""Plain-text tables that are never wrapped or cut, so that they survive logs and pasting."""

from collections.abc import Mapping, Sequence

from rich.cells import cell_len


def table(rows: Sequence[Mapping[str, str]], left: Sequence[str] = ()) -> list[str]:
    """Columns are the rows' keys. One that is empty throughout is left out."""
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if any(row.get(name) for row in rows)]
    cells = [names, *([row.get(name) or ("" if name in left else "-") for name in names] for row in rows)]
    widths = [max(cell_len(line[column]) for line in cells) for column in range(len(names))]

    def padded(text: str, name: str, width: int) -> str:
        space = " " * (width - cell_len(text))
        return text + space if name in left else space + text

    return ["  ".join(map(padded, line, names, widths)).rstrip() for line in cells]


def significant(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:#.{digits}g}"


def in_bytes(size: float) -> str:
    """As nccl-tests counts them, in powers of 1024."""
    power = max((power for power in range(4) if size >= 1024**power), default=0)
    return f"{size / 1024**power:.6g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
