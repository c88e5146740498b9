"""Draws the plots of a sweep's report, as SVG.

Each `_draw` function draws one plot and returns its caption, or returns None if the records have nothing for it.
"""

import functools
import io
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from raydp.analysis.findings import Findings
from raydp.analysis.scaling import Curve, ScalingPoint
from raydp.analysis.target import dollars
from raydp.core.events import STEP_PARTS
from raydp.core.settings import number_text
from raydp.report.chart_parts import COLOURS, INK, PAPER, legend, plain_log_ticks, wrapped
from raydp.report.figures import figure
from raydp.report.frontier_chart import draw_frontier
from raydp.report.on_devices import curve_name

MAX_SERIES = 8
BAR_SPACING = 0.07  # in inches, between the curves at one device count
MAX_HEATMAP_SIDE = 8  # with more batch sizes or learning rates, the scores are drawn as a scatter plot
_PART_COLOURS = ["#e69f00", "#56b4e9", "#cc79a7", "#1f83c4", "#d55e00", "#009e73", "#999999"]

_BatchAndRate = tuple[int, float]


@dataclass(frozen=True, kw_only=True)
class Chart:
    """Holds one plot of the report. `name` is its file's name and its id in the page."""

    name: str
    title: str
    caption: str
    svg: str

    def inline_svg(self) -> str:
        """Returns the plot as an element of a page, in the page's own colours."""
        svg = self.svg[self.svg.index("<svg") :]
        return svg.replace(f": {INK}", ": var(--ink)").replace(f": {PAPER}", ": var(--paper)")


def charts(findings: Findings) -> Iterator[Chart]:
    """Yields the plots that the records have something for. Each has its own salt, so its ids are unique in a page."""
    for name, (title, draw) in _CHARTS.items():
        with matplotlib.style.context(["raydp.report.charts", {"svg.hashsalt": name}]):  # reads charts.mplstyle
            canvas, svg = Figure(), io.StringIO()
            if caption := draw(findings, canvas.add_subplot()):
                canvas.savefig(svg, format="svg", bbox_inches="tight", metadata=dict.fromkeys(("Date", "Creator")))
        if caption:
            yield Chart(name=name, title=title, caption=caption, svg=svg.getvalue())


def _named_curves(findings: Findings, compared: bool) -> list[tuple[str, Curve]]:
    """Returns the scaling curves to draw with their labels, beginning with that of the recommended trial.

    With `compared`, only points that have a baseline count, and a curve needs two of them.
    """
    first, named = findings.curve_of(findings.recommended), list[tuple[str, Curve]]()
    places = {row.point: index for index, row in enumerate(findings.rows)}
    for curve in sorted(findings.curves, key=lambda curve: (curve is not first, places.get(curve[0], len(places)))):
        points = [point for point in curve if point.scaling or not compared]
        if len(points) > 1 or not compared:
            caveats = ", ".join(sorted({caveat for point in points for caveat in point.caveats}))
            named.append((curve_name(points[0].settings, findings.info) + (f" ({caveats})" if caveats else ""), points))
    return named[:MAX_SERIES]


def _draw_scaling(findings: Findings, axes: Any, efficiency: bool) -> str | None:
    """Draws the efficiency or the speedup. A speedup against a larger baseline is left out, as its ideal differs."""
    if not (curves := _named_curves(findings, compared=True)):
        return None
    counts, highest = sorted({point.devices for _, points in curves for point in points}), 0.0
    what = "efficiency" if efficiency else "speedup"
    ideal = {count: 1 if efficiency else count / counts[0] for count in counts}
    if counts[-1] > 8 * counts[0]:
        axes.set_xscale("log", base=2)
    for index, ((name, points), colour) in enumerate(zip(curves, COLOURS, strict=False)):
        if points[0].devices > counts[0]:
            if not efficiency:
                continue
            name += f", against {points[0].devices} devices"
        scalings = {point.devices: point.scaling for point in points if point.scaling}
        values = [scaling.efficiency * ideal[count] for count, scaling in scalings.items()]
        shift = ScaledTranslation((index - (len(curves) - 1) / 2) * BAR_SPACING, 0, axes.figure.dpi_scale_trans)
        style = {"color": colour, "transform": axes.transData + shift}  # so that no bar covers another
        axes.plot(list(scalings), values, "o-", label=name, ms=4, **style)
        axes.update_datalim(list(zip(scalings, values, strict=True)))
        highest = max(highest, *values)
        for count, scaling in scalings.items():
            if scaling.interval:
                ends = np.multiply(scaling.interval, ideal[count])
                axes.plot([count] * 2, ends, "_-", alpha=0.6, ms=4, gid=f"{what}-bar-{index}-{count}", **style)
                axes.update_datalim([(count, end) for end in ends])
    axes.plot(counts, list(ideal.values()), "--", color="grey", label="ideal", zorder=1)
    axes.margins(x=0.1)
    axes.set(xlabel="devices", ylabel=what)
    axes.set_xticks(counts, map(str, counts))
    axes.set_ylim(0, min(axes.get_ylim()[1], max(1.5 * ideal[counts[-1]], 1.1 * highest)))
    legend(axes)
    ratio = "Speedup divided by the ideal speedup" if efficiency else "Throughput divided by that at the fewest devices"
    more = " The table has the curves that are left out." if MAX_SERIES == len(curves) < len(findings.curves) else ""
    return f"{ratio}, from pooled timings. Bars are 95% intervals.{more}"


