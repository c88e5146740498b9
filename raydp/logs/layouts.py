"""Works out what each number of a line means.

A log has millions of lines, but they differ in little besides their numbers. So a line is split into its numbers and
the texts between them, and the slow work here is done once for each such set of texts.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raydp.core.fields import PROGRESS_BAR, Field, fields_in
from raydp.logs import figures, vocabulary
from raydp.logs.dialects import GROUPS, Dialect, dialects_in
from raydp.logs.figures import Figure

# Digits that are joined to a word, as in `top1` and `Acc@5`, stay in the text.
split_numbers = re.compile(r"([-0-9](?<![\w@.-].)(?<![tT]op .)[0-9.,]*(?<=[0-9])(?:[eE][-+]?[0-9]+)?)").split

_MAY_MATTER = re.compile(r"loss|val|test|dev|acc|time|/s|tok|sec|ms|step|world.size|mesh|process")
_SPLIT = re.compile(rf"(?<![\w/.-])(train|training|(?:{vocabulary.HELD_OUT})(?::? \(?EMA\)?)?)(?![\w/.=-])", re.I)
_BATCH_COUNTER = re.compile(r"[^\w\[]*(?:\[\d+(?:/\d+)?\] ?)?\[ *(\d+)/(\d+)\]")
_MEAN_AFTER = re.compile(r"%? ?\( *(\d+)%?\)")
_CLOCK_GOES_ON = re.compile(r":\d")  # the first number of `0:01:56` is no value
_BATCH = Figure("step", "batch", 4)

Span = tuple[int, int]


class Slot(NamedTuple):
    """A figure, and where its numbers are among the parts of a line. Most have one."""

    figure: Figure
    indices: tuple[int, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class Layout:
    """What the numbers of a line mean. The indices are into the result of `split_numbers`, followed by `constants`."""

    trainer: str
    constants: list[str]  # the numbers that `split_numbers` leaves in the text, such as `nan`
    step: int | None
    counter: str  # what the step is called, as a log may count in several ways at once
    epoch: int | None
    rank: int | None
    training: list[tuple[Figure, int]]  # the losses and speeds, and the details of their step
    others: list[Slot]
    main: Figure | None  # its first loss or speed, if the line has nothing that a long log keeps at every step
    placeholder: float | None
    batches: tuple[int, ...]  # the evaluation's batches that are done and that there are, if the line counts them
    is_progress_bar: bool


@functools.lru_cache(maxsize=2048)
def layout_of(texts: tuple[str, ...]) -> Layout | None:
    """Returns the layout of the lines that have these texts between their numbers, or None if they measure nothing."""
    line = "0".join(texts)
    if not _MAY_MATTER.search(line.lower()):
        return None
    bar, is_dict, _ = line.partition("{'")
    if is_dict and PROGRESS_BAR.search(bar):  # the Trainer printed while its bar was on the line
        line = " " * len(bar) + line[len(bar) :]
    dialects, places = dialects_in(line), _Places(texts, line)
    slots: dict[Figure, tuple[int, ...]] = {}
    taken = set()
    for figure, spans in _meanings(line, dialects):
        if spans[0] not in taken:
            taken.add(spans[0])
            slots.setdefault(figure, tuple(index for span in spans for index in places.indices(span)))

    step = min((each for each in slots if each.role == "step"), key=lambda each: each.choice, default=None)
    has_loss = any(each.role == "loss" for each in slots)
    trainer = next((dialect.trainer for dialect, _ in dialects if dialect.trainer), "")
    training = [
        (figure, indices[0])
        for figure, indices in slots.items()
        # A rate alone in a line may be that of anything, such as loading the data.
        if figure.role == "loss" or (_is_step_speed(figure) and (step or has_loss or trainer or figures.EPOCH in slots))
    ]
    if training:
        training += [(each, slots[each][0]) for each in (figures.EPOCH_LENGTH, figures.STEP_BATCH) if each in slots]
    others = [Slot(figure, indices) for figure, indices in slots.items() if _is_other(figure)]
    if not training and not others:
        return None
    counters = (_BATCH_COUNTER.match(line, split.end()) for split in _SPLIT.finditer(line) if not training)
    counter = next(filter(None, counters), None)
    return Layout(
        trainer=trainer,
        step=slots[step][0] if step else None,
        counter=(step.name or trainer) if step else "",
        epoch=slots[figures.EPOCH][0] if figures.EPOCH in slots else None,
        rank=slots[figures.RANK][0] if figures.RANK in slots else None,
        training=training,
        others=[] if step == _BATCH and not training else others,
        main=training[0][0] if training and not others else None,
        placeholder=next((dialect.placeholder for dialect, _ in dialects if dialect.placeholder), None),
        batches=(*places.indices(counter.span(1)), *places.indices(counter.span(2))) if counter else (),
        is_progress_bar="%|" in line and not step,
        constants=places.constants,
    )


def _is_step_speed(figure: Figure) -> bool:
    return bool(figure.speed and figure.speed.covers != "run")


def _is_other(figure: Figure) -> bool:
    is_run_speed = figure.role == "speed" and not _is_step_speed(figure)
    return is_run_speed or figure.role in ("held_out", "total", "setting") or figure == figures.EPOCH_SECONDS


class _Places:
    """Converts positions in a line, whose numbers are each written as one `0`, to indices into its parts."""

    def __init__(self, texts: Sequence[str], line: str) -> None:
        ends = itertools.accumulate(len(text) + 1 for text in texts[:-1])
        self._numbers = {end - 1: 2 * count + 1 for count, end in enumerate(ends)}
        self._line, self._first_constant = line, 2 * len(texts) - 1
        self.constants: list[str] = []

    def indices(self, span: Span) -> list[int]:
        """Returns the indices of the numbers in `span`."""
        found = [self._numbers[position] for position in range(*span) if position in self._numbers]
        if found and not self._line.startswith("-", span[0]):
            return found
        self.constants.append("" if found else self._line[span[0] : span[1]])  # `--1` is no number
        return [self._first_constant + len(self.constants) - 1]


def _meanings(line: str, dialects: Sequence[tuple[Dialect, re.Match[str]]]) -> Iterator[tuple[Figure, list[Span]]]:
    """Yields what the numbers of a line mean, with their spans. For a number that comes twice, the first is right."""
    splits = [(0, dialect.held_out) for dialect, _ in dialects if dialect.held_out]
    splits += [(found.end(), found[1]) for found in _SPLIT.finditer(line)]

    def split_at(position: int) -> str:
        """Returns the held-out split that the line is speaking of at that position, or an empty text."""
        last = next((word for end, word in reversed(splits) if end <= position), "")
        return last if vocabulary.is_held_out(last) else ""

    for dialect, found in dialects:
        for group in filter(found.group, found.groupdict()):
            figure = dialect.names.get(group) or GROUPS[group]
            if figure.role in ("epoch", "rank") or not split_at(found.start(group)):
                yield _named_step(figure, found[0]), [found.span(group)]
    names, seen = [dialect.names for dialect, _ in dialects], set[Figure]()
    any_name = any(dialect.trainer for dialect, _ in dialects)
    for field in fields_in(line):
        if _CLOCK_GOES_ON.match(line, field.span[1]):
            continue
        split = split_at(field.span[0])
        meaning = _meaning(field, split, names, any_name)
        if meaning in seen and meaning.role == "held_out":  # in `val loss 3 loss 2`, the second is the training's
            meaning = _meaning(field, "", names, any_name)
        if meaning:
            seen.add(meaning)
            yield meaning, _spans(line, field, meaning)


def _named_step(figure: Figure, text: str) -> Figure:
    """Returns the figure of a dialect's group. A step such as `Batch [3]` ranks as it would by its name."""
    word = re.match(r"(?i)step|iter|batch", text) if figure == figures.STEP else None
    return (vocabulary.listed_meaning([word[0]], [vocabulary.USUAL_NAMES]) or [_BATCH])[0] or figure if word else figure


