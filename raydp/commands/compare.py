"""Runs `raydp compare`, which compares whatever two sides both have. Comparing files needs no Ray, torch or store."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raydp.analysis.bandwidth import by_size, crossover
from raydp.analysis.comparison import (
    ALL_STEPS,
    LossComparison,
    NoCommonStep,
    SpeedComparison,
    compare_losses,
    compare_speeds,
)
from raydp.analysis.pairing import Runs, align_steps, differences, pair_by, varied_settings
from raydp.core.comparable import PER_DEVICE, RATE_METRICS, ComparableRun
from raydp.core.errors import InputError
from raydp.core.formats import pick
from raydp.core.identity import CANNOT_AFFECT_SPEED
from raydp.report.plots import plot_curves, plot_losses
from raydp.report.table import Rows, in_bytes, markdown_table, markdown_text, significant, table

_WORST_FIRST = ("differ", "slower", "inconclusive", "same", "match", "faster")
_LOSS_KEYS = "verdict steps max_rel_diff max_step median_rel_diff drift first_step_over"
_SPEED_KEYS = "verdict ratio interval repeats moved rates unit reason"
_PER_DEVICE_NOTE = "These are the speeds of one device. For those of all, import the logs with --ranks."
_UNIT_NOTES = {
    "steps/s": "Steps per second compare the throughput only if A and B have the same global batch.",
    **{unit: _PER_DEVICE_NOTE for unit in RATE_METRICS if unit.endswith(PER_DEVICE)},
}


@dataclass(frozen=True, kw_only=True)
class LossPair:
    """Holds one run of each side, and how their losses compare. `label` has the settings that paired them."""

    label: str
    one: ComparableRun
    other: ComparableRun
    result: LossComparison


class Comparison:
    """Sums up how the sides compare, as JSON, as text and as a plot. The sides are called A, B and so on."""

    def __init__(
        self,
        sides: Sequence[Runs],
        *,
        losses: list[LossPair],
        speeds: dict[str, SpeedComparison],
        unpaired: int,
        gaps: Sequence[str] = (),
    ) -> None:
        self.sides = {chr(ord("A") + index) if index < 26 else str(index + 1): side for index, side in enumerate(sides)}
        self.losses, self.speeds, self.unpaired = losses, speeds, unpaired
        self.gaps = gaps  # sentences on what could not be compared
        self.differences = differences(sides[0], sides[1])
        self.runs = [run for side in sides for run in side]
        self.curves = self.runs if all(run.rows for run in self.runs) else []
        self.crossover = crossover(*self.curves) if len(self.curves) == 2 else None
        self.worst_loss = min(
            losses, key=lambda pair: (_WORST_FIRST.index(pair.result.verdict), -pair.result.max_rel_diff), default=None
        )
        self.worst_speed = min(
            speeds.values(), key=lambda speed: (_WORST_FIRST.index(speed.verdict), speed.ratio or 0), default=None
        )
        verdicts = {pair.result.verdict for pair in losses} | {speed.verdict for speed in speeds.values()}
        self.passed = not verdicts & {"differ", "slower"} and not any(run.failure for run in self.runs)

    def as_json(self) -> dict[str, Any]:
        """Returns what `--json` prints. With several trials on a side, `loss` and `speed` are of the worst pair."""
        curves = []
        for run in self.curves:
            times = {size: timing.time_us for size, timing in by_size(run).items()}
            curves.append({"name": run.name, "ranks": run.ranks, **run.metrics, "time_us": times})
        return {
            "loss": pick(self.worst_loss.result, _LOSS_KEYS) if self.worst_loss else None,
            "speed": pick(self.worst_speed, _SPEED_KEYS) if self.worst_speed else None,
            "allreduce": {"curves": curves, "crossover_bytes": self.crossover} if curves else None,
            "differences": self.differences,
            "notes": [*self.gaps, *self._notes()],
        }

    def lines(self, markdown: bool = False) -> list[str]:
        """Returns the comparison as lines of plain text, or of Markdown."""
        lines: list[str] = []
        for block in self._blocks():
            if isinstance(block, str):
                lines.append(f"- {markdown_text(block)}" if markdown else block)
            else:
                lines += ["", *(markdown_table(block) if markdown else table(block, left=["differs", "A", "B"])), ""]
        return lines

    def plot(self, path: Path) -> None:
        """Draws the allreduce curves, or else the losses of the worst pair, in the file at `path`."""
        if self.curves:
            plot_curves(self.curves, path)
        elif pair := self.worst_loss:
            losses = {f"A: {pair.one.name}": pair.one.losses, f"B: {pair.other.name}": pair.other.losses}
            plot_losses(losses, pair.result.differences, pair.result.tolerance, path, pair.one.axis)
        else:
            raise InputError("--plot: there are neither losses nor allreduce curves to draw.")

    def _blocks(self) -> Iterator[str | Rows]:
        """Yields the sentences and the tables of the output, in order."""
        for name, side in self.sides.items():
            yield f"{name}: {side[0].name}" + (f", and {len(side) - 1} more" if len(side) > 1 else "")
        worst = self.worst_loss
        for pair in (pair for pair in self.losses if pair is worst or pair.result.verdict == "differ"):
            among = f", the worst of {len(self.losses)} pairs" if pair is worst and len(self.losses) > 1 else ""
            yield f"Loss{f' ({pair.label}{among})' if pair.label else among}: {_describe_losses(pair)}"
        for label, speed in self.speeds.items():
            yield f"Speed{f' ({label})' if label else ''}: {_describe_speeds(speed)}"
        yield from self.gaps
        if self.curves:
            yield from self._curve_blocks()
        if self.differences and len(self.sides) == 2:
            yield [{"differs": name, "A": one, "B": other} for name, (one, other) in self.differences.items()]
        yield from self._notes()

    def _curve_blocks(self) -> Iterator[str | Rows]:
        """Yields a table of the curves' times and bandwidths, a sentence on each curve, and where two of them cross."""
        curves = dict(zip(self.sides, self.curves, strict=True))
        rows: dict[int, dict[str, str]] = {}
        blank = {f"{name} {unit}": "" for name in curves for unit in ("µs", "GB/s")}
        for name, run in curves.items():
            for size, timing in by_size(run).items():
                row = rows.setdefault(size, {"size": in_bytes(size)} | blank)
                row[f"{name} µs"] = f"{timing.time_us:,.{1 if timing.time_us >= 100 else 2}f}"
                row[f"{name} GB/s"] = f"{timing.busbw:.4g}" if "peak_busbw" in run.metrics else ""
        if rows:
            yield [rows[size] for size in sorted(rows)]
        for name, run in curves.items():
            latency, peak = run.metrics.get("latency_us"), run.metrics.get("peak_busbw")
            small = f"latency {significant(latency, 4)} µs" if latency else "no small sizes, so no latency"
            large = f"peak bus bandwidth {peak:.5g} GB/s" if peak is not None else "no large sizes, so no bandwidth"
            yield f"{name}: {small}; {large}."
        if self.crossover:
            a, b = (by_size(run)[self.crossover].time_us for run in self.curves)
            yield f"They cross at {in_bytes(self.crossover)}: from there on, {'A' if a < b else 'B'} is faster."
        elif len(curves) == 2:
            yield "They do not cross at the sizes that both have."

    def _notes(self) -> Iterator[str]:
        """Yields the failures of runs, and the reasons to read the verdicts with care."""
        if any(speed.interval and 1 in speed.repeats for speed in self.speeds.values()):
            yield "A or B has one run, so the interval leaves out the noise between runs. Give repeats: A1,A2 B1,B2."
        yield from (
            _UNIT_NOTES[unit] for unit in _UNIT_NOTES if any(each.unit == unit for each in self.speeds.values())
        )
        if self.speeds and len({run.rate_unit for run in self.runs if run.rates}) > 1:
            yield "To bring speeds to one unit, import the logs with --ranks, --batch-size or --speed-of."
        if self.unpaired:
            yield f"{self.unpaired} trials have no partner with the same settings."
        for name, side in self.sides.items():
            if caveats := sorted({caveat for run in side for caveat in run.caveats} & {"simulated", "contended"}):
                yield f"{name}'s timing is {' and '.join(caveats)}."
            yield from (f"{name} FAILED ({run.name}): {run.failure}" for run in side if run.failure)
            yield from dict.fromkeys(f"{name}: {note}" for run in side for note in run.notes if "--ranks" not in note)
        if any(run.kind == "torch_xla" for run in self.runs) and "ranks" in self.differences:
            yield "Throughput counts the devices that print in each log. If others took part, import it with --ranks."


