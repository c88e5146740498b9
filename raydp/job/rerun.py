"""Builds the command that runs one trial of a sweep again."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from raydp.core.events import RankInfo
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
    texts = {name: repr(value) for name, value in chosen.items() if value != {}}
    if variable := re.fullmatch(r"<(\w+)>", keys.get("workload", "")):  # the workload was an object
        texts["workload"] = variable[1]
    return f"raydp.sweep(raydp.Job({', '.join(f'{name}={text}' for name, text in texts.items())}))"


def torchrun_command(settings: Settings, ranks: Sequence[RankInfo], folder: str) -> str:
    """Returns the shell command that runs a script's trial without raydp. With several nodes, each of them runs it."""
    per_node = Counter(rank.node_id for rank in ranks)
    flags = f"--nproc-per-node {max(per_node.values())}"
    if len(per_node) > 1:
        # The trial's first node may have gone since, with its SLURM job or its cloud's cluster.
        host = f"${{MASTER_ADDR:-{shlex.quote(ranks[0].address)}}}"
        flags += f" --nnodes {len(per_node)} --rdzv-backend c10d --rdzv-endpoint {host}:29400"
    variables = {"OMP_NUM_THREADS": str(settings.script_threads)} if settings.script_threads else {}
    prefix = "".join(f"{name}={shlex.quote(value)} " for name, value in (variables | settings.env).items())
    line = f"{prefix}torchrun {flags} {shlex.join(settings.command_words(len(per_node), 'output'))}"
    if len(set(per_node.values())) > 1:
        line += f"  # with --nproc-per-node {', '.join(map(str, per_node.values()))} on the nodes in turn"
    return line if folder == "." else f"cd {shlex.quote(folder)} && {line}"


def _override(axis: str, value: Any) -> str:
    """Returns `axis=value`, with the value quoted if it would otherwise be read as something else."""
    if isinstance(value, float):
        return f"{axis}={number_text(value)}"
    plain = isinstance(value, str) and re.fullmatch(r"[\w./+-]+", value) and parse_scalar(value, (axis,)) == value
    return f"{axis}={value if plain else json.dumps(value, ensure_ascii=False)}"
