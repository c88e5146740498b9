"""Saves reading most lines of a long log, of which the collector keeps only a sample of the steps anyway.

It learns the shape of such lines, which is all of their text but the digits, and which of their numbers is the step.
Every value that is stored still comes from a reader.
"""

import bisect
import itertools
import re
from collections.abc import Generator, Iterator, Sequence

from raydp.logs.collector import Collector, Sampling, is_kept
from raydp.logs.text import Block, Line

MAX_SHAPES = 16
_MAX_SHAPE_LENGTH = 2000
# The digits of a name, such as `loss_2`, are part of the shape.
_DIGITS_OR_SPACES = re.compile(r"((?:(?<![a-z_@0-9])|(?<=rank|step|iter)|(?<=default))[0-9]+| +)")
_NO_STEP = -1


class Skimmer:
    """Chooses the lines that can change what the `collectors` keep. Read each line before asking for the next."""

    def __init__(self, collectors: Sequence[Collector]) -> None:
        self._collectors = collectors
        self._shapes: list[str] = []  # regular expressions, each with one group for the step

    def lines_to_read(self, block: Block) -> Iterator[Line]:
        """Yields lines of a block, and tries to learn the shape of its first one."""
        if not block.raw_lines:
            return
        if sampling := (yield from self._probe(block, 0)):
            self._learn(block.raw_lines[0], str(sampling.step))
        yield from self._skim(block) if self._shapes else block.lines(range(1, len(block.raw_lines)))

    def _learn(self, text: str, step: str) -> None:
        """Keeps the shape of a line, if just one of its numbers is its step."""
        parts = _DIGITS_OR_SPACES.split(text)
        if parts.count(step) == 1 and len(self._shapes) < MAX_SHAPES and len(text) <= _MAX_SHAPE_LENGTH:
            runs = ["([0-9]{1,18}+)" if run == step else " ++" if " " in run else "[0-9]++" for run in parts[1::2]]
            shape = "".join(re.escape(words) + run for words, run in zip(parts[::2], [*runs, ""], strict=True))
            if shape not in self._shapes:
                self._shapes.append(shape)

    def _probe(self, block: Block, index: int) -> Generator[Line, None, Sampling | None]:
        """Yields a line, and returns how its values were sampled. That is None unless all were, at the same step."""
        samplings: list[Sampling] = []
        counted = sum(each.value_count for each in self._collectors)
        for each in self._collectors:
            each.samplings = samplings
        yield from block.lines([index])
        for each in self._collectors:
            each.samplings = None
        are_all = len(samplings) == sum(each.value_count for each in self._collectors) - counted
        if not are_all or len({(each.step, each.offset) for each in samplings}) != 1:
            return None
        finest = min(samplings)  # the others keep some of the steps that this one does
        return finest if finest.kept_one_in > 1 else None

    def _skim(self, block: Block) -> Iterator[Line]:
        """Yields the lines after the first, but few from a stretch of known shapes whose steps never go down.

        Those are the first of each shape, the steps that are kept, and the last two, which show where the run is.
        """
        found = list(map(re.compile("|".join(self._shapes)).fullmatch, block.raw_lines))
        shapes = [(each.lastindex or 0) if each else 0 for each in found]
        steps = [int(each[shape]) if each else _NO_STEP for each, shape in zip(found, shapes, strict=True)]
        chosen: list[int] = []
        for start, end in _stretches(steps):
            near_end = end  # where the last two steps begin
            for _ in range(2):
                near_end = bisect.bisect_left(steps, steps[max(near_end - 1, start)], start, near_end)
            samplings: dict[int, Sampling | None] = {}
            for index in range(start, near_end):
                if (shape := shapes[index]) not in samplings:
                    yield from block.lines(chosen)
                    chosen, sampling = [], (yield from self._probe(block, index))
                    samplings[shape] = sampling if sampling and sampling.step == steps[index] else None
                elif not (known := samplings[shape]) or is_kept(steps[index] + known.offset, known.kept_one_in):
                    chosen.append(index)
            chosen += range(near_end, end)
        yield from block.lines(chosen)


def _stretches(steps: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of each stretch whose steps never go down, or that has none, from index 1 on."""
    pairs = enumerate(itertools.pairwise(steps[1:]), 2)
    starts = [at for at, (before, step) in pairs if step < before or before == _NO_STEP != step]
    return itertools.pairwise([1, *starts, len(steps)] if len(steps) > 1 else [])