def _meaning(field: Field, split: str, names: Sequence[vocabulary.Names], any_name: bool) -> Figure | None:
    """Returns what a field means. `split` is the held-out split that the line speaks of there, if any."""
    *before, last = field.name.split()
    suffix = "" if re.search(r"\d", field.aside) else f" {field.aside}".rstrip()
    endings = [f"{' '.join([*before[start:], last])}{suffix} {field.unit}" for start in range(len(before) + 1)]
    is_held_out = bool(split) or vocabulary.is_held_out(" ".join([*before[-1:], last, suffix]))
    for listed in vocabulary.listed_meaning(endings, [*names, vocabulary.USUAL_NAMES, {"batch": _BATCH}]):
        return None if listed and listed.role == "speed" and is_held_out else listed
    if field.unit:
        return None
    if is_held_out:
        own = re.sub(rf"(?i)^.*?(?=\b(?:best|min|max|{vocabulary.HELD_OUT}|dev)\b)", "", field.name) if before else last
        own = own if vocabulary.is_held_out(own) or not before or split else last
        named = own if vocabulary.is_held_out(own + suffix) else f"{split} {own}"
        return vocabulary.held_out_metric(last + suffix if "_" in last and not split else named + suffix, any_name)
    if before and last.lower() in ("train", "value"):  # as in `loss train: 2.3`
        last = f"{before.pop()} {last}"
    return vocabulary.training_loss(last + suffix, "".join(before[-1:]))


def _spans(line: str, field: Field, figure: Figure) -> list[Span]:
    """Returns where a field's value is. An evaluation's is a fraction, or the mean that follows its last batch's."""
    if figure.role != "held_out":
        return [field.span]
    if field.total_span:
        return [field.span, field.total_span]
    counts_batches = any(_BATCH_COUNTER.match(line, split.end()) for split in _SPLIT.finditer(line))
    mean = _MEAN_AFTER.match(line, field.span[1]) if counts_batches else None
    return [mean.span(1) if mean else field.span]