def _draw_scores(findings: Findings, axes: Any) -> str | None:
    """Draws the best score at each batch size and learning rate, or the status where no trial has a score."""
    if findings.info.auto and findings.frontier.to_target:  # its trials stop there, so their scores are all alike
        return None
    ranked = sorted(findings.ranked, key=lambda each: each.training.quality)
    best = {(each.typical.ran_with.global_batch, each.typical.ran_with.lr): each for each in ranked}
    scores = {place: each.training.score for place, each in best.items()}
    trials = findings.in_reading_order(findings.trials)
    known = (each for each in trials if {"batch_size", "lr"} <= each.params().keys())
    tried = {(each.ran_with.global_batch, each.ran_with.lr): str(each.status) for each in known}
    if not scores or len(tried) < 2 or scores.keys() - tried.keys():
        return None
    statuses = {place: tried[place].replace("finished", "not ranked") for place in tried if place not in scores}
    batches, rates = (sorted(set(values)) for values in zip(*tried, strict=True))
    top = ranked[-1].training
    metric, colours = top.metric, "viridis" if top.quality == top.score else "viridis_r"
    if findings.info.objective or max(len(batches), len(rates)) > MAX_HEATMAP_SIDE:
        _scatter(axes, scores, statuses, metric, colours)
    else:
        grid = [[scores.get((batch, rate), np.nan) for rate in rates] for batch in batches]
        mesh = axes.pcolormesh(grid, cmap=colours, edgecolors=PAPER)
        for (row, batch), (column, rate) in itertools.product(enumerate(batches), enumerate(rates)):
            text, colour = statuses.get((batch, rate), ""), INK
            if chosen := best.get((batch, rate)):
                text = figure(findings.row(chosen), metric)
                colour = "black" if mesh.to_rgba(chosen.training.score)[1] > 0.6 else "white"
            size = min(9.5, 56 / len(rates))
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, size=size)
        axes.set_xticks(np.arange(len(rates)) + 0.5, map(number_text, rates))
        axes.set_yticks(np.arange(len(batches)) + 0.5, map(str, batches))
        axes.set(xlabel="lr", ylabel="batch")
        axes.grid(False)
    return f"The final {metric}, pooled as in the table, at the best of the other settings."


def _scatter(
    axes: Any, scores: dict[_BatchAndRate, float], statuses: dict[_BatchAndRate, str], metric: str, colours: str
) -> None:
    """Draws the scores over the learning rate: as heights if there is one batch size, and otherwise as colours."""
    batches, rates = zip(*scores, strict=True)
    if len({batch for batch, _ in (*scores, *statuses)}) == 1:
        axes.scatter(rates, list(scores.values()), color=COLOURS[0], label="finished")
        axes.set(ylabel=metric)
        heights = dict.fromkeys(statuses, axes.get_ylim()[0])
    else:
        dots = axes.scatter(rates, batches, c=list(scores.values()), cmap=colours, s=60, label="finished")
        axes.figure.colorbar(dots, label=metric).solids.set_rasterized(False)
        axes.set(ylabel="batch", yscale="log")
        plain_log_ticks(axes.yaxis)
        heights = {(batch, rate): batch for batch, rate in statuses}
    for status, marker in zip(sorted(set(statuses.values())), "x+1234", strict=False):
        places = [place for place in statuses if statuses[place] == status]
        axes.plot([rate for _, rate in places], [heights[each] for each in places], marker, color="grey", label=status)
    axes.set(xlabel="lr", xscale="log")
    plain_log_ticks(axes.xaxis)
    legend(axes, 4)