def compare(sides: Sequence[Runs], tolerance: float, threshold: float, steps: range) -> Comparison:
    """Compares the sides' allreduce curves, or else the losses and the speeds of their runs with the same settings.

    Runs that differ only in settings that cannot affect the speed count as repeats of one timing.
    """
    ones, others, *_ = sides
    runs = [run for side in sides for run in side]
    if all(run.rows for run in runs):
        if len(operations := sorted({run.operation for run in runs if run.operation})) > 1:
            raise InputError(f"These are curves of different collectives: {' and '.join(operations)}.")
        return Comparison(sides, losses=[], speeds={}, unpaired=0)

    varied = varied_settings(ones, others)
    pairs = pair_by(varied, ones, others)
    timed = ([run for run in side if run.rates] for side in (ones, others))
    timings = pair_by([name for name in varied if name not in CANNOT_AFFECT_SPEED], *timed)
    speeds = {label: compare_speeds(first, second, threshold) for label, (first, second) in timings.items()}
    try:
        losses = list(_loss_pairs(pairs, tolerance, steps))
        gaps = _missing("Loss", "training loss", [any(run.losses for run in side) for side in (ones, others)])
    except NoCommonStep as error:
        if not speeds or steps != ALL_STEPS:
            raise
        losses, gaps = [], [f"Loss: no verdict. {error}"]
    gaps += _missing("Speed", "throughput or step time", [any(run.rates for run in side) for side in (ones, others)])
    if not losses and not speeds and not any(run.failure for run in runs):
        if not pairs:
            raise InputError(f"No trial of A has the same {', '.join(varied)} as a trial of B.")
        raise InputError(
            " ".join(["A and B have nothing in common to compare: no losses, rates or allreduce curve.", *gaps])
        )
    unpaired = len(ones) + len(others) - sum(len(first) + len(second) for first, second in pairs.values())
    return Comparison(sides, losses=losses, speeds=speeds, unpaired=unpaired, gaps=gaps)


