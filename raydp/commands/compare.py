"""`raydp compare`: finds the two sides, and compares what both have. Files need no Ray, torch or store."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raydp.analysis.bandwidth import by_size, crossover
from raydp.analysis.comparison import (
    LossComparison,
    SpeedComparison,
    compare_losses,
    compare_speeds,
    relative_differences,
)
from raydp.analysis.pairing import differences, grouped, lined_up, speed_settings, varied_settings
from raydp.commands.import_logs import read_runs
from raydp.core.comparable import ComparableRun
from raydp.core.errors import InputError
from raydp.core.formats import pick
from raydp.report.plots import plot_curves, plot_losses
from raydp.report.table import in_bytes, markdown_table, markdown_text, significant, table

_WORST_FIRST = ("differ", "slower", "inconclusive", "same", "match", "faster")
_LOSS_KEYS = "verdict steps max_rel_diff max_step median_rel_diff drift first_step_over"
_SPEED_KEYS = "verdict ratio interval repeats moved"
Rows = list[dict[str, str]]


@dataclass(frozen=True)
class LossPair:
    label: str
    one: ComparableRun
    other: ComparableRun
    result: LossComparison


@dataclass(frozen=True)
class Comparison:
    sides: list[list[ComparableRun]]
    losses: list[LossPair]
    speeds: dict[str, SpeedComparison]
    differences: dict[str, tuple[str, str]]
    unpaired: int

    @property
    def runs(self) -> list[ComparableRun]:
        return [run for side in self.sides for run in side]

    @property
    def curves(self) -> list[ComparableRun]:
        return self.runs if all(run.rows for run in self.runs) else []

    @property
    def worst_loss(self) -> LossPair | None:
        return min(
            self.losses,
            key=lambda pair: (_WORST_FIRST.index(pair.result.verdict), -pair.result.max_rel_diff),
            default=None,
        )

    @property
    def worst_speed(self) -> SpeedComparison | None:
        return min(
            self.speeds.values(), key=lambda each: (_WORST_FIRST.index(each.verdict), each.ratio or 0), default=None
        )

    @property
    def passed(self) -> bool:
        verdicts = {pair.result.verdict for pair in self.losses} | {speed.verdict for speed in self.speeds.values()}
        return not verdicts & {"differ", "slower"} and not any(run.failure for run in self.runs)

    def as_json(self) -> dict[str, Any]:
        """With several trials on a side, `loss` and `speed` are those of the pair that did worst."""
        curves = [
            {
                "name": run.name,
                "ranks": run.ranks,
                **run.metrics,
                "time_us": {size: row.out_of_place.time_us for size, row in by_size(run.rows).items()},
            }
            for run in self.curves
        ]
        return {
            "loss": pick(self.worst_loss.result, _LOSS_KEYS) if self.worst_loss else None,
            "speed": pick(self.worst_speed, _SPEED_KEYS) if self.worst_speed else None,
            "allreduce": {"curves": curves, "crossover_bytes": self._crossover()} if curves else None,
            "differences": self.differences,
            "notes": list(self._notes()),
        }

    def lines(self, markdown: bool = False) -> list[str]:
        lines: list[str] = []
        for block in self._blocks():
            if isinstance(block, str):
                lines += [f"- {markdown_text(block)}" if markdown else block]
            elif block:
                lines += ["", *(markdown_table(block) if markdown else table(block, left=["differs", "A", "B"])), ""]
        return lines

    def plot(self, path: Path) -> None:
        if self.curves:
            plot_curves(self.curves, path)
        elif pair := self.worst_loss:
            losses = {f"A: {pair.one.name}": pair.one.losses, f"B: {pair.other.name}": pair.other.losses}
            steps = range(pair.result.span[0], pair.result.span[1] + 1)
            plot_losses(
                losses, relative_differences(pair.one.losses, pair.other.losses, steps), pair.result.tolerance, path
            )
        else:
            raise InputError("--plot: there are neither losses nor allreduce curves to draw.")

    def _letters(self) -> list[str]:
        return [chr(ord("A") + index) if index < 26 else str(index + 1) for index in range(len(self.sides))]

    def _blocks(self) -> Iterator[str | Rows]:
        for entry, side in zip(self._letters(), self.sides, strict=True):
            yield f"{entry}: {side[0].name}" + (f", and {len(side) - 1} more" if len(side) > 1 else "")
        worst = self.worst_loss
        for pair in (pair for pair in self.losses if pair is worst or pair.result.verdict == "differ"):
            among = f", the worst of {len(self.losses)} pairs" if pair is worst and len(self.losses) > 1 else ""
            yield f"Loss{f' ({pair.label}{among})' if pair.label else among}: {_loss_in_words(pair.result)}"
        for label, speed in self.speeds.items():
            yield f"Speed{f' ({label})' if label else ''}: {_speed_in_words(speed)}"
        if self.curves:
            yield from self._curve_blocks()
        yield [
            {"differs": name, "A": one, "B": other}
            for name, (one, other) in self.differences.items()
            if len(self.sides) == 2
        ]
        yield from self._notes()

    def _curve_blocks(self) -> Iterator[str | Rows]:
        curves = dict(zip(self._letters(), self.curves, strict=True))
        rows: dict[int, dict[str, str]] = {}
        blank = {f"{entry} {unit}": "" for entry in curves for unit in ("µs", "GB/s")}
        for entry, run in curves.items():
            for size, row in by_size(run.rows).items():
                cells = rows.setdefault(size, {"size": in_bytes(size)} | blank)
                cells[f"{entry} µs"] = f"{row.out_of_place.time_us:,.{1 if row.out_of_place.time_us >= 100 else 2}f}"
                cells[f"{entry} GB/s"] = f"{row.out_of_place.busbw:.4g}" if "peak_busbw" in run.metrics else ""
        yield [rows[size] for size in sorted(rows)]
        for entry, run in curves.items():
            latency, peak = run.metrics.get("latency_us"), run.metrics.get("peak_busbw")
            facts = [f"latency {significant(latency, 4)} µs" if latency else "no small sizes, so no latency"]
            facts += [f"peak bus bandwidth {peak:.5g} GB/s" if peak is not None else "no large sizes, so no bandwidth"]
            yield f"{entry}: {'; '.join(facts)}."
        if len(curves) == 2 and (crossing := self._crossover()):
            first, second = (by_size(run.rows)[crossing].out_of_place.time_us for run in self.curves)
            yield f"They cross at {in_bytes(crossing)}: from there on, {'A' if first < second else 'B'} is faster."
        elif len(curves) == 2:
            yield "They do not cross at the sizes that both have."

    def _crossover(self) -> int | None:
        return crossover(self.curves[0].rows, self.curves[1].rows) if len(self.curves) == 2 else None

    def _notes(self) -> Iterator[str]:
        if any(speed.ratio and 1 in speed.repeats for speed in self.speeds.values()):
            yield "With one run on a side, the interval cannot see the noise between runs. Give repeats: A1,A2 B1,B2."
        if self.unpaired:
            yield f"{self.unpaired} trials have no partner with the same settings."
        for entry, side in zip(self._letters(), self.sides, strict=True):
            if caveats := sorted({caveat for run in side for caveat in run.caveats} & {"simulated", "contended"}):
                yield f"{entry}'s timing is {' and '.join(caveats)}."
            yield from (f"{entry} FAILED ({run.name}): {run.failure}" for run in side if run.failure)
            yield from dict.fromkeys(f"{entry}: {note}" for run in side for note in run.notes if "--ranks" not in note)
        if any(run.kind == "torch_xla" for run in self.runs) and "ranks" in self.differences:
            yield "Throughput counts the devices that print in each log. If others took part, import it with --ranks."


def load_sides(references: Sequence[str], pattern: str | None) -> list[list[ComparableRun]]:
    """A reference is a file, a run, a sweep, or several of those joined by commas, which are repeats."""
    sides = []
    for reference in references:
        parts = [reference] if os.path.exists(reference) else reference.split(",")
        if len(set(parts)) < len(parts):
            raise InputError(f"{reference} names a run twice, which is no repeat.")
        loaded = {part: load_runs(part, pattern) for part in parts}
        for part, runs in loaded.items():
            if len(references) > 1 and len(runs) > 1 and os.path.exists(part) and not all(run.rows for run in runs):
                raise InputError(
                    f"{part} holds {len(runs)} runs. Choose with {part}#1, or list repeats: {part}#1,{part}#2."
                )
        sides.append([run for runs in loaded.values() for run in runs])
    runs = [run for side in sides for run in side]
    if all(run.rows for run in runs) or (len(sides) == 1 and len(runs) == 2):
        sides = [[run] for run in runs]
    if len(sides) == 1 or (len(sides) > 2 and not all(run.rows for run in runs)):
        found = f"{references[0]} holds {len(runs)}" if len(references) == 1 else f"{len(sides)} were given"
        raise InputError(f"compare needs two runs, or any number of allreduce curves, and {found}.")
    return sides


def load_runs(reference: str, pattern: str | None) -> list[ComparableRun]:
    name, _, number = reference.rpartition("#")
    if not os.path.exists(reference) and number.isdecimal() and os.path.exists(name):
        runs = load_runs(name, pattern)
        if not 1 <= int(number) <= len(runs):
            raise InputError(f"{reference}: {name} holds {len(runs)} runs, counted from 1.")
        return [runs[int(number) - 1]]
    if os.path.exists(reference):
        return read_runs(Path(reference), pattern)
    if not re.fullmatch(r"[0-9a-f]{32}", reference):
        raise InputError(f"{reference} is neither a file nor the id of a run or a sweep.")
    from raydp.tracking.comparable_runs import load_runs_by_id
    from raydp.tracking.store import Store

    return load_runs_by_id(Store(must_exist=True), reference)


def compare(sides: list[list[ComparableRun]], tolerance: float, threshold: float, steps: range) -> Comparison:
    ones, others, *_ = sides
    runs = [run for side in sides for run in side]
    if all(run.rows for run in runs):
        if len(operations := {run.operation for run in runs} - {None}) > 1:
            raise InputError(
                f"These are curves of different collectives: {' and '.join(sorted(map(str, operations)))}."
            )
        return Comparison(sides=sides, losses=[], speeds={}, differences=differences(ones, others), unpaired=0)
    varied = varied_settings(ones, others)
    pairs, unpaired = grouped(ones, others, varied)
    losses = []
    for pair in pairs:
        for one, other in itertools.zip_longest(pair.ones, pair.others):
            one, other = lined_up(one or pair.ones[0], other or pair.others[0])
            if one.losses and other.losses:
                losses.append(
                    LossPair(
                        label=pair.label,
                        one=one,
                        other=other,
                        result=compare_losses(one.losses, other.losses, tolerance, steps),
                    )
                )
    first, second = ([run for run in side if run.rates] for side in (ones, others))
    speeds = {}
    if first and second:
        for group in grouped(first, second, speed_settings(varied))[0]:
            speeds[group.label] = compare_speeds(group.ones, group.others, threshold)
    if not losses and not speeds and not any(run.failure for run in runs):
        if not pairs:
            raise InputError(f"No trial of A has the same {', '.join(varied)} as a trial of B.")
        raise InputError(
            "A and B have nothing in common to compare: neither losses, nor rates, nor an allreduce curve."
        )
    return Comparison(
        sides=sides, losses=losses, speeds=speeds, differences=differences(ones, others), unpaired=unpaired
    )


def _loss_in_words(loss: LossComparison) -> str:
    text = (
        f"{loss.verdict}. Over {loss.steps:,} steps the relative difference peaks at {loss.max_rel_diff:.2e}, at step "
        f"{loss.max_step:,}; the median is {loss.median_rel_diff:.2e}, and the drift {loss.drift:+.1e}."
    )
    if max(loss.last_steps) > 1.1 * min(loss.last_steps):
        text += " A ends at step {:,}, and B at {:,}.".format(*loss.last_steps)
    if loss.not_finite:
        return f"{text} {loss.not_finite:,} losses are not finite."
    if loss.first_step_over is not None:
        return f"{text} It first passes {loss.tolerance:g} at step {loss.first_step_over:,}."
    return text + (" The loss has hardly moved, so agreeing proves nothing." if loss.verdict == "inconclusive" else "")


def _speed_in_words(speed: SpeedComparison) -> str:
    words = [f"{speed.verdict}: {speed.reason}." if speed.reason else f"{speed.verdict}."]
    if speed.ratio and speed.rates:
        interval = " ({:.3f}–{:.3f})".format(*speed.interval) if speed.interval else ""
        rates = " against ".join(significant(rate, 4) for rate in reversed(speed.rates))
        words.append(
            f"B's throughput is {speed.ratio:.3f}{interval} of A's: {rates}. Threshold: {speed.threshold:.1%}."
        )
    if warmups := [
        f"{side} at step {step:,}" for side, step in zip("AB", speed.warmup_steps, strict=True) if step is not None
    ]:
        words.append(f"Warm-up is left out: it ends for {' and for '.join(warmups)}.")
    if speed.moved:
        words.append("The part that moved most is {}, from {:.4g} to {:.4g} ms.".format(*speed.moved))
    return " ".join(words)
