"""Draws the frontier of time against cost, for the report of `plan: auto`."""

from typing import Any

from raydp.analysis.findings import Findings
from raydp.analysis.frontier import Option
from raydp.analysis.target import dollars
from raydp.report.chart_parts import COLOURS, INK, PAPER, legend, plain_log_ticks
from raydp.report.on_plans import frontier_shown

FAR = 3  # an option or a limit that is this many times beyond the frontier is left out, as it would squeeze the rest


def draw_frontier(findings: Findings, axes: Any) -> str | None:
    """Draws measured options as filled dots and predicted ones as hollow dots, and returns the caption."""
    frontier, price, chosen = findings.frontier, findings.info.price, findings.recommended_option
    if not (findings.info.auto and (shown := frontier_shown(findings))):
        return None

    def cost(device_seconds: float) -> float:
        return dollars(device_seconds, price) if price else device_seconds

    def place(option: Option) -> tuple[float, float]:
        return option.seconds, cost(option.amount.device_seconds)

    def dots(options: list[Option], label: str, colour: str, filled: bool, size: float) -> None:
        if options:
            style = {"color": colour, "markerfacecolor": colour if filled else PAPER, "ms": size}
            axes.plot(*zip(*map(place, options), strict=True), "o", label=label, **style)

    points = frontier.points()
    slowest, dearest = (FAR * max(values) for values in zip(*map(place, shown), strict=True))
    others = (each for each in frontier.options if frontier.to_target and each not in (*points, chosen))
    near = [each for each in others if place(each)[0] < slowest and place(each)[1] < dearest]
    axes.plot(*zip(*map(place, points), strict=True), "-", color=COLOURS[0], lw=1)
    for option in shown:
        axes.plot(option.interval, [place(option)[1]] * 2, "|-", color=COLOURS[0], alpha=0.35, lw=1, ms=4)
        name = f"{option.devices} × {option.point.ran_with.local_batch}"
        axes.annotate(name, place(option), (-7, -13), textcoords="offset points", ha="right", color=INK, fontsize=8)
    for measured, name in ((True, "measured"), (False, "predicted")):
        dots([each for each in near if each.measured == measured], f"other, {name}", "grey", measured, 3.5)
        dots([each for each in {*points, *shown} if each.measured == measured], name, COLOURS[0], measured, 6)
    if chosen:
        axes.plot(*place(chosen), "o", color=COLOURS[5], markerfacecolor="none", ms=13, label="recommended")
    dashed = {"color": COLOURS[1], "linestyle": "--", "lw": 1}
    if frontier.limit.seconds < slowest:
        axes.axvline(frontier.limit.seconds, label="time allowed", **dashed)
    if cost(frontier.limit.device_seconds) < dearest:
        axes.axhline(cost(frontier.limit.device_seconds), label="cost allowed", **dashed | {"linestyle": ":"})
    until = "to the target" if frontier.to_target else "for the whole training"
    axes.set(xlabel=f"seconds {until}", ylabel="dollars" if price else "device-seconds", xscale="log", yscale="log")
    axes.margins(0.2)
    axes.autoscale_view()
    for axis in (axes.xaxis, axes.yaxis):
        plain_log_ticks(axis)
    legend(axes, 3)
    return "Lower and further left is better. A label is the devices × the batch on each. Bars are 95% ranges of time."
