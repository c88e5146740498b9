"""Makes a run from what a training log says of it: it chooses the training loss, and names the other curves."""

import math
import statistics
from dataclasses import replace

from raydp.analysis.bandwidth import fit_curve
from raydp.analysis.steady import steady_speed
from raydp.core.comparable import RATE_METRICS, Axis, ComparableRun, Points
from raydp.logs import figures
from raydp.logs.collector import Records
from raydp.logs.figures import PART, PLAIN, PREFIXED, Figure
from raydp.logs.speeds import with_speed

_AXES: tuple[Axis, ...] = ("step", "epoch", "report")
_SHOWN_TOTALS = (figures.MEAN_LOSS, figures.TRAIN_SECONDS, figures.MEAN_RATE, figures.MEAN_STEP_RATE)


def as_run(records: Records, kind: str) -> ComparableRun:
    """Returns the run that `records` describe. The last value of each held-out metric is also one of its metrics."""
    chosen = _training_loss(records)
    axis, losses = (chosen[0], records.points(*chosen)) if chosen else ("step", {})
    notes = _notes_on_reading(records, chosen)
    if axis == "report" and (steps := _steps_from_epochs(records, len(losses))):
        axis, losses = "step", dict(zip(steps, losses.values(), strict=True))
        notes.append(
            f"The losses have no steps. Their epochs and the run's length show that there is one every {steps.step}."
        )

    curves, metrics, axes = dict[str, Points](), dict[str, float](), {"train_loss": axis} if losses else {}
    for each_axis, figure in records.curves():
        name = _curve_name(records, each_axis, figure, chosen)
        if name and name not in curves:
            curves[name], axes[name] = records.points(each_axis, figure), each_axis
            metrics |= {name: curves[name][max(curves[name])]} if figure.role == "held_out" else {}
    for each_axis, words in (("epoch", "by epoch"), ("report", "numbered from 1")):
        if names := [name for name in axes if axes[name] == each_axis and name != "epoch_seconds"]:
            listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
            notes.append(f"The log gives no step for {listed}, so the values are {words}.")
    metrics |= {each.name: records.totals[each] for each in _SHOWN_TOTALS if each in records.totals}
    metrics |= epoch_times(curves.get("epoch_seconds", {}))

    ranks, counter = records.totals.get(figures.RANKS, 0), records.counter_of.get(chosen[1]) if chosen else None
    run = ComparableRun(
        name=records.name,
        kind=kind,
        ranks=int(ranks) if 1 <= ranks < 10**7 and ranks % 1 == 0 else None,
        losses=losses,
        axis=axis,
        epoch_starts=dict(counter.offsets) if counter and any(counter.offsets.values()) else {},
        curves=curves,
        metrics=metrics,
        facts={"trainer": records.trainer} if records.trainer else {},
        notes=tuple(notes),
    )
    return with_speed(run, records)


def with_metrics(run: ComparableRun, quietly: bool = False) -> ComparableRun:
    """Returns `run` with the latency, bandwidth and throughput that it shows, or a note on why one is missing."""
    metrics, notes = run.metrics | fit_curve(run), run.notes
    if run.rows and "peak_busbw" not in metrics:
        notes += ("Its sizes are too small to show a bandwidth.",)
    if run.rates and (name := RATE_METRICS.get(run.rate_unit)):
        if steady := steady_speed(run):
            metrics[name] = steady.rate
        elif not quietly:
            notes += (f"Its rates are too few or never settle, so there is no {name}.",)
    facts = {name: str(value) for name, value in (("ranks", run.ranks), ("operation", run.operation)) if value}
    return replace(run, metrics=metrics, notes=notes, facts=run.facts | facts)


def epoch_times(seconds: Points) -> dict[str, float]:
    """Returns the metrics that the durations of epochs give. The first epoch has the warm-up, so it is no usual one."""
    later = list(seconds.values())[1:]
    total = {"train_seconds": sum(seconds.values())} if seconds else {}
    return total | ({"sec_per_epoch": statistics.fmean(later)} if later else {})


def is_stray(records: Records) -> bool:
    """Returns whether a run is no more than a remark, such as `loss: 0.5` in a listing of code or of settings."""
    has_position = any(axis != "report" for axis, _ in records.curves())
    is_series = any(each.count > 1 for figure, each in records.series["report"].items() if figure.role == "loss")
    return not (records.is_sure or records.trainer or has_position or is_series)


