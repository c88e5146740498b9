"""Reads lines of names and numbers, such as `step 10 loss 2.3`, which is what most trainers print."""

import functools
import math
import re

from raydp.core.fields import fields_in, to_number
from raydp.logs import figures
from raydp.logs.collector import Records
from raydp.logs.figures import Figure
from raydp.logs.layouts import Layout, Slot, layout_of, split_numbers
from raydp.logs.reader import Reader
from raydp.logs.text import Line, SkipLine

MAX_LENGTH = 10_000  # no trainer's report is longer, and each new kind of line costs time and memory
SAMPLED_LINES = 200
_BAR = "a progress bar without a step, which repeats old values"
_MAY_HAVE_A_STEP = re.compile(r"step|iter|batch|update|\{'")


class FieldLineReader(Reader):
    """Reads the losses, speeds and held-out metrics in lines of text, by their usual names or by their dialect."""

    kind, description = "loss", "lines with a loss, a held-out metric or a speed"

    def __init__(self, file_name: str) -> None:
        super().__init__(file_name)
        self._unread: dict[int, str] = {}  # a few lines from all over the file, for a refusal to quote from

    def read(self, line: Line) -> bool:
        """Reads a line that measures anything."""
        if len(line.text) > MAX_LENGTH:
            return False
        if "%|" in line.text and not _MAY_HAVE_A_STEP.search(line.text.lower()):  # as are most lines of many logs
            raise SkipLine(_BAR)
        parts = split_numbers(line.text)
        if (layout := layout_of(tuple(parts[::2]))) is None:
            self._unread[line.number % SAMPLED_LINES] = line.text
            return False
        if layout.is_progress_bar:
            raise SkipLine(_BAR)
        parts += layout.constants
        source = line.source if layout.rank is None else parts[layout.rank]
        try:
            step = None if layout.step is None else int(parts[layout.step])
            epoch = None if layout.epoch is None else float(parts[layout.epoch])
            values = {figure: float(parts[index]) for figure, index in layout.training}
        except ValueError:
            step, epoch, values = _with_grouped_digits(layout, parts)
        if layout.negative_loss_is_none and values.get(figures.LOSS, 0) < 0:
            del values[figures.LOSS]
        if step is not None and figures.EPOCH_LENGTH in values:
            values[figures.STEPS_DONE] = step + 1
        run = self.collector.add(step, values, epoch, source, "", layout.counter) if values else None
        if layout.others:
            run = self._add_others(layout, parts, step, epoch, source) or run
        if run and not run.trainer:
            run.trainer = layout.trainer
        return True

    def _add_others(
        self, layout: Layout, parts: list[str], step: int | None, epoch: float | None, source: str
    ) -> Records | None:
        """Records what a line has besides a step's losses and speeds, and returns the run that it belongs to."""
        if layout.batches and _number(parts[layout.batches[0]]) < _number(parts[layout.batches[1]]):
            return None  # the evaluation is still under way
        values, run = {slot.figure: _value(slot, parts) for slot in layout.others}, None
        if held_out := {figure: value for figure, value in values.items() if figure.role == "held_out"}:
            run = self.collector.add_evaluation(step, held_out, epoch, source, counter=layout.counter)
        for figure, value in values.items():
            if figure.role == "setting":
                self.collector.settings[figure] = value
            elif figure == figures.EPOCH_SECONDS:
                self.collector.add_for_epoch(int(epoch or 0), figure, value)
            elif figure.role != "held_out":
                run = self.collector.current()
                run.add_total(figure, value, step, epoch)
        return run

    def near_miss(self) -> str:
        """Returns the names that the file does have, as one of them may be its loss."""
        if any(records.curves() for records in self.collector.runs):
            return "It has one loss or metric, with no step or epoch, which is too little to be a run."
        names = dict.fromkeys(each.name.split()[-1] for text in self._unread.values() for each in fields_in(text[:500]))
        listed = ", ".join(list(names)[:12])
        return f"Its numbers are called {listed}, and none of those is known as a loss or a speed." if names else ""


def _with_grouped_digits(layout: Layout, parts: list[str]) -> tuple[int | None, float | None, dict[Figure, float]]:
    """Returns a line's step, epoch and training figures, of which some have commas or are no numbers."""
    step, epoch = (None if index is None else _number(parts[index]) for index in (layout.step, layout.epoch))
    if step is not None and not step.is_integer():
        raise SkipLine("its step is not a whole number")
    values = {figure: _number(parts[index], figure) for figure, index in layout.training}
    return None if step is None else int(step), epoch, values


def _number(text: str, figure: Figure | None = None) -> float:
    """Returns the number in `text`. A count or a rate may be `1,234`, but in a loss that could be a decimal comma."""
    try:
        if figure and figure.role in ("loss", "held_out") and re.fullmatch(r"-?\d+,\d+", text):
            raise ValueError
        return to_number(text)
    except ValueError:
        raise SkipLine("a value is not a plain number, or could have a decimal comma") from None


def _value(slot: Slot, parts: list[str]) -> float:
    """Returns a figure's value. Several numbers are the sides of a mesh of devices, a duration or a fraction."""
    first, *rest = numbers = [_number(parts[index], slot.figure) for index in slot.indices]
    if slot.figure == figures.RANKS:
        return math.prod(numbers)
    if slot.figure == figures.EPOCH_SECONDS:
        return functools.reduce(lambda total, part: 60 * total + part, numbers)
    if rest and not (rest[0] and all(parts[index].isdecimal() for index in slot.indices)):
        raise SkipLine("two numbers with a slash that are no fraction")
    return first / rest[0] if rest else first
