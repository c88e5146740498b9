"""`raydp predict` on published throughputs: the largest count of each series is hidden, and predicted from the rest."""

import itertools
import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measuring import row
from raydp.analysis.trend import Constants, Scaling, Trend

CHOICES = {"drift": (0, 0.01, 0.02, 0.03, 0.04), "carried": (0, 0.05, 0.15, 0.3), "speeding_up": (1, 1.1, 1.25, 1.5, 2)}
WIDTHS = np.arange(0.01, 0.2, 0.005)


@dataclass(frozen=True, kw_only=True)
class Case:
    group: str
    mode: Scaling
    per_node: int
    seen: dict[int, float]
    devices: int
    measured: float

    def error(self, constants: Constants, knows_batches: bool = False) -> float:
        trend = Trend(self.seen, self.per_node, constants, self.mode if knows_batches else None)
        return abs(trend.throughput(self.devices)[1] / self.measured - 1)

    def is_covered(self, constants: Constants) -> bool:
        low, _, high = Trend(self.seen, self.per_node, constants).throughput(self.devices)
        return low <= self.measured <= high

    @property
    def error_of_a_line(self) -> float:
        return abs(self.seen[max(self.seen)] * self.devices / max(self.seen) / self.measured - 1)


def cases(published: Path, most_seen: Callable[[int, int], int]) -> Iterator[Case]:
    """`most_seen` gives the most devices to show, from a series' largest count and the size of its nodes."""
    for series in json.loads((published / "scaling.json").read_text()):
        rates = {point["devices"]: point["samples_per_sec"] for point in series["points"]}
        largest, per_node = max(rates), series["devices_per_node"]
        seen = {count: rate for count, rate in rates.items() if count <= most_seen(largest, per_node)}
        if len(seen) > 1 and largest not in seen:
            facts = {"group": series["group"], "mode": series["mode"], "per_node": per_node}
            yield Case(seen=seen, devices=largest, measured=rates[largest], **facts)


def fitted(training: list[Case]) -> Constants:
    """Returns the constants with the least error, and the narrowest ranges that cover nine cases in ten.

    It sums the roots of the errors, so that a few erratic series do not decide.
    """
    options = (dict(zip(CHOICES, values, strict=True)) for values in itertools.product(*CHOICES.values()))
    best = min(options, key=lambda each: sum(case.error(Constants(**each)) ** 0.5 for case in training))
    widening = (Constants(**best, width=round(float(width), 3)) for width in WIDTHS)
    return next(each for each in widening if statistics.fmean(case.is_covered(each) for case in training) >= 0.9)


def main(published: Path) -> None:
    """Every case is predicted with constants that were fitted without any series of its own source."""
    all_but_one = list(cases(published, lambda largest, _: largest - 1))
    groups = {case.group for case in all_but_one}
    without = {group: fitted([case for case in all_but_one if case.group != group]) for group in groups}
    shown = {
        "all but the largest count": all_but_one,
        "two nodes": list(cases(published, lambda _, per_node: 2 * per_node)),
        "one node": list(cases(published, lambda _, per_node: per_node)),
    }
    for (name, every), mode in itertools.product(shown.items(), ("weak", "strong", "both")):
        chosen = [case for case in every if mode in (case.mode, "both")]
        errors = [case.error(without[case.group]) for case in chosen]
        line = statistics.median(case.error_of_a_line for case in chosen)
        covered = statistics.fmean(case.is_covered(without[case.group]) for case in chosen)
        informed = statistics.median(case.error(without[case.group], knows_batches=True) for case in chosen)
        figures = (line, statistics.median(errors), np.quantile(errors, 0.9), covered, informed)
        row(name, mode, len(chosen), *(f"{figure:.1%}" for figure in figures))
    print(f"\nFitted to all sources: {fitted(all_but_one)}\nraydp has: {Constants()}")
