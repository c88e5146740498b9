"""Keeps credentials out of what is printed and stored."""

import re
from typing import Any

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"secret|passw|credential|apikey|(^|[_.-])(token|pass|pwd|auth|authorization)($|[_.-])|[_.-]key($|_id$)",
    re.IGNORECASE,
)
_TOKENIZER_WORDS = re.compile(r"(pad|bos|eos|unk|sep|cls|mask)_token")
_URI_PASSWORD = re.compile(r"(://[^/:\s]*:)(?!\d+(?:[/?\s]|$))(?:\S*|[^@\n]*)@")
_URI_TOKEN = re.compile(r"(https?://)[^/:@\s]+@")
_QUERY_SECRET = re.compile(r"((?:[?&;]|%3B)[\w-]*?(?:secret|passw|pwd|token|key|sig)[\w-]*(?:=|%3D))[^&;\s]+", re.I)


def without_passwords(text: str) -> str:
    """Returns `text` with the passwords and tokens in its URIs hidden."""
    text = _URI_TOKEN.sub(rf"\1{HIDDEN}@", _URI_PASSWORD.sub(rf"\1{HIDDEN}@", text))
    return _QUERY_SECRET.sub(rf"\1{HIDDEN}", text)


def redacted(value: Any, name: str = "") -> Any:
    """Returns a copy of nested settings that hides passwords in URIs, and text under a name such as `HF_TOKEN`."""
    if isinstance(value, dict):
        return {key: redacted(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item, name) for item in value]
    if isinstance(value, str):
        return HIDDEN if _SECRET_NAME.search(_TOKENIZER_WORDS.sub("", name)) else without_passwords(value)
    return value
