"""Words the parts of an answer that only `plan: auto` has: its limits, the critical batch and the frontier."""

import math
import statistics
from collections.abc import Iterator

from raydp.analysis.choice import MIN_NOISE, Choice
from raydp.analysis.critical_batch import NOISE, BatchCurve, batch_curve
from raydp.analysis.findings import Findings
from raydp.analysis.frontier import Option
from raydp.analysis.target import dollars
from raydp.core.budget import Amount, AutoInfo, Limits
from raydp.core.identity import trial_name
from raydp.core.messages import counted
from raydp.core.records import SweepInfo
from raydp.report.figures import figure, share, time_text, with_spread
from raydp.report.sweep_tables import SweepTable
from raydp.report.table import device_time, duration, limits_text, money, significant

MAX_ROWS = 8


def recommendation(findings: Findings, choice: Choice) -> Iterator[str]:
    """Yields the paragraph that names the one configuration to use, and one on whether that fits `within`."""
    if not (option := findings.recommended_option):
        row, metric = findings.row(choice.recommended.configuration), choice.recommended.configuration.training.metric
        yield f"Recommended: {row.name}, with {metric} {with_spread(row, metric)}. Its trials were too short to time."
        return
    info, training, row = findings.info, option.source.training, findings.row(option.source)
    takes = f"{time_text(option.seconds)} ({_range(option)}), for {_cost(option, info)}"
    if choice.for_target:
        aim = "cheapest" if info.objective == "cost_to_target" else "fastest"
        way = f"the {aim} way found to" if findings.frontier.fits(option) else "which reaches"
        limited = " within the limits" if findings.frontier.fits(option) and info.auto and info.auto.within else ""
        text = f"Recommended: {row.name}, {way} {training.metric} {info.target:g}{limited}. It takes {takes}."
        if option.source.success_rate < 1:
            text += f" It got there in {share(row, 'reached_trials')} trials."
        if choice.recommended.record.script:
            steps = round(option.samples / option.point.ran_with.global_batch)
            text += f" That is about {counted(steps, 'step')}, but the script's command does not stop there."
    else:
        title = "Nearest to it" if findings.frontier.missed_target else "Recommended"
        text = f"{title}: {row.name}, with {training.metric} {with_spread(row, training.metric)}. It takes {takes}."
        if rival := choice.recommended.outscored_by:
            other = findings.row(rival)
            text += f" {other.name} scored {figure(other, training.metric)}, but that gap is within the noise"
            text += f" or below {MIN_NOISE:.1%}."
    seeds = counted(len(training.by_seed), "seed")
    if option.measured:
        text += f" A real trial has confirmed it on {counted(option.devices, 'device')}, and it rests on {seeds}."
    else:
        text += f" That is a prediction from a timing run, and from {seeds} on another device count."
    if ties := [findings.row(each).name for each in choice.recommended.ties[:2]]:
        text += f" It ties with {' and with '.join(ties)}{', among others' if choice.recommended.ties[2:] else ''}."
    yield text
    if findings.frontier.missed_target and not (info.auto and info.auto.shortfall):
        yield "To plan for the target, let the trials train for longer, or set an easier one."
    elif info.auto and info.auto.within and not findings.frontier.missed_target:
        yield _fit(findings, option, info.auto.within)


def _fit(findings: Findings, option: Option, within: Limits) -> str:
    frontier, limits = findings.frontier, limits_text(within)
    if (excess := frontier.excess(option.amount)) > 1:
        if (best := frontier.best()) and frontier.fits(best):
            return f"It does not fit within {limits}. {_name(findings, best)} is predicted to, but has not run."
        return f"No training that was found fits within {limits}. This one is the nearest, at {excess:.2f} times that."
    if frontier.excess(Amount.on(option.devices, option.interval[1])) > 1:
        return f"It fits within {limits}, but only just: the upper end of its range does not."
    return f"It fits within {limits}."


def critical_batch(findings: Findings) -> Iterator[str]:
    """Yields a paragraph on the critical batch size, if two batch sizes have reached the target."""
    curve = batch_curve(findings.configurations)
    if len(curve.needed) < 2:
        return
    meaning = "Beyond it, a larger batch adds samples faster than it saves steps."
    if untuned := [batch for batch in curve.needed if not _has_bracketed_rate(findings, batch)]:
        size = f"about {_rounded(curve.critical())}" if curve.is_bracketed else _outside(curve)
        yield (
            f"With the learning rates that were tried, the critical batch size is {size}. Tuned ones may change "
            f"that, as the best rate was not bracketed at a batch of {', '.join(map(str, sorted(untuned)))}."
        )
    elif curve.is_bracketed:
        low, middle, high = (_rounded(curve.critical(each)) for each in (0.05, 0.5, 0.95))
        yield f"The critical batch size is about {middle} (90% range {low} to {high}). {meaning}"
    else:
        yield f"The critical batch size seems to lie {_outside(curve)}. {meaning}"


def _has_bracketed_rate(findings: Findings, batch: int) -> bool:
    """Returns whether a lower and a higher learning rate than the best one were tried at a batch size."""
    there = [each for each in findings.configurations if each.trials[0].ran_with.global_batch == batch]
    best = min(there, key=lambda each: (-each.success_rate, statistics.fmean(each.training.samples or [math.inf])))
    rates = [each.settings.lr for each in there]
    equal = [each.settings.lr for each in there if each.training.samples == best.training.samples]
    return any(min(rates) < lr < max(rates) for lr in equal)


