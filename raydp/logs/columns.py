"""Works out what each column of a table means, or each key of a JSON record."""

import functools
import re
from dataclasses import dataclass

from raydp.logs import figures, vocabulary
from raydp.logs.dialects import dialects_in
from raydp.logs.figures import PART, Figure, Speed, speed

SPLIT, RUN = Figure("detail", "split"), Figure("detail", "run")
_PAUSES = "Its speed comes from the time stamps, so it includes evaluation and any pause."
_WALL_TIME = speed(6, Speed("steps", seconds=1, covers="run so far", note=_PAUSES))
_COLUMN_NAMES: vocabulary.Names = {
    "rate|throughput": speed(5, Speed("samples", "unknown", note="Its speed has no unit, and is taken as samples/s.")),
    "wall time": _WALL_TIME,
    "run( id| name)?|device": RUN,
    "split|subset|phase|mode|stage|type": SPLIT,
}


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The indices of the columns that are read."""

    trainer: str
    step: int | None
    epoch: int | None
    rank: int | None
    run: int | None
    split: int | None
    training: dict[str, list[tuple[Figure, int]]]  # the losses and speeds, by the name of their run
    others: dict[str, list[tuple[Figure, int]]]  # the held-out metrics and the figures for a whole run


@functools.lru_cache(maxsize=256)
def columns_of(names: tuple[str, ...]) -> Columns | None:
    """Returns what to read from a table with these column names, or None if it is not a training log."""
    dialects = [dialect for dialect, _ in dialects_in(repr(dict.fromkeys(names, 0)))]
    tables = [*(dialect.names for dialect in dialects), vocabulary.USUAL_NAMES, _COLUMN_NAMES]
    listed = [vocabulary.listed_meaning([name.rpartition(" - ")[2]], tables) for name in names]
    has_position = any(each and each.role in ("step", "epoch") for found in listed for each in found)
    by_run: dict[str, list[tuple[Figure, int]]] = {}
    for index, (column, found) in enumerate(zip(names, listed, strict=True)):
        run, _, name = column.rpartition(" - ")  # as W&B names the lines of a chart
        if not re.search("__M(IN|AX)$", name) and (figure := found[0] if found else _metric(name, has_position)):
            by_run.setdefault(run, []).append((figure, index))

    shared = dict(reversed(by_run.get("", [])))
    step = min((each for each in shared if each.role == "step"), key=lambda each: each.choice, default=None)
    by_run = _side_by_side(by_run[""], names) if by_run.keys() == {""} else by_run
    training = {
        run: chosen for run, found in by_run.items() if (chosen := [each for each in found if each[0].is_of_a_step])
    }
    others = {
        run: chosen for run, found in by_run.items() if (chosen := [each for each in found if _is_other(each[0])])
    }
    if not others and all(figure == _WALL_TIME for found in training.values() for figure, _ in found):
        return None  # time stamps alone could be those of anything
    return Columns(
        trainer=next((dialect.trainer for dialect in dialects if dialect.trainer), ""),
        step=shared[step] if step else None,
        epoch=shared.get(figures.EPOCH),
        rank=shared.get(figures.RANK),
        run=shared.get(RUN),
        split=shared.get(SPLIT),
        training=training,
        others=others,
    )


def _metric(name: str, any_name: bool) -> Figure | None:
    return (
        vocabulary.held_out_metric(name, any_name) if vocabulary.is_held_out(name) else vocabulary.training_loss(name)
    )


def _is_other(figure: Figure) -> bool:
    return figure.role in ("held_out", "total", "speed") and not figure.is_of_a_step


def _side_by_side(found: list[tuple[Figure, int]], names: tuple[str, ...]) -> dict[str, list[tuple[Figure, int]]]:
    """Returns the columns by run. A loss that comes twice, or each of `gpu_loss` and `tpu_loss`, is its own run."""
    losses = [(figure, index) for figure, index in found if figure.role == "loss"]
    rest = [each for each in found if each not in losses]
    if len(losses) > 1 and all(figure.choice == PART and not figure.name.startswith("train") for figure, _ in losses):
        return {names[index].strip(): [(figures.LOSS, index), *rest] for _, index in losses}
    plain = [(figure, index) for figure, index in losses if not figure.choice]
    if len(plain) > len(dict(plain)):
        return {f"column {index + 1}": [(figure, index), *rest] for figure, index in plain}
    return {"": found}
