"""Applies `key=value` from the command line. One value fixes a setting, and several make it an axis."""

import copy
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from raydp.core.command import shown_command
from raydp.core.errors import InputError
from raydp.core.secrets import redacted, without_passwords
from raydp.core.settings import BUILT_IN_DATA
from raydp.job.document import Document, Key, parse, parse_scalar
from raydp.job.schema import SAME_PURPOSE, SECTIONS
from raydp.job.search import is_range

_ALTERNATIVES = [("batch_size", "batch_per_device"), ("target", "target_accuracy")]


def overridden(document: Document, overrides: Sequence[str]) -> Document:
    """Returns a copy of `document` with `overrides` applied. Giving a batch or a length removes its other forms."""
    content, origins = copy.deepcopy(document.content), dict(document.origins)
    for group in ("sweep", "args", "env"):
        if content.get(group) is None:
            content[group] = {}
        if not isinstance(content[group], dict):
            return document  # the job's own checks will refuse it, with a better message
    seen: set[str] = set()
    alternatives = [*_ALTERNATIVES, *(() if content.get("command") else SAME_PURPOSE.values())]
    for override in overrides:
        name, equals, text = override.partition("=")
        name = name.removeprefix("sweep.")
        if name in ("", "sweep") or not equals:
            raise InputError(f"command line: {name or override!r} is not key=value, as in lr=0.1 or devices=1,2.")
        if not text:
            raise InputError(f"command line: {name} has no value. To unset it, write {name}=null.")
        if name in seen:
            raise InputError(f"command line: {name} is given twice. For an axis, write {name}=A,B.")
        seen.add(name)
        for other in {other for names in alternatives if name in names and text != "null" for other in names} - seen:
            content.pop(other, None)
            content["sweep"].pop(other, None)
        origins[_set(content, name, _parse_values(name, text))] = "command line"
    return Document(content=content, origins=origins, overrides=tuple(overrides), as_written=document.content)


def shown_override(override: str) -> str:
    """Returns an override as it was typed, or else with the secrets among its values hidden."""
    name, _, text = override.partition("=")
    if name == "command":
        return f"command={shown_command(text)}"
    values = _parse_values(name.removeprefix("sweep."), text)
    if (shown := redacted(values, name)) == values:
        # A comma in a URI's password cuts it into two values, of which neither looks like one.
        return f"{name}={without_passwords(text)}"
    return f"{name}={','.join(each if isinstance(each, str) else json.dumps(each) for each in shown)}"


def _set(content: dict[str, Any], name: str, values: list[Any]) -> Key:
    """Writes an override into `content`, as an axis or as a fixed value, and returns the key that it went to."""
    if len(values) > 1 or (is_range(values[0]) and name not in ("args", "env")):
        content["sweep"][name] = values if len(values) > 1 else values[0]
        return ("sweep", name)
    content["sweep"].pop(name, None)
    group, dot, member = name.partition(".")
    if dot and group in ("args", "env", *SECTIONS):
        if not isinstance(content.get(group), dict):
            content[group] = {}
        content[group][member] = values[0]
        for choice in content["sweep"][group] if isinstance(content["sweep"].get(group), list) else ():
            if isinstance(choice, dict):
                choice.pop(member, None)
        return (group, member)
    content[name] = values[0]
    return (name,)


def _parse_values(name: str, text: str) -> list[Any]:
    """Returns the values in the text after `name=`."""
    if name == "command":  # its commas and quotes are its own
        return [text]
    if re.fullmatch(r"\d+,0\d\d", text):
        raise InputError(f"command line: {name}: write {text} without the comma, which separates an axis's values.")
    values = []
    for item in _split(text):
        if not item:
            raise InputError(f"command line: {name} has an empty value between its commas.")
        is_yaml = item[0] in "[{'\""
        values.append(parse(item, f"command line: {name}", (name,))[0] if is_yaml else parse_scalar(item, (name,)))
    if len(values) == 1 and isinstance(values[0], list) and not (name.startswith("args.") or name == "betas"):
        values = values[0] or [[]]
    return [_absolute(name, value) for value in values]


def _split(text: str) -> list[str]:
    """Splits `text` at the commas that are outside brackets and quotes."""
    items, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and (depth or not items[-1].strip()):
            quote = character
        elif character == "," and depth <= 0:
            items.append("")
            continue
        else:
            depth += (character in "[{") - (character in "]}")
        items[-1] += character
    return [item.strip() for item in items]


def _absolute(name: str, value: Any) -> Any:
    """Makes a path absolute, as on the command line it starts from the working directory and not the job's folder."""
    if name in ("data", "storage", "workload") and isinstance(value, str) and value not in BUILT_IN_DATA:
        path = value.rpartition(":")[0] if name == "workload" else value
        if path and "://" not in path and (name == "storage" or os.path.exists(path)):
            return os.path.abspath(os.path.expanduser(path)) + value.removeprefix(path)
    return value
