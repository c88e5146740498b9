"""The command that starts a user's script: its placeholders, and the secrets among its words.

A command is stored as one line of text, quoted as a shell would need it. No shell ever runs it.
"""

import itertools
import re
import shlex
from collections.abc import Iterator, Mapping

from raydp.core.secrets import redacted, secrets_in

PLACEHOLDERS = ("devices", "nodes", "batch_size", "batch_per_device", "lr", "seed", "epochs", "steps", "output_dir")

# `{{name}}` stands for the text `{name}`, and `${name}` belongs to Hydra or to the script.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w.-]*\})\}|(?<!\$)\{([A-Za-z_][\w.-]*)\}")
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
    return joined([prefix + redacted(value, name) for prefix, name, value in _named_values(command)])


def secrets_of_command(command: str) -> list[str]:
    """Returns the values that `shown_command` hides."""
    return [secret for _, name, value in _named_values(command) for secret in secrets_in(value, name)]


def _named_values(command: str) -> Iterator[tuple[str, str, str]]:
    """Yields each word as any `name=` at its start, the name of the option that it is the value of, and the rest."""
    for before, word in itertools.pairwise(["", *shlex.split(command)]):
        assigned = _ASSIGNMENT.fullmatch(word)
        prefix, value = assigned.groups() if assigned else ("", word)
        name = prefix or (before if before.startswith("-") and "=" not in before and not word.startswith("-") else "")
        yield prefix, "" if placeholders_in(value) else name.strip("-+="), value
