"""The command that starts a user's script: its placeholders, and the secrets among its words.

A command is stored as one line of text, quoted as a shell would need it. No shell ever runs it.
"""

import contextlib
import itertools
import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from raydp.core.secrets import redacted, secrets_in

PLACEHOLDERS = ("devices", "nodes", "batch_size", "batch_per_device", "lr", "seed", "epochs", "steps", "output_dir")

# `{{name}}` stands for the text `{name}`, and `${name}` belongs to Hydra or to the script.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w.-]*\})\}|(?<!\$)\{([A-Za-z_][\w.-]*)\}")
_OPTION = re.compile(r"-[\w.-]+|\w+(\.\w+)+(?<!\.py)")  # a flag, or a key such as `db.password`
_ASSIGNMENT = re.compile(r"([-+]*[\w.-]+=)(.*)", re.DOTALL)


def placeholders_in(command: str) -> list[str]:
    """Returns the names of the command's placeholders, known or not."""
    return list(dict.fromkeys(name for _, name in _PLACEHOLDER.findall(command) if name))


def filled(command: str, values: Mapping[str, str]) -> list[str]:
    """Returns the command's words with the values in their places. A value never becomes more than one word."""
    return [_PLACEHOLDER.sub(lambda found: found[1] or values[found[2]], word) for word in shlex.split(command)]


def joined(words: list[str]) -> str:
    """Returns words as one line that `shlex.split` reads back. Placeholders need no quotes there."""
    return " ".join(word if re.fullmatch(r"[\w@%+=:,./{}-]+", word) else shlex.quote(word) for word in words)


def shown_command(command: str) -> str:
    """Returns the command with the values of flags such as `--hf-token` hidden."""
    return joined([prefix + _shown(value, name) for prefix, name, value in _named_values(command)])


def secrets_of_command(command: str) -> list[str]:
    """Returns the values that `shown_command` hides."""
    return [secret for _, name, value in _named_values(command) for secret in secrets_in(_parsed(value), name)]


def secret_placeholders(command: str) -> dict[str, str]:
    """Returns the placeholders that follow the flag of a credential, each with that flag's name."""
    named = ((name, placeholder) for _, name, value in _named_values(command) for placeholder in placeholders_in(value))
    return {placeholder: name for name, placeholder in named if secrets_in("any text", name)}


def _shown(value: str, name: str) -> str:
    hidden = redacted(parsed := _parsed(value), name)
    return value if hidden == parsed else hidden if isinstance(hidden, str) else json.dumps(hidden)


def _parsed(value: str) -> Any:
    """Returns a word as what it spells, as a number, a truth value or a placeholder is no credential."""
    if _PLACEHOLDER.fullmatch(value) or value.lower() in ("true", "false", "none"):
        return None
    if re.fullmatch(r"\d{1,9}|\{.*\}", value):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _named_values(command: str) -> Iterator[tuple[str, str, str]]:
    """Yields each word as any `name=` at its start, the name of the option that it is the value of, and the rest."""
    for before, word in itertools.pairwise(["", *shlex.split(command)]):
        assigned = _ASSIGNMENT.fullmatch(word)
        prefix, value = assigned.groups() if assigned else ("", word)
        follows_a_name = _OPTION.fullmatch(before) and not word.startswith("-")
        yield prefix, (prefix or (before if follows_a_name else "")).strip("-+="), value
