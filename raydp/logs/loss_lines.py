"""Lines that have a step and a loss, in the usual wordings or by the user's own pattern."""

import re
from collections.abc import Iterator

from raydp.core.comparable import ComparableRun
from raydp.core.errors import InputError
from raydp.logs.collector import Collector, Damaged
from raydp.logs.text import NUMBER, NUMBER_ENDS, Line

_IS = r"""["']?\s*[:=]?\s*"""
_AT = re.compile(
    rf"(\w*)loss\s*@\s*(\d+)\s+(?:tensor\()?({NUMBER}){NUMBER_ENDS}(?:,\s*device='([a-z]+):?(\d*)')?", re.I
)
_STEPS = [  # the first that a line has counts
    re.compile(rf"(?<![a-z/])(?<!per ){name}{_IS}[\[(#]?\s*(\d+)({NUMBER_ENDS}(?! ?m?s\b))?", re.I)
    for name in ("global[_ ]?step", "(?:step|iteration|iter)", "batch")
]
_EPOCH = re.compile(rf"\bepoch{_IS}\[?\s*(\d+)(?![.\d])", re.I)
_RANK = re.compile(rf"\brank{_IS}(\d+)", re.I)
_LOSS = re.compile(
    rf"(?<![\w/-])(?:(?:train|training|total|lm)[_/-])?loss{_IS}(?:tensor\()?({NUMBER})({NUMBER_ENDS})?", re.I
)
_HELD_OUT = re.compile(r"(?<![a-z])(?:val|valid|validation|eval|evaluation|test|dev)(?![a-z])(?![^:=,|]*[:=\d])", re.I)
_HELD_OUT_LINE = re.compile(
    r"(?<![\w/.-])(?:val|valid|validation|eval|evaluation|test)(?![\w/.-])(?!\W*(?:loss|acc))", re.I
)
_PART_OF_LOSS = re.compile(r"\b(?:aux|auxiliary|z|kl|reg|router|balance|avg|average|best) $", re.I)


class LossLines:
    def __init__(self) -> None:
        self._collector = Collector()

    def take(self, line: Line) -> bool:
        text = line.text
        if "loss" not in text.lower():
            return False
        if "@" in text and (entries := _AT.findall(text)):
            entries = [entry for entry in entries if not re.match("(?i)val|eval|test", entry[0])]
            for column, (_, step, loss, kind, index) in enumerate(entries):  # several are runs side by side
                track = kind if len({entry[3] for entry in entries}) == len(entries) else f"column {column + 1}"
                self._collector.add(int(step), {"loss": float(loss)}, 0, line.source + index, track)
            return bool(entries)
        step = next(filter(None, (pattern.search(text) for pattern in _STEPS)), None)
        losses = [each for each in _LOSS.finditer(text) if not _HELD_OUT.search(text[: each.start()])]
        loss = min(losses, key=lambda each: bool(_PART_OF_LOSS.search(text[: each.start()])), default=None)
        if step is None or loss is None or _HELD_OUT_LINE.search(text[: loss.start()]):
            return False
        if loss[2] is None or step[2] is None:
            raise Damaged("its step or its loss is not a plain number")
        epoch, rank = _EPOCH.search(text), _RANK.search(text)
        self._collector.add(
            int(step[1]), {"loss": float(loss[1])}, int(epoch[1]) if epoch else 0, rank[1] if rank else line.source
        )
        return True

    def runs(self) -> Iterator[ComparableRun]:
        return self._collector.plain_runs("loss")


class Pattern:
    def __init__(self, pattern: str) -> None:
        try:
            self._pattern = re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"--pattern: not a regular expression: {error}.") from None
        names = self._pattern.groupindex.keys()
        if (
            "step" not in names
            or not names & {"loss", "rate"}
            or not names <= {"step", "loss", "rate", "epoch", "rank"}
        ):
            raise InputError(
                "--pattern: needs the group step, and loss or rate; epoch and rank are the only others. "
                r"For example: 'it (?P<step>\d+) L=(?P<loss>\S+)'."
            )
        self._collector = Collector()

    def take(self, line: Line) -> bool:
        if not (found := self._pattern.search(line.text) or self._pattern.search(f"{line.source} {line.text}")):
            return False
        groups = {name: text for name, text in found.groupdict().items() if text}
        try:
            values: dict[str, float] = {name: float(groups[name]) for name in ("loss", "rate") if name in groups}
            step, epoch = int(groups["step"]), int(groups.get("epoch", 0))
        except (ValueError, KeyError):
            raise Damaged("--pattern matched something that is not a number") from None
        self._collector.add(step, values, epoch, groups.get("rank", line.source))
        return True

    def runs(self) -> Iterator[ComparableRun]:
        return self._collector.plain_runs("pattern")
