"""A sweep's plots, as SVG. Each is drawn only where the records have something for it."""

import io
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raydp.analysis.choice import twins
from raydp.analysis.findings import Findings
from raydp.analysis.scaling import ScalingPoint
from raydp.analysis.target import dollars
from raydp.core.events import STEP_PARTS
from raydp.report.answer import curve_name, group_name, scores

MAX_SERIES = 8
MAX_CELLS = 8  # a side; with more values the accuracy is a scatter
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c6d31", "#6a51a3"]
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # users' text stays text
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    svg: str


def charts(findings: Findings) -> list[Chart]:
    import matplotlib
    from matplotlib.figure import Figure

    drawn = []
    for name, (title, draw) in _CHARTS.items():
        # A salt of its own keeps each plot's ids apart in one page.
        with matplotlib.rc_context(_STYLE | {"svg.hashsalt": name}):  # type: ignore[arg-type]
            figure = Figure((5.4, 3.2))
            if caption := draw(findings, lambda figure=figure: figure.add_subplot()):  # type: ignore[misc]
                text = io.StringIO()
                figure.savefig(text, format="svg", bbox_inches="tight", metadata=dict.fromkeys(("Date", "Creator")))
                drawn.append(Chart(name=name, title=title, caption=caption, svg=text.getvalue()))
    return drawn


def _legend(axes: Any, columns: int = 2) -> None:
    handles, labels = axes.get_legend_handles_labels()
    longest = max(map(len, labels))
    axes.legend(
        handles,
        [label if len(label) <= 70 else f"{label[:69]}…" for label in labels],
        loc="upper center",
        bbox_to_anchor=(0.5, -0.18),
        ncols=columns if longest <= 36 else 1,
    )


def _shown_curves(findings: Findings, least: int) -> list[tuple[str, list[ScalingPoint]]]:
    """The recommended trial's first."""
    first = findings.curve_of(findings.recommended)
    shown = []
    for curve in sorted(findings.curves, key=lambda curve: curve is not first):
        points = list({point.devices: point for point in reversed(curve) if point.scaling or least == 1}.values())[::-1]
        if len(points) >= least:
            marks = {mark for point in points for mark in point.marks}
            name = curve_name(points[0], findings.info)
            shown.append((name + (f" ({', '.join(sorted(marks))})" if marks else ""), points))
    return shown[:MAX_SERIES]


def _over_devices(findings: Findings, new_axes: Callable[[], Any], efficiency: bool) -> str | None:
    if not (curves := _shown_curves(findings, least=2)):
        return None
    axes, fewest, highest = new_axes(), min(points[0].devices for _, points in curves), 0.0
    for (name, points), colour in zip(curves, _COLOURS, strict=False):
        if points[0].devices > fewest:
            if not efficiency:  # its ideal is another line
                continue
            name += f", against {points[0].devices} devices"
        scalings = [point.scaling for point in points if point.scaling]
        counts = [point.devices for point in points]
        scales = [1 if efficiency else count / counts[0] for count in counts]
        values = [each.efficiency * scale for each, scale in zip(scalings, scales, strict=True)]
        axes.plot(counts, values, "o-", color=colour, label=name)
        highest = max(highest, *values)
        for count, each, scale in zip(counts, scalings, scales, strict=True):
            if each.interval:
                axes.plot([count] * 2, [end * scale for end in each.interval], "_-", color=colour, alpha=0.5, ms=9)
    counts = sorted({point.devices for _, points in curves for point in points})
    ideal = [1 if efficiency else count / counts[0] for count in counts]
    axes.plot(counts, ideal, "--", color="grey", label="ideal", zorder=1)
    axes.set(xlabel="devices", ylabel="efficiency" if efficiency else "speedup", xticks=counts)
    axes.set_ylim(0, min(axes.get_ylim()[1], max(1.5 * ideal[-1], 1.1 * highest)))
    if counts[-1] > 8 * counts[0]:
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, map(str, counts))
    _legend(axes)
    what = "Speedup over the ratio of device counts" if efficiency else "Throughput over that at the fewest devices"
    return f"{what}. Bars are 95% intervals."


