"""The colours, the legend and the tick labels that the report's plots share."""

import textwrap
from typing import Any

from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from raydp.core.settings import number_text

COLOURS = ["#1f83c4", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#a6803a", "#8f7bd0"]
INK, PAPER = "#010203", "#fffffe"  # as in charts.mplstyle; the page replaces them with the colours of its theme


def legend(axes: Any, columns: int = 2) -> None:
    """Puts the legend below the plot, in a single column if its labels are long."""
    handles, labels = axes.get_legend_handles_labels()
    columns = columns if max(map(len, labels)) <= 30 else 1
    below = -0.45 / (axes.figure.get_figheight() * axes.get_position().height)  # in inches, whatever the plot's height
    lines = [wrapped(label, 74) for label in labels]
    axes.legend(handles, lines, loc="upper center", bbox_to_anchor=(0.5, below), ncols=columns)


def wrapped(label: str, width: int) -> str:
    """Returns a label on as many lines as it needs. Cutting it short could make two labels the same."""
    return textwrap.fill(label, width, break_long_words=False, break_on_hyphens=False)


def plain_log_ticks(axis: Any) -> None:
    """Labels a logarithmic axis with plain numbers. Matplotlib's own labels are formulas, which are turned off here."""
    low, high = axis.get_view_interval()
    steps = (1, 2, 5) if high < 300 * low else (1,)
    axis.set_major_locator(LogLocator(subs=steps) if high > 6 * low else MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(lambda value, _: number_text(float(f"{value:g}")).removesuffix(".0"))
    axis.set_minor_formatter(NullFormatter())
