"""Decides which runs of a comparison's two sides belong together, and finds what differs between the sides."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from raydp.core.comparable import ComparableRun
from raydp.core.settings import Settings

Runs = Sequence[ComparableRun]

_SETTINGS = frozenset(vars(Settings()))


def varied_settings(ones: Runs, others: Runs) -> list[str]:
    """Returns the names of the settings that have more than one value within a side."""
    names = dict.fromkeys(name for run in (*ones, *others) for name in run.facts)
    settings = [name for name in names if name.partition(".")[0] in _SETTINGS]
    return [name for name in settings if any(len({run.facts.get(name) for run in side}) > 1 for side in (ones, others))]


def pair_by(names: Sequence[str], ones: Runs, others: Runs) -> dict[str, tuple[Runs, Runs]]:
    """Returns each side's runs by a label of their values for `names`. A label that only one side has is left out."""
    groups: dict[str, tuple[list[ComparableRun], list[ComparableRun]]] = defaultdict(lambda: ([], []))
    for side, runs in enumerate((ones, others)):
        for run in runs:
            groups[" ".join(f"{name}={run.facts.get(name)}" for name in names)][side].append(run)
    return {label: sides for label, sides in groups.items() if all(sides)}


def align_steps(one: ComparableRun, other: ComparableRun) -> ComparableRun:
    """Returns `other` with its losses at the step numbers that they have in `one`.

    Where a log counts its steps within each epoch, the running count is a guess. If both logs do so, they are aligned
    epoch by epoch. If only one does, just the first epoch is certain, and the rest is dropped.
    """
    if one.epoch_starts and other.epoch_starts:
        epochs, starts = list(other.epoch_starts), list(other.epoch_starts.values())
        ends = dict(zip(one.epoch_starts, [*list(one.epoch_starts.values())[1:], 2**63], strict=True))
        # Where steps count from 1, an epoch's last step has the number of the next epoch's start.
        one_offset, other_offset = (int(min(run.losses, default=0) > 0) for run in (one, other))
        losses = {}
        for step, loss in other.losses.items():
            epoch = epochs[bisect.bisect(starts, step - other_offset) - 1]
            aligned = step - other.epoch_starts[epoch] + one.epoch_starts.get(epoch, 0)
            if epoch in ends and aligned - one_offset < ends[epoch]:
                losses[aligned] = loss
        return replace(other, losses=losses)
    if starts := list((one.epoch_starts or other.epoch_starts).values()):
        return replace(other, losses={step: loss for step, loss in other.losses.items() if step < starts[1]})
    return other


def differences(ones: Runs, others: Runs) -> dict[str, tuple[str, str]]:
    """Returns the versions, hardware and settings that differ, with each side's values.

    A fact that only one side's log format states is not a difference.
    """
    same_format = {run.kind for run in ones} == {run.kind for run in others}
    found = {}
    for name in dict.fromkeys(name for run in (*ones, *others) for name in run.facts):
        a, b = (", ".join(sorted({run.facts[name] for run in side if name in run.facts})) for side in (ones, others))
        if a != b and (same_format or (a and b)):
            found[name] = a or "(none)", b or "(none)"
    return found
