"""Converts users' names and values to forms that MLflow accepts."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

MAX_TEXT = 5000  # MLflow cuts longer params and refuses longer tags; each run's files have it all


def texts(values: Mapping[str, Any]) -> dict[str, str]:
    """Returns each value as text that fits in a param or a tag. Values that are not strings become JSON."""
    whole = {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}
    return {name: text if len(text) <= MAX_TEXT else text[: MAX_TEXT - 1] + "…" for name, text in whole.items()}


def safe_name(name: str, keep: str = "") -> str:
    """Returns `name` with only the characters that MLflow accepts, and those in `keep`.

    A name that has to change gets a hash as a suffix, so that different names stay different.
    """
    safe = re.sub(rf"[^\w. {keep}-]|^\.", "_", name)[:200]
    return name if safe == name and name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
