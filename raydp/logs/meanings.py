"""Works out what each number of a line means, from its name, its dialect and the words before it."""

import re
from collections.abc import Iterator, Sequence

from raydp.core.fields import Field, fields_in
from raydp.logs import vocabulary
from raydp.logs.dialects import GROUPS, Dialect
from raydp.logs.figures import Figure
from raydp.logs.vocabulary import BATCH, HELD_OUT, USUAL_NAMES, is_held_out

Span = tuple[int, int]
Meaning = tuple[Figure, list[Span]]

_SPLIT = re.compile(rf"(?<![\w/.-])(train|training|dev(?=\])|(?:{HELD_OUT})(?::? \(?EMA\)?)?)(?![\w/.=-])", re.I)
_STATED_SPLIT = re.compile(rf"\b(?:split|mode|phase|stage)['\"]?[=:] ?['\"]?({HELD_OUT}|dev)\b", re.I)
_BATCH_COUNTER = re.compile(r"[^\w\[]*(?:\[\d+(?:/\d+)?\] ?)?\[ *(\d+)/(\d+)\]")
_MEAN_AFTER = re.compile(r"%? ?\( *(\d+)%?\)")
_CLOCK_GOES_ON = re.compile(r":\d")  # the first number of `0:01:56` is no value
_SCALE_AFTER = re.compile(r" (?:[kKM]|thousand|million)\b(?!\s*[:=]|\s+\d)")
_WHOSE_AFTER = re.compile(r" \(?(per \w+|(?:total|global|overall)(?=\)|\s*(?:$|[|,;])))", re.I)
_UNIT_AFTER = re.compile(
    r"(?<![\w/])(?<!\d:)(0) ?([a-z]+(?:/[a-z]+){1,2}(?: \(?per \w+\)?)?)(?![\w/]|\s*(?:\(\w+\))?\s*[:=])", re.I
)
_ANY_SPEED = re.compile(r"\b(?:(?:speed|throughput|perf)\b(?=(?: per \w+)?$)|(?=(?:train|training|total|global)$)|at$)")
_NAMES_AFTER = re.compile(  # as in `3.0 loss 0.9 acc`
    r"(?:^|(?<=[|,:;0] ))(?!0 (?:step|iter|epoch|batch))(?:0%? (?!(?:s|ms|sec)\b)[a-z][\w/@]*+ *+){2,}+(?![:=0])", re.I
)


