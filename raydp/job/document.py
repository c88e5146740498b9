"""YAML as people write job files: `1e-3` is a number, every key knows its line, and size is bounded."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from raydp.core.errors import InputError
from raydp.core.text_files import read_small_text

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000

Key = tuple[str | int, ...]

_INTEGER = re.compile(r"[-+]?\d+(_\d+)*", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "~", ""), None),
}
_TEXT_KEYS = ("name", "workload", "data", "storage")
_HINTS = {
    "\t": " Indent with spaces, not tabs.",
    "\xa0": " There is a no-break space here: type a plain one.",
    "```": " Remove the Markdown fence.",
}
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Document:
    """A job's content, and where each part of it was written."""

    content: dict[str, Any]
    origins: dict[Key, str]


def scalar(text: str, key: Key) -> Any:
    """The value of unquoted text. Unlike in YAML 1.1, `010` is ten, and `1:30` and dates are text."""
    in_sweep = key[:1] == ("sweep",)
    setting = str(key[in_sweep]) if len(key) > in_sweep else ""
    if text.lower() in _WORDS and _WORDS[text.lower()] is None:
        return None
    if setting in _TEXT_KEYS or setting.partition(".")[0] == "env":
        return text
    if _INTEGER.fullmatch(text) and len(text) < 100:
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def read_document(path: Path) -> Document:
    content, lines = parse(read_small_text(path, "a job file", MAX_BYTES), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path}: a job file holds `key: value` lines, such as `workload: lenet`.")
    return Document(content, {(): str(path)} | {key: f"{path}:{line}" for key, line in lines.items()})


def write_document(content: dict[str, Any]) -> str:
    """YAML that reads back the same here, and under YAML 1.1."""

    class Writer(yaml.SafeDumper):
        pass

    Writer.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(f"{_FLOAT.pattern}$"), None
    )  # so '1e3' is quoted
    return yaml.dump(content, Dumper=Writer, sort_keys=False, allow_unicode=True)


def parse(text: str, origin: str, key: Key = ()) -> tuple[Any, dict[Key, int]]:
    """The value that `text` holds, and the line of each key in it."""
    builder = _Builder(origin)
    try:
        _check_depth(text, origin)
        root = yaml.compose(text, _Parser)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        number = mark.line + 1 if mark else 1
        before, line = ["", "", *text.splitlines()[:number]][-2:]
        hint = next((hint for sign, hint in _HINTS.items() if sign in line or sign in before), "")
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{origin}:{number}: not valid YAML: {problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}.") from None
    return (builder.value(root, key) if root else None), builder.lines


def _check_depth(text: str, origin: str) -> None:
    """Runs on the event stream, as composing a deeply nested file overflows the stack."""
    depth = 0
    for event in yaml.parse(text, _Parser):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise InputError(f"{origin}:{line}: nested more than {MAX_DEPTH} deep.")


class _Builder:
    """Turns YAML nodes into plain values, counting an alias each time that it is used."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.lines: dict[Key, int] = {}
        self.values = 0
        self.characters = 0

    def refuse(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self.origin}:{node.start_mark.line + 1}: {problem}")

    def value(self, node: yaml.Node, key: Key, depth: int = 0) -> Any:
        self.values += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise self.refuse(
                node, f"more than {MAX_VALUES:,} values or {MAX_BYTES // 1024} KiB, with aliases written out."
            )
        if depth > MAX_DEPTH:
            raise self.refuse(node, f"nested more than {MAX_DEPTH} deep, with aliases written out.")
        if not re.fullmatch(r"tag:yaml\.org,2002:(?!binary|set)\w+", node.tag):
            raise self.refuse(node, f"the tag {node.tag} is not allowed in a job file.")
        if isinstance(node, yaml.SequenceNode):
            for left, right in itertools.pairwise(node.value):
                touching = right.start_mark.index == left.end_mark.index + 1 and isinstance(right.value, str)
                if touching and re.fullmatch(r"0\d\d", right.value):
                    raise self.refuse(left, f"{left.value},{right.value} is two values. Write numbers without commas.")
            return [self.value(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, key, depth)
        return node.value if getattr(node, "style", None) else scalar(node.value, key)

    def mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise self.refuse(name_node, "a key must be a plain name.")
            name = name_node.value
            if name == "<<":
                parents = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                if not all(isinstance(parent, yaml.MappingNode) for parent in parents):
                    raise self.refuse(name_node, "`<<` merges mappings only.")
                for parent in reversed(parents):
                    merged |= self.value(parent, key, depth + 1)
            elif name in own:
                raise self.refuse(name_node, f"{name} is also set on line {self.lines[*key, name]}. Keep one.")
            else:
                self.lines[*key, name] = name_node.start_mark.line + 1
                own[name] = self.value(value_node, (*key, name), depth + 1)
        return merged | own
