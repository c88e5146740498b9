"""Reads and writes the YAML of job files.

Unlike `yaml.safe_load`, it reads `1e-3` as a number, remembers the line of every key, and limits the size of the
result.
"""

import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from raydp.core.errors import InputError
from raydp.core.text_files import read_small_text

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000

Key = tuple[str | int, ...]  # the path to a value, such as ("sweep", "lr")

_INTEGER = re.compile(r"[-+]?\d+(_\d+)*", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TEXT_KEYS = ("name", "workload", "command", "metric", "data", "storage")
_HINTS = {  # for a syntax error that is on, or just after, a line with this pattern
    "\t": " Indent with spaces, not tabs.",
    "\xa0": " There is a no-break space here: type a plain one.",
    "```": " Remove the Markdown fence.",
    r"^\s*[\w.]+:[^\s/]": " Put a space after the colon.",
}
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Document:
    """A job's content, and where each part of it was written."""

    content: dict[str, Any]
    origins: dict[Key, str]
    overrides: tuple[str, ...] = ()  # those that have been applied to it
    as_written: dict[str, Any] | None = None  # the content before that


def parse_scalar(text: str, key: Key) -> Any:
    """Returns the value of unquoted text at `key`. Unlike in YAML 1.1, `010` is ten, and `1:30` and dates are text."""
    setting = str(next(iter(key[1:] if key[:1] == ("sweep",) else key), ""))
    if text.lower() in ("null", "~", ""):
        return None
    if setting in _TEXT_KEYS or setting.partition(".")[0] == "env":
        return text
    if _INTEGER.fullmatch(text) and len(text) < 100:
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _BOOLEANS.get(text.lower(), text)


def read_document(path: Path) -> Document:
    """Returns the content of a job file, with the line of each key."""
    content, lines = parse(read_small_text(path, "a job file", MAX_BYTES), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path}: a job file holds `key: value` lines, such as `workload: lenet`.")
    return Document(content, {(): str(path)} | {key: f"{path}:{line}" for key, line in lines.items()})


def write_document(content: dict[str, Any]) -> str:
    """Returns YAML that both `parse` and other YAML readers read back as `content`."""

    class Writer(yaml.SafeDumper):
        """Quotes text such as `1e3`, which would be read back as a number."""

    Writer.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(f"{_FLOAT.pattern}$"), None)
    return yaml.dump(content, Dumper=Writer, sort_keys=False, allow_unicode=True)


def parse(text: str, origin: str, key: Key = ()) -> tuple[Any, dict[Key, int]]:
    """Returns the value in YAML `text`, and the line of each key. Errors start with `origin`.

    `key` is where the value belongs in a job, if `text` is only a part of one.
    """
    builder = _Builder(origin)
    try:
        _check_depth(text, origin)
        root = yaml.compose(text, _Parser)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        number = mark.line + 1 if mark else 1
        lines = "\n".join(text.splitlines()[:number][-2:])
        hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, lines, re.MULTILINE)), "")
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{origin}:{number}: not valid YAML: {problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}. Save it as UTF-8.") from None
    return (builder.value(root, key) if root else None), builder.lines


def _check_depth(text: str, origin: str) -> None:
    """Checks the nesting on the parser's events, because composing a deeply nested file would overflow the stack."""
    depth = 0
    for event in yaml.parse(text, _Parser):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise InputError(f"{origin}:{line}: nested more than {MAX_DEPTH} deep.")


@dataclass
class _Builder:
    """Turns YAML nodes into plain values. An alias counts towards the limits each time that it is used."""

    origin: str
    lines: dict[Key, int] = field(default_factory=dict)
    values: int = 0
    characters: int = 0

    def error(self, node: yaml.Node, problem: str) -> InputError:
        """Returns an error that names the line of `node`."""
        return InputError(f"{self.origin}:{node.start_mark.line + 1}: {problem}")

    def value(self, node: yaml.Node, key: Key, depth: int = 0) -> Any:
        """Returns the value of `node`, which is at `key` in the job."""
        self.values += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise self.error(node, f"more than {MAX_VALUES:,} values or {MAX_BYTES >> 10} KiB, with aliases expanded.")
        if depth > MAX_DEPTH:
            raise self.error(node, f"nested more than {MAX_DEPTH} deep, with aliases expanded.")
        if not re.fullmatch(r"tag:yaml\.org,2002:(?!binary|set)\w+", node.tag):
            raise self.error(node, f"the tag {node.tag} is not allowed in a job file.")
        if isinstance(node, yaml.SequenceNode):
            for left, right in itertools.pairwise(node.value):
                touching = right.start_mark.index == left.end_mark.index + 1 and isinstance(right.value, str)
                if touching and re.fullmatch(r"0\d\d", right.value):
                    raise self.error(left, f"{left.value},{right.value} is two values. Write numbers without commas.")
            return [self.value(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, key, depth)
        return node.value if getattr(node, "style", None) else parse_scalar(node.value, key)

    def mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        """Returns a mapping with its `<<` merges applied. A key that is written twice is an error."""
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise self.error(name_node, "a key must be a plain name.")
            name = name_node.value
            if name == "<<":
                parents = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                if not all(isinstance(parent, yaml.MappingNode) for parent in parents):
                    raise self.error(name_node, "`<<` merges mappings only.")
                for parent in reversed(parents):
                    merged |= self.value(parent, key, depth + 1)
            elif name in own:
                raise self.error(name_node, f"{name} is also set on line {self.lines[*key, name]}. Keep one.")
            else:
                self.lines[*key, name] = name_node.start_mark.line + 1
                own[name] = self.value(value_node, (*key, name), depth + 1)
        return merged | own
