"""Draws losses and allreduce curves. Matplotlib is slow to import, so that waits until a plot is drawn."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raydp.analysis.bandwidth import by_size
from raydp.core.comparable import ComparableRun, Points
from raydp.report.table import in_bytes


def _figure(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Any, Any]:
    """Returns a new figure and a flat array of its axes."""
    from matplotlib.figure import Figure

    figure = Figure(size, dpi=120, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options).ravel()
    for each in axes:
        each.grid(alpha=0.3)
    return figure, axes


def _legend(axes: Any, names: Sequence[str], below: Any = None) -> None:
    """Adds a legend to `axes`, or under the figure `below`. In a name, `$` and a leading `_` are plain text."""
    lines, place = axes.get_lines()[: len(names)], "outside lower center" if below else "best"
    for text in (below or axes).legend(lines, names, fontsize="small", loc=place).get_texts():
        text.set_parse_math(False)


def curve_files(run: ComparableRun) -> dict[str, bytes]:
    """Returns a picture of the run's allreduce curve by its file name, or nothing if the run has no curve."""
    if not any(row.bytes for row in run.rows):
        return {}
    plot_curves([run], picture := io.BytesIO())
    return {"curve.png": picture.getvalue()}


def plot_curves(runs: Sequence[ComparableRun], path: Path | io.BytesIO) -> None:
    """Draws the time of each run's collective over the message size, and beside it the bus bandwidth."""
    with_bandwidth = [run for run in runs if "peak_busbw" in run.metrics]
    figure, axes = _figure(1, 2 if with_bandwidth else 1, (10 if with_bandwidth else 7, 4.2 + 0.2 * len(runs)))
    for index, run in enumerate(runs):
        timings, style = by_size(run), {"marker": ".", "color": f"C{index}"}
        axes[0].loglog(list(timings), [each.time_us for each in timings.values()], **style)
        if run in with_bandwidth:
            axes[1].plot(list(timings), [each.busbw for each in timings.values()], **style)
    for each, label in zip(axes, ("time (µs)", "bus bandwidth (GB/s)"), strict=False):
        each.set_xscale("log", base=2)
        each.xaxis.set_major_formatter(lambda size, _: in_bytes(size))
        each.tick_params(axis="x", labelrotation=45)
        each.set(xlabel="size", ylabel=label)
    _legend(axes[0], [run.name for run in runs], below=figure)
    figure.savefig(path)


def plot_losses(losses: Mapping[str, Points], differences: Points, tolerance: float, path: Path, axis: str) -> None:
    """Draws two runs' losses, which are given by name, and below them their relative difference."""
    figure, (upper, lower) = _figure(2, 1, (8, 5.5), sharex=True)
    for points, style in zip(losses.values(), ("-", "--"), strict=True):
        upper.plot(list(differences), [points[step] for step in differences], style, linewidth=1.2)
    _legend(upper, list(losses))
    upper.set(ylabel="loss")
    lower.plot(list(differences), list(map(abs, differences.values())), ".", color="C2")
    lower.axhline(tolerance, color="C3", linewidth=1)
    lower.set_yscale("symlog", linthresh=tolerance / 1000)
    lower.set(xlabel=axis, ylabel="relative difference", ylim=(0, 3 * max(tolerance, min(lower.get_ylim()[1], 1e6))))
    _legend(lower, ["|B − A| / |A|", "tolerance"])
    figure.savefig(path)
