"""CSV and JSON Lines with a step, and a loss or a rate."""

import csv
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from raydp.core.comparable import ComparableRun
from raydp.core.errors import InputError
from raydp.logs.collector import Collector, Damaged
from raydp.logs.text import NUMBER, Line

_NAMES = {
    "step": r"(?:trainer |global |train )*(?:step|iter|iteration)",
    "loss": r"(?:train(?:ing)? )?loss(?: step)?",
    "rate": r"rate|throughput|(?:train )?(?:samples|images|imgs?) (?:per )?s(?:ec|econd)?",
    "epoch": r"epoch",
    "rank": r"rank",
    "run": r"run(?: id| name)?|device",
    "split": r"split|phase|mode|stage",
}
_OTHER_LOSS = re.compile(r"(?!.*\b(?:val|valid|validation|eval|test|dev|scale|min|max|epoch)\b).*\bloss\b")
_EMPTY = {"", "-", "na", "n/a", "#n/a", "null", "none"}


@functools.lru_cache(maxsize=64)
def _roles(names: tuple[str, ...]) -> dict[str, Any] | None:
    """The column that plays each role. With no plain `loss`, each column such as `gpu_loss` is a run."""
    words = [" ".join(re.findall(r"[a-z\d]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())) for name in names]
    roles: dict[str, Any] = {}
    for role, pattern in _NAMES.items():
        if found := [index for index, word in enumerate(words) if re.fullmatch(pattern, word)]:
            roles[role] = max(found, key=lambda index: "global" in words[index])
    others = {names[index].strip(): index for index, word in enumerate(words) if _OTHER_LOSS.match(word)}
    plain = [index for index, word in enumerate(words) if re.fullmatch(_NAMES["loss"], word)]
    roles["losses"] = {f"column {index + 1}" if len(plain) > 1 else "": index for index in plain} or others
    return roles if "step" in roles and (roles["losses"] or "rate" in roles) else None


class Tables:
    def __init__(self) -> None:
        self._collectors = {"csv": Collector(in_order=False), "jsonl": Collector(in_order=False)}
        self._roles: dict[str, Any] | None = None
        self._delimiter, self._width = ",", 0

    def take(self, line: Line) -> bool:
        text = line.text
        if '{"' in text or text.startswith("{"):
            return self._take_json(line)
        lowered = text.lower()
        if ("step" in lowered or "iter" in lowered) and self._take_header(text):
            return True
        if self._roles is None or self._delimiter not in text:
            return False
        cells = _cells(text, self._delimiter)
        if len(cells) < self._width or any(cell.strip() for cell in cells[self._width :]):
            raise Damaged("a row with more or fewer cells than the header")
        return self._add("csv", self._roles, cells, line)

    def _take_header(self, text: str) -> bool:
        for delimiter in (each for each in ",;\t|" if each in text):
            names = _cells(text, delimiter)
            # `step 10, loss 2.3` is a line of a log, whose names would have numbers in them.
            if (roles := _roles(tuple(names))) and not any(re.search(r"[\s:=][-+]?\d*\.\d", name) for name in names):
                self._collectors["csv"].end()
                while not names[-1].strip():
                    names.pop()
                self._roles, self._delimiter, self._width = roles, delimiter, len(names)
                return True
        return False

    def _take_json(self, line: Line) -> bool:
        try:
            record = json.JSONDecoder().raw_decode(line.text, line.text.index("{"))[0]
        except (ValueError, RecursionError):
            if self._collectors["jsonl"].runs and line.text.startswith("{"):
                raise Damaged("a JSON record that is cut off") from None
            return False
        roles = _roles(tuple(record))
        cells = ["" if each is None else str(each) for each in record.values()]
        return roles is not None and self._add("jsonl", roles, cells, line)

    def _add(self, kind: str, roles: dict[str, Any], cells: list[str], line: Line) -> bool:
        def number(index: int | None, whole: bool = False) -> float | None:
            return None if index is None else _number(cells[index], line, whole, self._delimiter == ";")

        if not any(cell.strip() for cell in cells):
            return True
        if "split" in roles and re.match(r"val|eval|test|dev", cells[roles["split"]].strip().lower()):
            raise Damaged("not of training")
        step, rate = number(roles["step"], whole=True), number(roles.get("rate"))
        if step is None or not step.is_integer() or step < 0:
            raise Damaged("its step is not a whole number")
        epoch = cells[roles["epoch"]].strip() if "epoch" in roles else ""
        source, run = (cells[roles[role]].strip() if role in roles else "" for role in ("rank", "run"))
        losses = {name: number(index) for name, index in roles["losses"].items()} or {"": None}
        for name, loss in losses.items():
            values = {role: value for role, value in (("loss", loss), ("rate", rate)) if value is not None}
            if values:
                self._collectors[kind].add(
                    int(step), values, int(epoch) if epoch.isdecimal() else 0, source, f"{run} {name}".strip()
                )
        return True

    def runs(self) -> Iterator[ComparableRun]:
        return (run for kind, collector in self._collectors.items() for run in collector.plain_runs(kind))


def _cells(text: str, delimiter: str) -> list[str]:
    try:
        return (
            next(csv.reader([text], delimiter=delimiter, skipinitialspace=delimiter != "\t"))
            if '"' in text
            else text.split(delimiter)
        )
    except csv.Error:
        raise Damaged("a row that is not CSV") from None


def _number(cell: str, line: Line, whole: bool, european: bool) -> float | None:
    """Takes decimal commas and grouped digits, and refuses what could be either."""
    text = re.sub(r"(?<=\d)[ '’](?=\d{3})", "", cell.strip())
    if text.lower() in _EMPTY:
        return None
    if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", text):
        if whole:
            text = text.replace(",", "") if "," in text and not european else _ambiguous(cell, line)
        elif "," in text and not european:
            _ambiguous(cell, line)
    marks = re.findall(r"[.,]", text)
    if len(marks) > 1 and re.fullmatch(r"-?\d{1,3}(?:[.,]\d{3})+(?:[.,]\d+)?", text):
        text = text.replace(marks[0], "")
    text = text.replace(",", ".")
    if not re.fullmatch(NUMBER, text):
        raise Damaged("a cell that should be a number is not")
    return float(text)


def _ambiguous(cell: str, line: Line) -> str:
    raise InputError(
        f"line {line.number}: {cell.strip()} could have decimals or thousands. Save numbers ungrouped, with a point."
    )
