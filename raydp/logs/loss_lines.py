"""Reads lines that have a step and a loss, in the usual wordings or by the user's own pattern."""

import re

from raydp.core.errors import InputError
from raydp.logs.reader import Reader
from raydp.logs.text import NUMBER, NUMBER_ENDS, Line, SkipLine

_IS = r"""["']?\s*[:=]?\s*"""
_DEVICE = r",\s*device='([a-z]+):?(\d*)'"
_LOSS_AT_STEP = re.compile(rf"(\w*)loss\s*@\s*(\d+)\s+(?:tensor\()?({NUMBER}){NUMBER_ENDS}(?:{_DEVICE})?", re.I)
_STEPS = [  # in order of preference, for a line that has several
    re.compile(rf"(?<![a-z/])(?<!per ){name}{_IS}[\[(#]?\s*(\d+)({NUMBER_ENDS}(?! ?m?s\b))?", re.I)
    for name in ("global[_ ]?step", "(?:step|iteration|iter)", "batch")
]
_EPOCH = re.compile(rf"\bepoch{_IS}\[?\s*(\d+)(?![.\d])", re.I)
_RANK = re.compile(rf"\brank{_IS}(\d+)", re.I)
_LOSS_NAME = r"(?<![\w/-])(?:(?:train|training|total|lm)[_/-])?loss"
_LOSS = re.compile(rf"{_LOSS_NAME}{_IS}(?:tensor\()?({NUMBER})({NUMBER_ENDS})?", re.I)
_SPLITS = "val|valid|validation|eval|evaluation|test"
_HELD_OUT = re.compile(rf"(?<![a-z])(?:{_SPLITS}|dev)(?![a-z])(?![^:=,|]*[:=\d])", re.I)
_HELD_OUT_LINE = re.compile(rf"(?<![\w/.-])(?:{_SPLITS})(?![\w/.-])(?!\W*(?:loss|acc))", re.I)
_PART_OF_LOSS = re.compile(r"\b(?:aux|auxiliary|z|kl|reg|router|balance|avg|average|best) $", re.I)


class LossLineReader(Reader):
    """Reads lines such as `step 10 loss 2.3`, `iter=10 train_loss=2.3` and `LOSS @ 10 tensor(2.3)`."""

    kind, description = "loss", "lines with a step and a loss"

    def read(self, line: Line) -> bool:
        """Reads the training loss in a line. Held-out losses are ignored, and the total is preferred to a part."""
        text = line.text
        if "loss" not in text.lower():
            return False
        if "@" in text and (entries := _LOSS_AT_STEP.findall(text)):
            entries = [entry for entry in entries if not re.match("(?i)val|eval|test", entry[0])]
            devices_differ = len({entry[3] for entry in entries}) == len(entries)
            for column, (_, step, loss, device, index) in enumerate(entries, 1):  # several are runs side by side
                name = device if devices_differ else f"column {column}"
                self.collector.add(int(step), {"loss": float(loss)}, source=line.source + index, name=name)
            return bool(entries)
        step = next(filter(None, (pattern.search(text) for pattern in _STEPS)), None)
        losses = [each for each in _LOSS.finditer(text) if not _HELD_OUT.search(text[: each.start()])]
        loss = min(losses, key=lambda each: bool(_PART_OF_LOSS.search(text[: each.start()])), default=None)
        if step is None or loss is None or _HELD_OUT_LINE.search(text[: loss.start()]):
            return False
        if loss[2] is None or step[2] is None:
            raise SkipLine("its step or its loss is not a plain number")
        epoch, rank = _EPOCH.search(text), _RANK.search(text)
        source = rank[1] if rank else line.source
        self.collector.add(int(step[1]), {"loss": float(loss[1])}, int(epoch[1]) if epoch else 0, source)
        return True


class PatternReader(Reader):
    """Reads the named groups of the user's regular expression. It is used alone, in place of the other readers."""

    kind = "pattern"

    def __init__(self, pattern: str) -> None:
        super().__init__("")
        try:
            self._pattern = re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"--pattern: not a regular expression: {error}.") from None
        names = self._pattern.groupindex.keys()
        if "step" not in names or not names & {"loss", "rate"} or names - {"step", "loss", "rate", "epoch", "rank"}:
            rule = "needs the group step, and loss or rate; epoch and rank are the only others"
            raise InputError(rf"--pattern: {rule}. For example: 'it (?P<step>\d+) L=(?P<loss>\S+)'.")

    def read(self, line: Line) -> bool:
        """Reads a line that the pattern matches, with or without its launcher's prefix."""
        if not (found := self._pattern.search(line.text) or self._pattern.search(f"{line.source} {line.text}")):
            return False
        groups = {name: text for name, text in found.groupdict().items() if text}
        try:
            values: dict[str, float] = {name: float(groups[name]) for name in ("loss", "rate") if name in groups}
            step, epoch = int(groups["step"]), int(groups.get("epoch", 0))
        except (ValueError, KeyError):
            raise SkipLine("--pattern matched something that is not a number") from None
        self.collector.add(step, values, epoch, groups.get("rank", line.source))
        return True
