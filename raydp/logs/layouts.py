"""Finds which of a line's numbers are its step, its loss and its other figures.

A log has millions of lines, but they differ in little besides their numbers. So a line is split into its numbers and
the texts between them, and the slow work here is done once for each such set of texts.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raydp.core.fields import PROGRESS_BAR
from raydp.logs import figures, vocabulary
from raydp.logs.dialects import dialects_in
from raydp.logs.figures import Figure
from raydp.logs.meanings import Sentence, Span

# Digits that are joined to a word, as in `top1` and `Acc@5`, stay in the text.
split_numbers = re.compile(r"([-0-9](?<![\w@.-].)(?<![tT]op .)[0-9.,]*(?<=[0-9])(?:[eE][-+]?[0-9]+)?)").split

_MAY_MATTER = re.compile(r"loss|val|test|dev|acc|time|/s|tok|sec|ms|step|world.size|mesh|process")
_OTHER_ROLES = ("held_out", "speed", "epoch_time", "total", "setting")
_ID = re.compile(r"\b(?=[a-f-]{0,40}[0-9])[0-9a-f-]{5,}\b")  # such as a request's, which is another in each line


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
    negative_loss_is_none: bool
    batches: tuple[int, ...]  # the evaluation's batches that are done and that there are, if the line counts them
    is_progress_bar: bool


@functools.lru_cache(maxsize=2048)
def layout_of(texts: tuple[str, ...]) -> Layout | None:
    """Returns the layout of the lines that have these texts between their numbers, or None if they measure nothing."""
    return _layout(tuple(_ID.sub("id", text) for text in texts))


@functools.lru_cache(maxsize=2048)
def _layout(texts: tuple[str, ...]) -> Layout | None:
    line = "0".join(texts)
    if not _MAY_MATTER.search(line.lower()):
        return None
    bar, is_dict, _ = line.partition("{'")
    if is_dict and PROGRESS_BAR.search(bar):  # the Trainer printed while its bar was on the line
        line = " " * len(bar) + line[len(bar) :]
    dialects, places = dialects_in(line), _Places(texts, line)
    sentence, slots, taken = Sentence(line, dialects), dict[Figure, tuple[int, ...]](), set[Span]()
    for figure, spans in sentence.meanings():
        if spans[0] not in taken:
            taken.add(spans[0])
            slots.setdefault(figure, tuple(index for span in spans for index in places.indices(span)))

    step = min((each for each in slots if each.role == "step"), key=lambda each: each.choice, default=None)
    # A rate alone in a line may be that of anything, such as loading the data.
    is_of_training = step or sentence.trainer or any(each.role in ("loss", "epoch") for each in slots)
    training = [(each, slots[each][0]) for each in slots if each.is_of_a_step and is_of_training]
    training += [(each, slots[each][0]) for each in slots if each.role == "detail" and training]
    others = [Slot(each, slots[each]) for each in slots if each.role in _OTHER_ROLES and not each.is_of_a_step]
    if not training and (not others or step == vocabulary.BATCH):
        return None
    counter = None if training else sentence.batch_counter
    return Layout(
        trainer=sentence.trainer,
        step=slots[step][0] if step else None,
        counter=(step.name or sentence.trainer) if step else "",
        epoch=slots[figures.EPOCH][0] if figures.EPOCH in slots else None,
        rank=slots[figures.RANK][0] if figures.RANK in slots else None,
        training=training,
        others=others,
        negative_loss_is_none=any(dialect.negative_loss_is_none for dialect, _ in dialects),
        batches=(*places.indices(counter.span(1)), *places.indices(counter.span(2))) if counter else (),
        is_progress_bar="%|" in line and not step,
        constants=places.constants,
    )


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
