"""Finds the axes on which a choice lies at the edge of what was tried."""

import math
from collections.abc import Sequence
from typing import Any

from raydp.core.identity import CANNOT_AFFECT_RESULT, LAYOUT
from raydp.core.records import SweepInfo
from raydp.core.settings import Settings

EDGE = 0.1  # the fraction of a search's range, at either end, that counts as its edge


def edges(info: SweepInfo, settings: Settings, tried: Sequence[Settings]) -> dict[str, str]:
    """Returns `lower` or `higher` for each numeric axis on which `settings` lies at that end of what was tried.

    An axis that starts at zero, or a count that starts at one, has nothing lower to try.
    """
    found = {}
    values: list[Any] = [vars(each) | each.params() for each in (settings, *tried)]
    for axis in info.axes.keys() - {"seed", "evals_per_epoch", "eval_steps", *LAYOUT, *CANNOT_AFFECT_RESULT}:
        own, *others = (each.get(axis) for each in values)
        numbers: list[Any] = info.axes[axis] if axis in info.ranges else others
        if not all(type(number) in (int, float) for number in (own, *numbers)) or len(set(numbers)) < 2:
            continue
        scale = math.log if info.ranges.get(axis) else float
        value, low, high = (scale(number) for number in (own, min(numbers), max(numbers)))
        near = EDGE * (high - low) if axis in info.ranges else 0
        if value >= high - near:
            found[axis] = "higher"
        elif value <= low + near and min(numbers) != 0 and (min(numbers), type(own)) != (1, int):
            found[axis] = "lower"
    return found
