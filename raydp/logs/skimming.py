"""Saves reading most lines of a long log, of which the collector keeps only a sample of the steps anyway.

It learns the shape of such lines, which is all of their text but the digits, and which of their numbers is the step.
Every value that is stored still comes from a reader.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from raydp.logs.collector import Collector, Sampling, is_kept
from raydp.logs.text import Line

MAX_SHAPES = 16
_MAX_SHAPE_LENGTH = 2000
_DIGITS_OR_SPACES = re.compile(r"([0-9]+| +)")
_NO_STEP = -1


class Skimmer:
    """Passes on to `read` the lines that can change what the `collectors` keep."""

    def __init__(self, read: Callable[[Line], object], collectors: Sequence[Collector]) -> None:
        self._read, self._collectors = read, collectors
        self._shapes: list[str] = []  # regular expressions, each with one group for the step
        self._blocks = 0

    def skim(self, lines: Sequence[Line]) -> None:
        """Reads a block of lines, and tries to learn the shape of one of them."""
        self._blocks += 1
        if not lines:
            return
        example = self._blocks * 7919 % len(lines)  # a prime, so that no rhythm in the log hides a shape
        self._skim(lines[:example])
        self._learn(lines[example])
        self._skim(lines[example + 1 :])

    def _learn(self, line: Line) -> None:
        """Reads a line, and keeps its shape if its values are sampled and just one of its numbers is the step."""
        sampling = self._probe(line)
        if not sampling or len(self._shapes) >= MAX_SHAPES or len(line.text) > _MAX_SHAPE_LENGTH:
            return
        parts, step = _DIGITS_OR_SPACES.split(line.text), str(sampling.step)
        if parts.count(step) == 1:
            runs = ["([0-9]{1,18}+)" if run == step else " ++" if " " in run else "[0-9]++" for run in parts[1::2]]
            shape = "".join(re.escape(text) + run for text, run in zip(parts[::2], [*runs, ""], strict=True))
            self._shapes += [shape] * (shape not in self._shapes)

    def _probe(self, line: Line) -> Sampling | None:
        """Reads a line, and returns how its values are sampled. That is None unless all are, and in the same way."""
        samplings: list[Sampling] = []
        counted = sum(each.value_count for each in self._collectors)
        for each in self._collectors:
            each.samplings = samplings
        self._read(line)
        for each in self._collectors:
            each.samplings = None
        are_all = len(samplings) == sum(each.value_count for each in self._collectors) - counted
        if not are_all or len({(each.step, each.offset) for each in samplings}) != 1:
            return None
        finest = min(samplings)  # the others keep some of the steps that this one does
        return finest if finest.kept_one_in > 1 else None

    def _skim(self, lines: Sequence[Line]) -> None:
        """Reads lines. In a stretch of known shapes whose steps never go down, it reads only those that matter.

        Those are the first of each shape, the steps that are kept, and the last two, which show where the run is.
        """
        if not self._shapes:
            for line in lines:
                self._read(line)
            return
        found = list(map(re.compile("|".join(self._shapes)).fullmatch, [line.text for line in lines]))
        shapes = [(each.lastindex or 0) if each else 0 for each in found]
        steps = [int(each[shape]) if each else _NO_STEP for each, shape in zip(found, shapes, strict=True)]
        for start, end in _stretches(steps):
            last = steps[end - 1]
            near_end = next((steps[at] for at in reversed(range(start, end)) if steps[at] < last), last)
            samplings: dict[int, Sampling | None] = {0: None}
            for line, shape, step in zip(lines[start:end], shapes[start:end], steps[start:end], strict=True):
                if step >= near_end:
                    self._read(line)
                elif shape not in samplings:
                    sampling = self._probe(line)
                    samplings[shape] = sampling if sampling and sampling.step == step else None
                elif not (sampling := samplings[shape]) or is_kept(step + sampling.offset, sampling.kept_one_in):
                    self._read(line)


def _stretches(steps: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of each stretch in which the steps never go down, or in which there are none."""
    pairs = enumerate(itertools.pairwise(steps), 1)
    starts = [at for at, (before, step) in pairs if step < before or before == _NO_STEP != step]
    return itertools.pairwise([0, *starts, len(steps)] if steps else [])
