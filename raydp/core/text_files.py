"""Reads the small text files that people write, such as job files."""

from pathlib import Path

import webencodings

from raydp.core.errors import InputError


def read_small_text(path: Path, what: str, max_bytes: int) -> str:
    """Returns the text of a file in UTF-8, or in UTF-16 with a byte-order mark. Errors call the file `what`."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise InputError(f"{path}: {what} holds at most {max_bytes // 1024} KiB.")
    try:
        return webencodings.decode(raw, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
