"""Builds the command that runs one trial of a sweep again."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from raydp.core.settings import Settings, number_text
from raydp.job.document import parse_scalar


def rerun_command(words: Sequence[str], keys: Mapping[str, Any], axes: Iterable[str], settings: Settings) -> str:
    """Returns a shell command that runs the trial with `settings`, or a Python call for a job made in Python.

    `words` and `keys` are the pair that `JobSpec.without_axes` returns.
    """
    params = settings.params() | vars(settings)
    values = {axis: params.get(axis) for axis in sorted(axes, key=lambda axis: "." in axis)}
    if words:
        return shlex.join(["raydp", "sweep", *words, *(_override(axis, value) for axis, value in values.items())])
    groups = {axis.partition(".")[0] for axis in axes}
    chosen = {**keys, **{name: value for name, value in vars(settings).items() if name in groups}}
    return f"raydp.sweep(raydp.Job({', '.join(f'{name}={value!r}' for name, value in chosen.items() if value != {})}))"


def _override(axis: str, value: Any) -> str:
    """Returns `axis=value`, with the value quoted if it would otherwise be read as something else."""
    if isinstance(value, float):
        return f"{axis}={number_text(value)}"
    plain = isinstance(value, str) and re.fullmatch(r"[\w./+-]+", value) and parse_scalar(value, (axis,)) == value
    return f"{axis}={value if plain else json.dumps(value, ensure_ascii=False)}"