def _accuracy(findings: Findings, new_axes: Callable[[], Any]) -> str | None:
    if not findings.choice:
        return None
    cells: dict[tuple[int, float], float] = {}
    for group in sorted(findings.choice.groups, key=lambda group: statistics.fmean(group.qualities)):
        cells[group.settings.global_batch, group.settings.lr] = statistics.fmean(scores(group))
    others = {
        place: record.status
        for record in findings.trials
        if (place := (record.trial.settings.global_batch, record.trial.settings.lr)) not in cells
    }
    batches, rates = (sorted(set(values)) for values in zip(*cells, *others, strict=True))
    if len(batches) * len(rates) < 2:
        return None
    axes, best = new_axes(), findings.choice.most_accurate.group
    metric, colours = (
        str(best.typical.deciding_metric),
        "viridis" if best.qualities[0] == scores(best)[0] else "viridis_r",
    )
    if findings.info.objective or max(len(batches), len(rates)) > MAX_CELLS:
        _scatter(axes, cells, others, metric, colours)
    else:
        grid = [[cells.get((batch, rate), float("nan")) for rate in rates] for batch in batches]
        mesh = axes.pcolormesh(grid, cmap=colours, edgecolors="white")
        for (row, batch), (column, rate) in itertools.product(enumerate(batches), enumerate(rates)):
            value = cells.get((batch, rate))
            light = value is None or mesh.to_rgba(value)[1] > 0.6
            text = others.get((batch, rate), "") if value is None else f"{value:.4g}"
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color="black" if light else "white")
        axes.set_xticks([index + 0.5 for index in range(len(rates))], [f"{rate:g}" for rate in rates])
        axes.set_yticks([index + 0.5 for index in range(len(batches))], map(str, batches))
        axes.set(xlabel="lr", ylabel="batch")
        axes.grid(False)
    return f"The final {metric}: the mean over seeds, at the best of the other settings."


def _scatter(
    axes: Any, cells: dict[tuple[int, float], float], others: dict[tuple[int, float], Any], metric: str, colours: str
) -> None:
    batches, rates = zip(*cells, strict=True)
    if len({batch for batch, _ in (*cells, *others)}) == 1:
        axes.scatter(rates, list(cells.values()), color=_COLOURS[0], label="finished")
        axes.set(ylabel=metric)
        heights = dict.fromkeys(others, axes.get_ylim()[0])
    else:
        dots = axes.scatter(rates, batches, c=list(cells.values()), cmap=colours, s=60, label="finished")
        axes.figure.colorbar(dots, label=metric).solids.set_rasterized(False)
        _log_scale(axes, "y")
        axes.set(ylabel="batch")
        heights = {place: place[0] for place in others}
    for status, marker in zip(sorted(set(others.values())), "x+1234", strict=False):
        places = [place for place in others if others[place] == status]
        axes.plot([rate for _, rate in places], [heights[each] for each in places], marker, color="grey", label=status)
    _log_scale(axes, "x")
    axes.set(xlabel="lr")
    _legend(axes, 4)


def _log_scale(axes: Any, side: str) -> None:
    """With plain numbers, as matplotlib's own are formulas."""
    from matplotlib.ticker import LogLocator, NullFormatter

    axes.set(**{f"{side}scale": "log"})
    axis = getattr(axes, f"{side}axis")
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _learning(findings: Findings, new_axes: Callable[[], Any]) -> str | None:
    if not findings.choice:
        return None
    chosen = findings.choice.recommended.group
    chosen = min(
        twins(chosen, findings.choice.groups), key=lambda each: (bool(each.typical.sources), each is not chosen)
    )
    groups = sorted(findings.choice.groups, key=lambda group: (group is not chosen, -statistics.fmean(group.qualities)))
    trained = [group for group in groups if not group.typical.sources]
    axes, metric = new_axes(), str(chosen.typical.deciding_metric)
    for group, colour in zip(trained, _COLOURS, strict=False):
        for record in group.records[:MAX_SERIES]:
            points = [
                (record.samples_by(each.step) / (record.epoch_samples or 1), each.metrics.get(metric))
                for each in record.evaluations
            ]
            label = group_name(group, findings.info) if record is group.records[0] else None
            axes.plot(*zip(*points, strict=True), ".-", color=colour, label=label, lw=2.2 if group is chosen else 1.1)
    if findings.info.target is not None:
        axes.axhline(findings.info.target, color="grey", linestyle="--", label="target")
    axes.set(xlabel="epochs" if chosen.typical.epoch_samples else "samples", ylabel=metric, xlim=(0, None))
    _legend(axes)
    some = (
        f"The best {MAX_SERIES} of {len(trained)} configurations" if len(trained) > MAX_SERIES else "Each configuration"
    )
    return f"{some} that trained to the end, with a line for each seed."