def _loss_pairs(pairs: Mapping[str, tuple[Runs, Runs]], tolerance: float, steps: range) -> Iterator[LossPair]:
    """Yields how the losses compare in each pair of runs that both have some."""
    for label, (first, second) in pairs.items():
        for one, other in itertools.zip_longest(first, second):  # a run with no partner gets the other side's first
            one = one or first[0]
            other = align_steps(one, other or second[0])
            if one.losses and other.losses:
                if one.axis != other.axis:
                    raise NoCommonStep(f"A's losses are by {one.axis}, and B's by {other.axis}.")
                result = compare_losses(one.losses, other.losses, tolerance, steps)
                yield LossPair(label=label, one=one, other=other, result=result)


def _missing(title: str, figure: str, has_it: Sequence[bool]) -> list[str]:
    """Returns a sentence on why there is no verdict, if a side lacks the figure."""
    if all(has_it):
        return []
    lacks = "Neither side has a" if not any(has_it) else f"{'AB'[has_it.index(False)]} has no"
    return [f"{title}: no verdict. {lacks} {figure}."]


def _describe_losses(pair: LossPair) -> str:
    loss, last_steps = pair.result, (max(pair.one.losses), max(pair.other.losses))
    axis = pair.one.axis
    text = (
        f"{loss.verdict}. Over {loss.steps:,} {axis}s the relative difference peaks at {loss.max_rel_diff:.2e}, at "
        f"{axis} {loss.max_step:,}; the median is {loss.median_rel_diff:.2e}, and the drift {loss.drift:+.1e}."
    )
    if max(last_steps) > 1.1 * min(last_steps):
        text += " A ends at {} {:,}, and B at {:,}.".format(axis, *last_steps)
    if loss.not_finite:
        return f"{text} {loss.not_finite:,} losses are not finite."
    if loss.first_step_over is not None:
        return f"{text} It first passes {loss.tolerance:g} at {axis} {loss.first_step_over:,}."
    return text + (" The loss has hardly moved, so agreeing proves nothing." if loss.verdict == "inconclusive" else "")


def _describe_speeds(speed: SpeedComparison) -> str:
    text = f"{speed.verdict}: {speed.reason}." if speed.reason else f"{speed.verdict}."
    if speed.ratio and speed.rates:
        interval = " ({:.3f}–{:.3f})".format(*speed.interval) if speed.interval else ""
        rates = " against ".join(significant(rate, 4) for rate in reversed(speed.rates))
        text += f" B's throughput is {speed.ratio:.3f}{interval} of A's: {rates} {speed.unit}."
        text += f" Threshold: {speed.threshold:.1%}."
    first_steps = zip("AB", speed.warmup_steps, strict=True)
    if warmups := [f"{side} at step {step:,}" for side, step in first_steps if step is not None]:
        text += f" Warm-up is left out: it ends for {' and for '.join(warmups)}."
    if speed.moved:
        text += " The part that moved most is {}, from {:.4g} to {:.4g} ms.".format(*speed.moved)
    return text