def _training_loss(records: Records) -> tuple[Axis, Figure] | None:
    """Returns the best of the run's losses: one with steps, a plain name and many values. Of parts, none is best."""
    losses = [(axis, figure) for axis, figure in records.curves() if _is_loss(records, axis, figure)]
    sizes = {each: len(records.of(*each).sums) * records.of(*each).kept_one_in for each in losses}
    prefixed = [sizes[each] for each in losses if each[1].choice == PREFIXED]

    def is_part(each: tuple[Axis, Figure]) -> bool:
        return each[1].choice == PART or (each[1].choice == PREFIXED and prefixed.count(sizes[each]) > 1)

    def preference(each: tuple[Axis, Figure]) -> tuple[float, ...]:
        return _AXES.index(each[0]), -sizes[each] * (1 if each[1].choice == PLAIN else 0.1)

    return min((each for each in losses if len(losses) == 1 or not is_part(each)), key=preference, default=None)


def _is_loss(records: Records, axis: Axis, figure: Figure) -> bool:
    """Returns whether this is a loss. One that has no position and comes just once is a summary or a remark."""
    is_lone = axis == "report" and records.of(axis, figure).count == 1
    return figure.role == "loss" and (
        not is_lone or records.is_sure or (figure == figures.LOSS and bool(records.trainer))
    )


def _curve_name(records: Records, axis: Axis, figure: Figure, chosen: tuple[Axis, Figure] | None) -> str | None:
    """Returns the name that a series is stored under beside the training loss, or None if it is not stored."""
    if figure.role == "held_out" or figure == figures.EPOCH_SECONDS:
        return figure.name
    if (axis, figure) == chosen or not _is_loss(records, axis, figure):
        return None
    return f"other_{figure.name}" if figure.name in ("loss", "train_loss") else figure.name


def _notes_on_reading(records: Records, chosen: tuple[Axis, Figure] | None) -> list[str]:
    notes = []
    if (one_in := max((records.of(*each).kept_one_in for each in records.curves()), default=1)) > 1:
        notes.append(f"The log is long, so one step in {one_in} is kept.")
    if any(any(counter.offsets.values()) for counter in records.counters.values()):
        notes.append("Steps restart with each epoch, so they are counted on from the epochs before.")
    if records.repeats_steps:
        notes.append("Some steps are printed more than once, and their values are averaged.")
    if chosen and chosen[1].choice:
        notes.append(f"train_loss is the log's {chosen[1].name}.")
    elif not chosen:
        parts = sum(_is_loss(records, *each) for each in records.curves())
        notes.append("Its losses are kept under their own names." if parts else "The log has no training loss.")
    return notes


def _steps_from_epochs(records: Records, count: int) -> range | None:
    """Returns the steps of `count` evenly spaced losses, if just one spacing fits their epochs and the run's length.

    The Trainer prints no step with a loss, and rounds the epoch to two decimals or four digits.
    """
    totals, epochs = records.totals, records.points("report", figures.LOSS_EPOCH)
    estimate = totals.get(figures.MEAN_STEP_RATE, 0) * totals.get(figures.TRAIN_SECONDS, 0)
    length, last_epoch = totals.get(figures.LAST_STEP, estimate), totals.get(figures.LAST_EPOCH)
    if not (last_epoch and 1 <= length < 10**7 and list(epochs) == list(range(1, count + 1))):
        return None
    slack = 0 if figures.LAST_STEP in totals else 0.0005 * totals[figures.TRAIN_SECONDS] + 0.001 * length
    # Each report bounds the epochs between two reports, and the summary bounds the epochs in one step.
    bounds = [(_rounded_from(epoch, -1) / report, _rounded_from(epoch, 1) / report) for report, epoch in epochs.items()]
    if (
        slack >= length
        or not all(0 <= epoch < 10**7 for epoch in (last_epoch, *epochs.values()))
        or last_epoch <= 0.005
    ):
        return None
    low = max(low for low, _ in bounds) * (length - slack) / _rounded_from(last_epoch, 1)
    high = min(high for _, high in bounds) * (length + slack) / _rounded_from(last_epoch, -1)
    fewest = math.ceil(max(low, (length - slack + 1) / (count + 1), 1) - 1e-9)
    most = math.floor(min(high, (length + slack) / count) + 1e-9)
    return range(most, most * count + 1, most) if fewest == most else None


def _rounded_from(epoch: float, side: int) -> float:
    """Returns the lowest or the highest value that is printed as `epoch`."""
    return epoch + side * max(0.005 if round(epoch, 2) == epoch else 0, 0.0005 * epoch)