def _parts(findings: Findings, new_axes: Callable[[], Any]) -> str | None:
    bars = [(name, point) for name, points in _shown_curves(findings, least=1) for point in points if point.step_ms]
    if not (bars := bars[: 2 * MAX_SERIES]):
        return None
    axes, left = new_axes(), [0.0] * len(bars)
    steps = [point.step_ms for _, point in bars]
    for part, colour in zip(
        STEP_PARTS, ("#e69f00", "#56b4e9", "#cc79a7", "#0072b2", "#d55e00", "#009e73"), strict=True
    ):
        widths = [step[part] for step in steps]
        axes.barh(range(len(bars)), widths, 0.6, left, color=colour, label=part)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    names = [f"devices={point.devices} {curve_name(point, findings.info)}"[:40] for _, point in bars]
    axes.set_yticks(range(len(bars)), names)
    axes.set_position((0.35, 0.11, 0.55, 0.77))
    axes.set(xlabel="ms a step", ylim=(len(bars) - 0.3, -0.7))
    axes.grid(False, axis="y")
    _legend(axes, 3)
    return "On the busiest rank. The allreduce is the part that backward does not hide."


def _time_against_cost(findings: Findings, new_axes: Callable[[], Any]) -> str | None:
    info, choice = findings.info, findings.choice
    series: dict[str, list[tuple[float, int, bool]]] = defaultdict(list)  # seconds, devices, and if derived
    to_target = bool(choice and choice.fastest)
    for group in sorted(choice.groups, key=lambda each: min(each.seconds, default=0)) if choice and to_target else ():
        if group.seconds:
            name = group_name(group, info).partition(" ")[2]
            series[name].append((statistics.fmean(group.seconds), group.settings.devices, bool(group.typical.sources)))
    until = "to the target" if to_target else "an epoch"
    for name, points in () if to_target else _shown_curves(findings, least=1):
        samples = points[0].measured[0].epoch_samples
        until = until if samples else "a million samples"
        series[name] += [((samples or 1e6) / point.samples_per_sec, point.devices, False) for point in points]
    if sum(map(len, series.values())) < 2:
        return None
    axes = new_axes()
    for (name, own), colour in zip(series.items(), _COLOURS, strict=False):
        own = sorted(own, key=lambda each: each[1])
        costs = [dollars(time * count, info.price) if info.price else time * count for time, count, _ in own]
        axes.plot([time for time, *_ in own], costs, "o-", color=colour, label=name, lw=1)
        for (time, count, derived), cost in zip(own, costs, strict=True):
            text = f"{count}{' derived' * derived}"
            axes.annotate(text, (time, cost), (5, 4), textcoords="offset points", color=colour, fontsize=8)
    axes.margins(0.12)
    axes.set(xlabel=f"seconds {until}", ylabel=f"{'dollars' if info.price else 'device-seconds'} {until}")
    _legend(axes)
    return "Lower and further left is better. The numbers are device counts."


_CHARTS: dict[str, tuple[str, Callable[[Findings, Callable[[], Any]], str | None]]] = {
    "speedup": ("Speedup against ideal", lambda findings, axes: _over_devices(findings, axes, efficiency=False)),
    "efficiency": ("Scaling efficiency", lambda findings, axes: _over_devices(findings, axes, efficiency=True)),
    "accuracy": ("Accuracy over batch and learning rate", _accuracy),
    "learning": ("Learning curves", _learning),
    "step": ("The parts of a step", _parts),
    "cost": ("Time against cost", _time_against_cost),
}
