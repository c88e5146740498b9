"""The names of metrics, and how the one that judges a script's trials is found in what the script prints."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from raydp.core.fields import COLOURS, NUMBER, PROGRESS_BAR, field_after, fields_in, to_number

HELD_OUT = ("validation", "test")  # the first that a workload has judges its trials

_LOWER_IS_BETTER = re.compile(r"\b(loss|err|error|perplexity|ppl|wer|cer|r?mse|mae|mape|nll|bpc|bpb|fid)\b")
_HIGHER_IS_BETTER = re.compile(
    r"\b(acc\d?|accuracy|f1|auc|auroc|bleu|rouge\w*|m?ap\d*|m?iou|dice|precision|recall|reward|r2|psnr|ssim|mcc|ndcg"
    r"|mrr|pearson|spearman|correlation|exact match|top ?\d)\b"
)

_WORD_BEFORE = re.compile(r"(?<![\w/@.-])([a-z][\w@-]*) +$", re.IGNORECASE)
# Before a name, these change nothing, and those make it the name of another figure.
_FILLERS = re.compile("final|last|avg|average|mean|the|and|with|info|debug|warning")
_QUALIFIERS = re.compile(
    "best|min|max|lowest|highest|prev|previous|target|ema|train|training|val|valid|validation|dev|test|eval"
)


class Found(NamedTuple):
    """A value in a line of output."""

    value: float
    word_before: str  # that may be a part of its name, as `recon` is in `recon loss`; empty if there is none


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A figure that a script prints, with the name that it is stored under."""

    name: str
    pattern: str | None = None  # a regular expression whose first group is the value; without one, the name is sought
    higher_is_better: bool

    def find(self, line: str) -> Found | None:
        """Returns the metric's first value in a line of output, or None. One under exactly its name comes first."""
        if self.pattern:
            matches = (each for each in re.finditer(self.pattern, line) if re.fullmatch(NUMBER, each[1] or "", re.I))
            values = (to_number(each[1], line[each.end(1) :].lstrip().startswith("%")) for each in matches)
            return next((Found(value, "") for value in values), None)
        fields = ((name.start(), field_after(line, name.end())) for name in _by_name(self.name).finditer(line))
        found = (
            Found(field.value, _word_before(line, start)) for start, field in fields if field and not field.has_suffix
        )
        ours = (each for each in found if not _QUALIFIERS.fullmatch(each.word_before))
        return min(ours, key=lambda each: bool(each.word_before), default=None)


def stored_name(text: str) -> str:
    """Returns a metric's name in lower case with underscores, such as `val_acc` for `Val Acc`."""
    return "_".join(re.findall(r"[^\W_]+", text.lower()))


def direction_of(name: str) -> bool | None:
    """Returns whether higher is better for a metric with that stored name, or None if the name does not tell."""
    lower, higher = (bool(words.search(name.replace("_", " "))) for words in (_LOWER_IS_BETTER, _HIGHER_IS_BETTER))
    return higher if lower != higher else None


def lines_of(output: str) -> list[str]:
    """Returns the lines of some output without colours. Each redraw of a progress bar is a line of its own."""
    return [line for line in COLOURS.sub("", output).splitlines() if line.strip()]


def is_progress_bar(line: str) -> bool:
    """Returns whether a line is a progress bar, which shows an old value again each time that it is drawn."""
    return bool(PROGRESS_BAR.search(line))


def names_in(line: str) -> Iterator[str]:
    """Yields the names in a line that are followed by a number."""
    return (" ".join(field.name.split()[-3:]) for field in fields_in(line) if not field.has_suffix)


@functools.cache
def _by_name(name: str) -> re.Pattern[str]:
    words = r"(?:[\s_/@.-]+|\s*\()".join(map(re.escape, name.split("_")))
    return re.compile(rf"(?<![\w/@])(?<!\w[.-]){words}", re.IGNORECASE)


def _word_before(line: str, start: int) -> str:
    word = _WORD_BEFORE.search(line, max(0, start - 40), start)
    return "" if not word or _FILLERS.fullmatch(word[1].lower()) else word[1].lower()
