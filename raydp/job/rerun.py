"""The command that runs one trial of a sweep again."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from raydp.core.settings import Settings
from raydp.job.document import scalar


def rerun_command(words: Sequence[str], keys: Mapping[str, Any], axes: Iterable[str], settings: Settings) -> str:
    """`words` and `keys` are what `JobSpec.without_axes` gave."""
    every = settings.params() | vars(settings)
    values = {axis: every.get(axis) for axis in sorted(axes, key=lambda axis: "." in axis)}
    if words:
        return shlex.join(["raydp", "sweep", *words, *(f"{axis}={_word(axis, each)}" for axis, each in values.items())])
    groups = {axis.partition(".")[0] for axis in axes}
    chosen = {**keys, **{name: value for name, value in vars(settings).items() if name in groups}}
    return f"raydp.sweep(raydp.Job({', '.join(f'{name}={value!r}' for name, value in chosen.items() if value != {})}))"


def _word(axis: str, value: Any) -> str:
    plain = isinstance(value, str) and re.fullmatch(r"[\w./+-]+", value) and scalar(value, (axis,)) == value
    return value if plain else json.dumps(value, ensure_ascii=False)