def _outside(curve: BatchCurve) -> str:
    if curve.critical() > max(curve.needed):
        return f"above {max(curve.needed):,}, the largest that reached the target"
    return f"below {min(curve.needed):,}, the smallest that reached the target"


def _rounded(batch: float) -> str:
    return f"{float(f'{batch:.2g}'):,.0f}"


def edges_given(findings: Findings, choice: Choice) -> Iterator[str]:
    """Yields a paragraph if the choice is at an end of an axis that the job gave, which the planner may not pass."""
    info, settings, advice = findings.info, choice.recommended.configuration.settings, []
    assert info.auto
    for axis in ("batch_size", "batch_per_device", "lr"):
        if len(values := info.axes.get(axis, ())) > 1 and axis not in info.auto.open_axes:
            ends = {min(values): "lower", max(values): "higher"}
            advice += [f"a {ends[value]} {axis}"] if (value := vars(settings)[axis]) in ends else []
    if advice:
        yield f"The choice lies at the edge of what the job allows, so allow {', and '.join(advice)}."


def spending(findings: Findings, auto: AutoInfo) -> Iterator[str]:
    """Yields what finding out has taken, and what a larger budget would buy."""
    if not auto.spent:
        return
    info = findings.info
    text = f"Finding out took {_amount_text(auto.spent, info.price)}."
    if findings.device_seconds < 0.9 * auto.spent.device_seconds:
        text += " The table of trials has less, as it leaves out starting replicas, checks, and attempts cut short."
    if auto.spent.fraction_of(auto.budget.amount(info.price)) > 1:
        text += f" That is more than the budget, which is now {limits_text(auto.budget)}."
    elif auto.budget:
        text += f" The budget is {limits_text(auto.budget)}."
    yield text
    if shortfall := auto.shortfall:
        takes = f", which takes about {_amount_text(shortfall.needs, info.price)}" if shortfall.needs else ""
        yield (
            f"The budget ran out before the planner was done. More would first {shortfall.purpose} ({shortfall.run})"
            f"{takes}. To go on, add --resume with a larger budget, which counts what has been spent."
        )


def frontier_table(findings: Findings) -> SweepTable:
    """Returns the frontier as a short table. A sweep with another plan has its table of configurations instead."""
    points, chosen = frontier_shown(findings) if findings.info.auto else [], findings.recommended_option
    rows, unbeaten = [], findings.frontier.points() if points else []
    for option in points:
        mark, training, row = "" if option.measured else "~", option.source.training, findings.row(option.source)
        notes = ["measured" if option.measured else "predicted", *(["recommended"] if option is chosen else [])]
        notes += [] if option in unbeaten else ["off the frontier"]
        notes += ["does not fit"] if findings.frontier.excess(option.amount) > 1 else []
        score = {} if findings.frontier.to_target else {training.metric: figure(row, training.metric)}
        times = {"time": mark + time_text(option.seconds), "range": _range(option)}
        times["device time"] = mark + time_text(option.amount.device_seconds)
        times["cost"] = mark + _cost(option, findings.info) if findings.info.price else ""
        rest = {"seeds": str(len(training.by_seed)), "notes": ", ".join(notes)}
        rows.append(_labels(findings, option) | score | times | rest)
    return SweepTable(
        title="The frontier of time against cost",
        settings=list(_labels(findings, points[0])) if points else [],
        rows=rows,
        recommended=points.index(chosen) if chosen in points else None,
    )


def frontier_shown(findings: Findings) -> list[Option]:
    """Returns the recommended option with a few points of the frontier, which are spread over it from end to end."""
    points = findings.frontier.points()
    if len(points) > MAX_ROWS:
        points = [points[round(index * (len(points) - 1) / (MAX_ROWS - 1))] for index in range(MAX_ROWS)]
    return sorted(dict.fromkeys(filter(None, [*points, findings.recommended_option])), key=lambda each: each.seconds)


def frontier_notes(findings: Findings) -> Iterator[str]:
    """Yields how to read the table of the frontier."""
    if not (findings.info.auto and findings.frontier.options):
        return
    yield "On the frontier, nothing is both faster and cheaper. Its times are of training alone, with 95% ranges."
    if not all(each.measured for each in frontier_shown(findings)):
        yield "~ marks a prediction: the samples that the training took on other devices, at this layout's speed."
    if findings.frontier.to_target and all(len(each.training.by_seed) < 2 for each in findings.configurations):
        yield f"No training ran with a second seed, so the ranges assume that seeds vary by {NOISE:.0%}."


def _labels(findings: Findings, option: Option) -> dict[str, str]:
    labels = findings.row(option.source).labels | {"devices": str(option.devices)}
    return {name: text for name, text in labels.items() if name != "batch_per_device"}


def _name(findings: Findings, option: Option) -> str:
    return trial_name(_labels(findings, option))


def _range(option: Option) -> str:
    low, high = option.interval
    return f"{significant(low, 2)}–{significant(high, 2)} s" if high < 120 else f"{duration(low)} to {duration(high)}"


def _cost(option: Option, info: SweepInfo) -> str:
    seconds = option.amount.device_seconds
    return money(dollars(seconds, info.price)) if info.price else f"{time_text(seconds)} of device time"


def _amount_text(amount: Amount, price: float | None) -> str:
    return f"{duration(amount.seconds)}, and {device_time(amount.device_seconds, price)}"
