"""The metric that judges a script's trials, and how it is found in what the script prints."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

_LOWER_IS_BETTER = re.compile(r"\b(loss|err|error|perplexity|ppl|wer|cer|r?mse|mae|mape|nll|bpc|bpb|fid)\b")
_HIGHER_IS_BETTER = re.compile(
    r"\b(acc\d?|accuracy|f1|auc|auroc|bleu|rouge\w*|m?ap\d*|m?iou|dice|precision|recall|reward|r2|psnr|ssim|mcc|ndcg"
    r"|mrr|pearson|spearman|correlation|exact match|top ?\d)\b"
)

_COLOURS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_PROGRESS_BAR = re.compile(r"%\||it/s|s/it")
_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?:\.\d+)?(?!\d)|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)"
# What follows a name: a colon or the like, any quote or `tensor(`, and a number, a percentage or a fraction.
_VALUE = (
    r"""['"\])]?(?:\s*[:=|│┃]\s*|\s+(?:is\s+)?)(?:['"\[(]|[\w.]{1,20}\(\[?)?"""
    rf"(?P<number>(?>{_NUMBER}))(?:(?P<percent> ?%(?!\|))|/(?P<whole>\d+)\b)?(?![\w%]|[.,]\d)"
)
_ANY_NAME = re.compile(rf"(?<![\w/@.-])(?P<name>(?:[a-z][\w/@.-]{{0,40}} ){{0,2}}?[a-z][\w/@.-]{{0,40}}){_VALUE}", re.I)
# A word before the name that makes it the name of another figure.
_QUALIFIER = re.compile(
    r"\b(best|min|max|lowest|highest|prev|previous|target|ema|train|training|val|valid|validation|dev|test|eval) +$",
    re.I,
)


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A figure that a script prints, with the name that it is stored under."""

    name: str
    pattern: str | None = None  # a regular expression whose first group is the value; without one, the name is sought
    higher_is_better: bool

    def value_in(self, line: str) -> float | None:
        """Returns the last value of the metric in a line of output, or None. A percentage becomes a fraction."""
        if self.pattern:
            found = [each for each in re.finditer(self.pattern, line) if re.fullmatch(_NUMBER, each[1] or "", re.I)]
            return _number(found[-1][1], line[found[-1].end(1) :].lstrip().startswith("%")) if found else None
        found = [each for each in _by_name(self.name).finditer(line) if not _is_qualified(line, each.start())]
        if not found:
            return None
        value, whole = _number(found[-1]["number"], bool(found[-1]["percent"])), found[-1]["whole"]
        return value if whole is None else value / int(whole) if int(whole) else math.nan


def stored_name(text: str) -> str:
    """Returns a metric's name in lower case with underscores, such as `val_acc` for `Val Acc`."""
    return "_".join(re.findall(r"[^\W_]+", text.lower()))


def direction_of(name: str) -> bool | None:
    """Returns whether higher is better for a metric with that stored name, or None if the name does not tell."""
    lower, higher = (bool(words.search(name.replace("_", " "))) for words in (_LOWER_IS_BETTER, _HIGHER_IS_BETTER))
    return higher if lower != higher else None


def lines_of(output: str) -> list[str]:
    """Returns the lines of some output without colours. Each redraw of a progress bar is a line of its own."""
    return [line for line in _COLOURS.sub("", output).splitlines() if line.strip()]


def is_progress_bar(line: str) -> bool:
    """Returns whether a line is a progress bar, which shows an old value again each time that it is drawn."""
    return bool(_PROGRESS_BAR.search(line))


def names_in(line: str) -> Iterator[str]:
    """Yields the names in a line that are followed by a number."""
    return (found["name"] for found in _ANY_NAME.finditer(line))


@functools.cache
def _by_name(name: str) -> re.Pattern[str]:
    words = r"(?:[\s_/@.-]+|\s*\()".join(map(re.escape, name.split("_")))
    return re.compile(rf"(?<![\w/@])(?<!\w[.-]){words}{_VALUE}", re.IGNORECASE)


def _is_qualified(line: str, start: int) -> bool:
    return bool(_QUALIFIER.search(line, max(0, start - 20), start))


def _number(text: str, percent: bool) -> float:
    value = float(text.replace(",", ""))
    return float(f"{value / 100:.12g}") if percent else value  # or 87.3% would be 0.8729999999999999
