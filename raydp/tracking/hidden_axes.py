"""Tells apart the trials that the first releases stored with the same `***` for different values of an axis.

The values themselves are lost, but their positions in the axis are not. A search stored the position with each trial,
and a grid ran the values of an axis in order.
"""

import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from raydp.core.plan import POINT_TAG
from raydp.core.records import SweepInfo, TrialRecord
from raydp.core.secrets import HIDDEN

Positions = dict[str, int]  # of a trial's value in each axis


def number_hidden_values(
    info: SweepInfo, trials: Iterable[tuple[TrialRecord, Mapping[str, str]]]
) -> tuple[SweepInfo, list[TrialRecord]]:
    """Returns the info and the records, with values that look the same shown as `*** (1)`, `*** (2)` and so on.

    `trials` has each record with its run's tags, in the sweep's order.
    """
    axes = {axis: values for axis, values in info.axes.items() if len(set(map(repr, values))) < len(values)}
    if not axes:
        return info, [record for record, _ in trials]
    records, positions, seen = [], Positions(), Counter[str]()
    for record, tags in trials:
        settings = record.trial.settings
        options = {axis: _matching(axis, values, record) for axis, values in axes.items()}
        options = {axis: matching for axis, matching in options.items() if len(matching) > 1}
        if POINT_TAG in tags:
            point = json.loads(tags[POINT_TAG])["params"]
            numbers = {axis: str(point.get(axis)).rpartition(" #")[2] for axis in options}
            positions = {axis: int(number) - 1 for axis, number in numbers.items() if number.isdecimal()}
        elif not info.objective:  # a search's timing run follows the trial that it was made for
            twins = repr((record.trial.timing, settings))
            combinations = list(itertools.product(*options.values()))
            positions = dict(zip(options, combinations[seen[twins] % len(combinations)], strict=True))
            seen[twins] += 1
        records.append(_with_positions(record, {axis: positions[axis] for axis in options if axis in positions}))
    numbered = {axis: [_numbered(value, n) for n, value in enumerate(values)] for axis, values in axes.items()}
    return dataclasses.replace(info, axes=info.axes | numbered), records


def _matching(axis: str, values: list[Any], record: TrialRecord) -> list[int]:
    """Returns the positions of the axis's values that look like the trial's."""
    params = record.trial.settings.params()
    if axis in ("args", "env"):
        values = [{f"{axis}.{name}": each for name, each in value.items()} for value in values]
        return [position for position, value in enumerate(values) if value.items() <= params.items()]
    return [position for position, value in enumerate(values) if value == params.get(axis)]


def _with_positions(record: TrialRecord, positions: Positions) -> TrialRecord:
    settings, name = record.trial.settings, record.trial.name
    for axis, position in positions.items():
        group, dot, member = axis.partition(".")
        value, before = vars(settings)[group], settings.labels([axis])[axis]
        value = value | {member: _numbered(value[member], position)} if dot else _numbered(value, position)
        settings = dataclasses.replace(settings, **{group: value})
        name = name.replace(f"{axis}={before}", f"{axis}={settings.labels([axis])[axis]}")
    return dataclasses.replace(record, trial=dataclasses.replace(record.trial, name=name, settings=settings))


def _numbered(value: Any, position: int) -> Any:
    if isinstance(value, dict):
        return {name: _numbered(each, position) for name, each in value.items()}
    if isinstance(value, list):
        return [_numbered(each, position) for each in value]
    return f"{value} ({position + 1})" if isinstance(value, str) and HIDDEN in value else value
