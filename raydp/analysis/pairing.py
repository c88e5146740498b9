"""Which runs of two sides to compare with each other, and what differs between the sides."""

import bisect
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from raydp.core.comparable import ComparableRun
from raydp.core.identity import CANNOT_AFFECT_SPEED
from raydp.core.settings import Settings

_SETTINGS = frozenset(vars(Settings()))


@dataclass(frozen=True)
class Group:
    """Repeats of one timing on each side."""

    label: str
    ones: list[ComparableRun]
    others: list[ComparableRun]


def varied_settings(ones: Sequence[ComparableRun], others: Sequence[ComparableRun]) -> list[str]:
    names = dict.fromkeys(name for run in (*ones, *others) for name in run.facts)
    settings = [name for name in names if name.partition(".")[0] in _SETTINGS]
    return [name for name in settings if any(len({run.facts.get(name) for run in side}) > 1 for side in (ones, others))]


def grouped(
    ones: Sequence[ComparableRun], others: Sequence[ComparableRun], names: Sequence[str]
) -> tuple[list[Group], int]:
    """The runs that agree in `names`, and how many had no partner."""
    groups: dict[str, Group] = {}
    for side, runs in enumerate((ones, others)):
        for run in runs:
            label = " ".join(f"{name}={run.facts.get(name)}" for name in names)
            group = groups.setdefault(label, Group(label=label, ones=[], others=[]))
            (group.others if side else group.ones).append(run)
    paired = [group for group in groups.values() if group.ones and group.others]
    return paired, len(ones) + len(others) - sum(len(group.ones) + len(group.others) for group in paired)


def lined_up(one: ComparableRun, other: ComparableRun) -> tuple[ComparableRun, ComparableRun]:
    """Where a log counts steps within each epoch, its running count is a guess. This undoes what that would shift."""
    if one.epoch_starts and other.epoch_starts:
        epochs, starts = list(other.epoch_starts), list(other.epoch_starts.values())
        ends = dict(zip(one.epoch_starts, [*list(one.epoch_starts.values())[1:], 2**63], strict=True))
        one_from_one, other_from_one = (min(run.losses, default=0) > 0 for run in (one, other))
        losses = {}
        for step, loss in other.losses.items():
            # Steps that count from 1 end an epoch at the next one's start.
            epoch = epochs[bisect.bisect(starts, step - other_from_one) - 1]
            moved = step - other.epoch_starts[epoch] + one.epoch_starts.get(epoch, 0)
            if epoch in ends and moved - one_from_one < ends[epoch]:
                losses[moved] = loss
        return one, dataclasses.replace(other, losses=losses)
    if starts := list((one.epoch_starts or other.epoch_starts).values()):  # only the first epoch is certain
        return one, dataclasses.replace(
            other, losses={step: loss for step, loss in other.losses.items() if step < starts[1]}
        )
    return one, other


def speed_settings(names: Sequence[str]) -> list[str]:
    return [name for name in names if name not in CANNOT_AFFECT_SPEED]


def differences(ones: Sequence[ComparableRun], others: Sequence[ComparableRun]) -> dict[str, tuple[str, str]]:
    """Versions, hardware and settings. What only one side's format states is not a difference."""
    same_format = {run.kind for run in ones} == {run.kind for run in others}
    found = {}
    for name in dict.fromkeys(name for run in (*ones, *others) for name in run.facts):
        first, second = (
            ", ".join(sorted({run.facts[name] for run in side if name in run.facts})) for side in (ones, others)
        )
        if first != second and (same_format or (first and second)):
            found[name] = first or "(none)", second or "(none)"
    return found