def _draw_learning_curves(findings: Findings, axes: Any) -> str | None:
    """Draws the score over time. The thick line is the recommendation, or the training that it is derived from."""
    if not findings.choice:
        return None
    recommended = findings.trained(findings.choice.recommended.record)
    trained = [each for each in findings.configurations if each.records and not each.typical.sources]
    chosen = next((each for each in trained if recommended in each.records), findings.choice.recommended.configuration)
    trained.sort(key=lambda each: (each is not chosen, -each.training.quality))
    for configuration, colour in zip(trained, COLOURS, strict=False):
        for index, record in enumerate(configuration.records[:MAX_SERIES]):
            progress = [record.samples_by(each.step) / (record.epoch_samples or 1) for each in record.evaluations]
            scores = [each.metrics.get(chosen.training.metric) for each in record.evaluations]
            label = None if index else findings.row(configuration).name
            axes.plot(progress, scores, ".-", color=colour, label=label, lw=2.2 if configuration is chosen else 1.1)
    if findings.info.target is not None:
        axes.axhline(findings.info.target, color="grey", linestyle="--", label="target")
    unit = "epochs" if chosen.typical.epoch_samples else "samples"
    axes.set(xlabel=unit, ylabel=chosen.training.metric, xlim=(0, None))
    legend(axes)
    best = f"The best {MAX_SERIES} of {len(trained)} configurations" if len(trained) > MAX_SERIES else None
    return f"{best or 'Each configuration'} that trained to the end, with a line for each seed."


def _draw_step_parts(findings: Findings, axes: Any) -> str | None:
    """Draws a bar for each timing, stacked from the parts of its step."""
    points: list[ScalingPoint] = []
    for _, curve in _named_curves(findings, compared=False):
        if not points or len(points) + len(curve) <= 2 * MAX_SERIES:
            points += [point for point in curve if point.step_ms]
    if not points:
        return None
    rows, left = range(len(points)), np.zeros(len(points))
    for part, colour in zip(STEP_PARTS, _PART_COLOURS, strict=True):
        if not any(part in point.step_ms for point in points):
            continue
        widths = [point.step_ms.get(part, 0) for point in points]
        axes.barh(rows, widths, 0.6, left, color=colour, label=part)
        left = left + widths
    names = [f"devices={point.devices} {curve_name(point.settings, findings.info)}" for point in points]
    labels = [wrapped(name, 44) for name in names]
    lines = max(label.count("\n") + 1 for label in labels)
    axes.figure.set_figheight(max(3.2, len(points) * (0.08 + 0.15 * lines) / 0.77))
    axes.set_yticks(rows, labels, size=8)
    axes.set(xlabel="ms a step", ylim=(len(points) - 0.3, -0.7), position=(0.35, 0.11, 0.55, 0.77))
    axes.grid(False, axis="y")
    legend(axes, 3)
    timed = sum(bool(point.step_ms) for curve in findings.curves for point in curve)
    some = f" These are {len(points)} of the {timed} pooled timings." if len(points) < timed else ""
    return f"Times are of the busiest rank. Allreduce time that overlaps with the backward pass is not shown.{some}"


def _draw_time_against_cost(findings: Findings, axes: Any) -> str | None:
    """Draws the time and the cost to the target, or of a fixed amount of data if no trial reached a target."""
    series: dict[str, list[tuple[int, float, str]]] = defaultdict(list)  # the devices, the seconds and a remark
    reached, price = [each for each in findings.ranked if each.seconds], findings.info.price
    for each in sorted(reached, key=lambda each: (-each.success_rate, each.seconds)):
        point = each.settings.devices, each.seconds or 0, " derived" if each.typical.sources else ""
        series[findings.row(each).name.partition(" ")[2] or "the script"].append(point)  # the name without the devices
    until = "to the target" if reached else "an epoch"
    for name, curve in () if reached else _named_curves(findings, compared=False):
        samples = curve[0].epoch_samples
        until = until if samples else "a million samples"
        series[name] += [(point.devices, (samples or 1e6) / point.samples_per_sec, "") for point in curve]
    if sum(map(len, series.values())) < 2 or findings.info.auto:  # which has the frontier in its place
        return None
    for (name, points), colour in zip(series.items(), COLOURS, strict=False):
        points.sort(key=lambda point: point[0])
        places = [(time, dollars(time * count, price) if price else time * count) for count, time, _ in points]
        axes.plot(*zip(*places, strict=True), "o-", color=colour, label=name, lw=1)
        for (count, _, remark), place in zip(points, places, strict=True):
            axes.annotate(f"{count}{remark}", place, (5, 4), textcoords="offset points", color=colour, fontsize=8)
    axes.margins(0.12)
    axes.set(xlabel=f"seconds {until}", ylabel=f"{'dollars' if price else 'device-seconds'} {until}")
    legend(axes)
    return "From pooled timings. Lower and further left is better. The numbers are device counts."


_CHARTS: dict[str, tuple[str, Callable[[Findings, Any], str | None]]] = {
    "frontier": ("The frontier of time against cost", draw_frontier),
    "speedup": ("Speedup against ideal", functools.partial(_draw_scaling, efficiency=False)),
    "efficiency": ("Scaling efficiency", functools.partial(_draw_scaling, efficiency=True)),
    "accuracy": ("Score over batch and learning rate", _draw_scores),
    "learning": ("Learning curves", _draw_learning_curves),
    "step": ("The parts of a step", _draw_step_parts),
    "cost": ("Time against cost", _draw_time_against_cost),
}
