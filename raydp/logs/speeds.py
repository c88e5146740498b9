"""Turns the speed that a log states, in whichever form, into a run's rates."""

import itertools
import math
from dataclasses import replace

from raydp.analysis.steady import steady_speed
from raydp.core.comparable import AS_PRINTED, PER_DEVICE, ComparableRun, Points
from raydp.logs import figures
from raydp.logs.collector import Records
from raydp.logs.figures import Figure, Speed

_MAY_BE_A_COPY = "Its speed is taken as one device's. Some copies of torchvision's script print that of all."
# A running mean is printed with few digits, so the time between two is precise only if they are this far apart.
MIN_SHARE_OF_EPOCH = 0.05


def with_speed(run: ComparableRun, records: Records) -> ComparableRun:
    """Returns `run` with the rates from the best of the speeds in `records`, if it has any."""
    stated = [(figure, records.points(axis, figure)) for axis, figure in records.curves() if figure.speed]
    stated += [(figure, _whole_run(records, value)) for figure, value in records.totals.items() if figure.speed]
    if not stated:
        return run
    figure, points = min(stated, key=lambda each: (each[0].choice, -len(each[1])))
    assert figure.speed
    run = _with_rates(run, figure.speed, points, records)
    if not run.rates:
        return run
    if figure.speed.counts == "steps":
        return _from_steps(run, records)
    return _with_unit(run, figure, figure.speed, records)


def _with_rates(run: ComparableRun, speed: Speed, points: Points, records: Records) -> ComparableRun:
    points = {at: value for at, value in points.items() if math.isfinite(value) and value >= 0}
    if speed.includes_evaluation:
        evaluated = {
            at for figure, each in records.series["step"].items() if figure.role == "held_out" for at in each.sums
        }
        points = {step: value for step, value in points.items() if step not in evaluated}
    if speed.note:
        run = run.with_note(speed.note)
    if speed.covers == "run so far":
        return _from_clock(run, {step: value * speed.seconds for step, value in points.items()})
    rates = {at: 1 / value / speed.seconds if speed.seconds else value for at, value in points.items() if value}
    if speed.leaves_out_data:
        return _with_data_wait(run, rates, records)
    if speed.covers == "epoch so far":
        return _from_running_mean(run, rates, records.points("step", figures.STEPS_DONE))
    return replace(run, rates=rates, warm=speed.covers == "run")


def _with_data_wait(run: ComparableRun, rates: Points, records: Records) -> ComparableRun:
    """Returns `run` with rates that count the wait for data, or with a note if the log does not show that wait."""
    times, waits = (records.points("step", each) for each in (figures.STEP_SECONDS, figures.DATA_SECONDS))
    known = [step for step in rates if 0 <= waits.get(step, -1) < times.get(step, 0)]
    if not known:
        return replace(run, rates=rates).with_note("Its speed leaves out the wait for data.")
    return replace(run, rates={step: rates[step] * (1 - waits[step] / times[step]) for step in known})


def _whole_run(records: Records, rate: float) -> Points:
    """Returns the Trainer's one rate. Older releases work it out from the planned steps, even if they stopped early."""
    last, seconds, step_rate = (
        records.totals.get(each, 0) for each in (figures.LAST_STEP, figures.TRAIN_SECONDS, figures.MEAN_STEP_RATE)
    )
    if 0 < last < 0.99 * (step_rate - 0.0005) * seconds:
        rate *= last / (step_rate * seconds)
    return {int(last): rate}


def _from_clock(run: ComparableRun, seconds: Points) -> ComparableRun:
    """Returns `run` with the steps per second between readings of a clock. A trainer resets it to drop its warm-up."""
    rates: Points = {}
    weights: Points = {}
    warm = False
    for (before, began), (step, ended) in itertools.pairwise(seconds.items()):
        if ended < began:
            rates, weights, warm, began = {}, {}, True, 0 if step == before + 1 else ended
        if ended > began:
            rates[step], weights[step] = (step - before) / (ended - began), step - before
    return replace(run, rates=rates, rate_weights=weights, warm=warm)


def _from_running_mean(run: ComparableRun, means: Points, steps_done: Points) -> ComparableRun:
    """Returns `run` with the rates between its reports, which each give the mean rate since the epoch began."""
    rates, weights = {}, {}
    epoch_start, done_before, time_before = None, 0.0, 0.0
    for step in (step for step in means if step in steps_done):
        done, time = steps_done[step], steps_done[step] / means[step]
        if step - done != epoch_start:
            epoch_start, done_before, time_before = step - done, 0, 0
        if done - done_before >= MIN_SHARE_OF_EPOCH * done and time > time_before:
            rates[step], weights[step] = (done - done_before) / (time - time_before), done - done_before
            done_before, time_before = done, time
    return replace(run, rates=rates, rate_weights=weights)


def _from_steps(run: ComparableRun, records: Records) -> ComparableRun:
    """Returns `run`, whose rates are in steps, with them in samples or tokens if the log says how many a step has."""
    run = replace(run, rate_unit="steps/s")
    if steady := steady_speed(run):
        run = replace(run, metrics=run.metrics | {"sec_per_step": 1 / steady.rate})
    batches = records.points("step", figures.STEP_BATCH)
    if rates := {step: rate * batches[step] for step, rate in run.rates.items() if 0 < batches.get(step, 0) < 2**62}:
        facts = run.facts | {"batch_size": f"{batches[max(rates)]:.0f}"}
        return replace(run, rates=rates, rate_unit="samples/s", facts=facts)
    if 0 < (tokens := records.totals.get(figures.STEP_TOKENS, 0)) < 2**62:
        return scaled(run, tokens, "tokens/s")
    return run


def scaled(run: ComparableRun, factor: float, unit: str) -> ComparableRun:
    """Returns `run` with its rates multiplied by `factor`, which puts them in `unit`."""
    return replace(run, rates={step: rate * factor for step, rate in run.rates.items()}, rate_unit=unit)


def _with_unit(run: ComparableRun, figure: Figure, speed: Speed, records: Records) -> ComparableRun:
    """Returns `run` with the unit of its rates, which says whose they are as far as the log does."""
    unit = f"{speed.counts}/s"
    if speed.devices == "unknown":
        is_from_several = figure in records.counter_of and len(records.counter_of[figure].sources) > 1
        if is_from_several or records.repeats_steps:
            return replace(run, rate_unit=unit + AS_PRINTED)
        return replace(run, rate_unit=unit, unit_is_assumed=True)
    # The copies of torchvision's script that print the epoch's mean also multiply `img/s` by the number of devices.
    if speed.devices == "all" or figures.MEAN_RATE in records.totals:
        return replace(run, rate_unit=unit)
    if records.trainer == "torchvision" and figures.EPOCH_SECONDS not in records.series["epoch"]:
        run = run.with_note(_MAY_BE_A_COPY)
    return replace(run, rate_unit=unit + PER_DEVICE)
