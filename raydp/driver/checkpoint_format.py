"""The files of a checkpoint.

A file is a header as one line of JSON, then the trial's history as JSON, then the executor's state. The header's key
`notes` holds the history's length in bytes.

Writing the whole history each time would take bytes in proportion to the square of the epochs. So a file has only what
was added to an earlier history, and its key `earlier` names the history file that has the part before that.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raydp.core.formats import VERSIONS, NewerFormatError, from_json, to_json
from raydp.core.history import GROWING, History
from raydp.core.series import as_series


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """All that a trial needs to go on from `step`."""

    step: int
    history: History
    state: bytes  # the executor's own


@dataclass(frozen=True, kw_only=True)
class HistoryFile:
    """A history that has been stored, and the name of the file that has its last part."""

    name: str
    history: History


def encode(checkpoint: Checkpoint, earlier: HistoryFile | None = None) -> bytes:
    """Returns a checkpoint's file. It leaves out the part of the history that it shares with `earlier`."""
    history, link = checkpoint.history, {}
    if earlier:
        now, then = vars(history), vars(earlier.history)
        lengths = {field: as_series(now[field]).shared_length(then[field]) for field in GROWING}
        history = dataclasses.replace(history, **{field: now[field][lengths[field] :] for field in GROWING})
        link = {"earlier": {"file": earlier.name, "lengths": list(lengths.values())}}
    notes = json.dumps(to_json(history) | link).encode()
    body = notes + checkpoint.state
    header = {"format": VERSIONS[History], "step": checkpoint.step, "notes": len(notes)}
    return json.dumps(header | {"sha256": _checksum(header, body)}).encode() + b"\n" + body


def decode(content: bytes, history_file: Callable[[str], bytes | None] = lambda name: None) -> Checkpoint | None:
    """Returns the checkpoint in a file, or None if that file or one that it needs is damaged or missing.

    `history_file` returns the content of the history file with a name.
    """
    if not (opened := _open(content)):
        return None
    step, notes, state = opened
    parts = [notes]
    while earlier := parts[-1].get("earlier"):
        if not (opened := _open(history_file(earlier["file"]) or b"")):
            return None
        parts.append(opened[1])
    items: dict[str, Any] = {field: [] for field in GROWING}
    for part in reversed(parts):
        history = from_json(part, History)
        for field, length in zip(GROWING, part.get("earlier", {}).get("lengths", [0] * len(GROWING)), strict=False):
            items[field][length:] = vars(history)[field]
    return Checkpoint(step=step, history=dataclasses.replace(history, **items), state=state)


def _open(content: bytes) -> tuple[int, dict[str, Any], bytes] | None:
    """Returns the step, the history and the state in a file, or None if it is damaged."""
    line, _, body = content.partition(b"\n")
    try:
        header = json.loads(line)
        if _checksum({name: header[name] for name in ("format", "step", "notes")}, body) != header["sha256"]:
            return None
    except (ValueError, KeyError, TypeError):
        return None
    if header["format"] > VERSIONS[History]:
        raise NewerFormatError("The checkpoint was written by a newer raydp. Upgrade to resume from it.")
    return header["step"], json.loads(body[: header["notes"]]), body[header["notes"] :]


def _checksum(header: dict[str, int], body: bytes) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    digest.update(body)
    return digest.hexdigest()