class Sentence:
    """A line whose numbers are each written as `0`, with the rows of `DIALECTS` that apply to it."""

    def __init__(self, line: str, dialects: Sequence[tuple[Dialect, re.Match[str]]]) -> None:
        self._line, self._dialects = line, dialects
        self._names = [*(dialect.names for dialect, _ in dialects), USUAL_NAMES, {"batch": BATCH}]
        self.trainer = next((dialect.trainer for dialect, _ in dialects if dialect.trainer), "")
        words = list(_SPLIT.finditer(line))
        self._splits = [(0, dialect.held_out) for dialect, _ in dialects if dialect.held_out]
        self._splits += [(0, stated) for stated in _STATED_SPLIT.findall(line)]
        self._splits += [(word.end(), word[1]) for word in words]
        counters = (_BATCH_COUNTER.match(line, word.end()) for word in words if is_held_out(word[1]))
        self.batch_counter = next(filter(None, counters), None)  # of an evaluation, as in `Test: [10/48]`

    def meanings(self) -> Iterator[Meaning]:
        """Yields what the numbers mean, with their spans. For a number that comes twice, the first is right."""
        yield from self._groups()
        fields = [each for each in fields_in(self._line) if not _CLOCK_GOES_ON.match(self._line, each.span[1])]
        for found in _NAMES_AFTER.finditer(self._line):
            if all(each.span[0] != found.start() for each in fields):
                fields = [each for each in fields if not found.start() < each.span[0] < found.end()]
        for found in _UNIT_AFTER.finditer(self._line):
            named = next((each for each in fields if each.span == found.span(1)), None)
            if figure := self._speed_before_unit(found, named):
                yield figure, [found.span(1)]
                following = len(self._line) - len(self._line[found.end() :].lstrip(" |"))
                fields = [each for each in fields if each.span[0] != following]  # the unit is not that number's name
        seen = set[Figure]()
        for field in fields:
            figure = self._meaning(field, self._split_at(field.span[0]))
            if figure in seen and figure.role == "held_out":  # in `val loss 3 loss 2`, the second is the training's
                figure = self._meaning(field, "")
            if figure:
                seen.add(figure)
                yield figure, self._score_spans(field) if figure.role == "held_out" else [field.span]

    def _split_at(self, position: int) -> str:
        """Returns the held-out split that the line is speaking of at that position, or an empty text."""
        last = next((word for end, word in reversed(self._splits) if end <= position), "")
        return last if is_held_out(last) else ""

    def _groups(self) -> Iterator[Meaning]:
        """Yields the numbers that the dialects find by their place. An evaluation's count of batches is no step."""
        for dialect, found in self._dialects:
            for group in filter(found.group, found.groupdict()):
                figure = dialect.names.get(group) or GROUPS[group]
                if figure.role in ("epoch", "rank") or not self._split_at(found.start(group)):
                    yield figure, [found.span(group)]

    def _speed_before_unit(self, found: re.Match[str], field: Field | None) -> Figure | None:
        """Returns the speed in `300 img/s`, unless the number has another name, as in `lr 0.1 img/s 300`."""
        before, is_speed = _ANY_SPEED.subn("", vocabulary.in_words(field.name)) if field else ("", 1)
        if self._split_at(found.start()) or not is_speed:
            return None
        words = before.split()  # which may say whose speed it is
        names = [" ".join([*words[start:], found[2]]) for start in range(len(words) + 1)]
        figure = next(iter(vocabulary.listed_meaning(names, self._names)), None)
        return self._with_whose(figure, found.end()) if figure and figure.speed else None

    def _meaning(self, field: Field, split: str) -> Figure | None:
        """Returns what a field means. `split` is the held-out split that the line speaks of there, if any."""
        words = field.name.split()
        if field.aside and not re.search(r"\d", field.aside):
            words[-1] += f" {field.aside}"
        held_out = bool(split) or is_held_out(" ".join(words[-2:]))
        endings = [" ".join([*words[start:], field.unit]) for start in range(len(words))]
        for listed in vocabulary.listed_meaning(endings, self._names):
            if not (listed and listed.speed):
                return listed
            is_time = field.unit or field.aside in ("s", "sec")  # so that `images: 2.5 s` is not `images/s`
            is_scaled = re.search(r"\d", field.aside) or _SCALE_AFTER.match(self._line, field.span[1])
            if held_out or is_scaled or (is_time and not listed.speed.seconds):
                return None
            return self._with_whose(listed, field.span[1])
        if field.unit:
            return None
        if held_out:
            return vocabulary.held_out_metric(_score_name(words, split), any_name=bool(self.trainer))
        if len(words) > 1 and words[-1].lower() in ("train", "value"):  # as in `loss train: 2.3`
            words[-2:] = [" ".join(words[-2:])]
        return vocabulary.training_loss(words[-1], "".join(words[-2:-1]))

    def _with_whose(self, figure: Figure, end: int) -> Figure | None:
        """Returns a speed as the words after it define it, as in `img/s 300 per GPU`."""
        if figure.speed and figure.speed.devices == "unknown" and (whose := _WHOSE_AFTER.match(self._line, end)):
            return next(iter(vocabulary.listed_meaning([f"{figure.speed.counts}/s {whose[1]}"], [USUAL_NAMES])), None)
        return figure

    def _score_spans(self, field: Field) -> list[Span]:
        """Returns where a score is. It may be a fraction, or the mean that follows the value of the last batch."""
        if field.total_span:
            return [field.span, field.total_span]
        mean = _MEAN_AFTER.match(self._line, field.span[1]) if self.batch_counter else None
        return [mean.span(1) if mean else field.span]


def _score_name(words: list[str], split: str) -> str:
    """Returns the name of an evaluation's score: from the word that names the split, or else with `split` before it."""
    start = next((index for index in reversed(range(len(words))) if is_held_out(words[index])), None)
    if start is None:
        return " ".join([split, *(word for word in words if word.lower() not in ("average", "avg", "mean", "ema"))])
    is_qualified = start > 0 and words[start - 1].lower() in ("best", "min", "max", "lowest", "highest")
    return " ".join(words[start - is_qualified :])
