"""Writes the answer, which is the few sentences at the end of a sweep that say what to use and how well it scales.

It computes no figure. Each one is taken from a row of the findings, and written as the tables write it.
"""

import dataclasses
import os
from collections.abc import Iterator

from raydp.analysis.choice import Choice, Winner
from raydp.analysis.configurations import Configuration
from raydp.analysis.edges import edges
from raydp.analysis.findings import Findings
from raydp.analysis.target import steps_at_target
from raydp.core.messages import counted
from raydp.job.rerun import rerun_command, torchrun_command
from raydp.report import on_plans
from raydp.report.doubts import doubts
from raydp.report.figures import energy_text, figure, score_text, share, time_text, with_spread
from raydp.report.on_devices import curve_name, equivalence_paragraphs, scaling_paragraph
from raydp.report.on_scripts import fault_paragraphs, how_to_read
from raydp.report.table import money

MAX_TIES = 20  # that are checked for lying at the same edge


def answer(findings: Findings) -> list[str]:
    """Returns the answer's paragraphs: the winners, the warnings, the scaling, what to try, the doubts and the cost."""
    choice, info = findings.choice, findings.info
    paragraphs = [] if info.ended else ["This sweep has not ended, so this answer covers only its trials so far."]
    paragraphs += _winners(findings, choice) if choice else [_no_winner(findings)]
    paragraphs += [*fault_paragraphs(findings), *equivalence_paragraphs(findings)]
    if findings.curves:
        paragraphs.append(scaling_paragraph(findings))
    paragraphs += how_to_read(findings)
    if choice and info.auto:
        paragraphs += [*on_plans.critical_batch(findings), *on_plans.edges_given(findings, choice)]
    elif choice and (advice := _beyond_the_edges(findings, choice.recommended)):
        space = "search space" if info.objective else "grid"
        paragraphs.append(f"The choice lies at the edge of the {space}, so try {advice}.")
    if choice and (clauses := list(doubts(findings, choice))):
        paragraphs.append(f"The evidence is thin: {'; '.join(clauses)}.")
    if findings.device_seconds and (findings.measured_energy_wh or not (info.auto and info.auto.spent)):
        cost = f" ({money(findings.cost)})" if findings.cost else ""
        least, measured = "" if findings.energy_wh else "at least ", findings.measured_energy_wh
        energy = f", and their GPUs used {least}{energy_text(measured)}" if measured else ""
        paragraphs.append(f"The sweep's trials took {time_text(findings.device_seconds)} of device time{cost}{energy}.")
    return [*paragraphs, *(on_plans.spending(findings, info.auto) if info.auto else ())]


def command(findings: Findings) -> str | None:
    """Returns the command line that runs the recommended trial again, up to the result that the answer promises."""
    if not (record := findings.to_take):
        return None
    if record.trial.settings.command:
        return torchrun_command(
            record.trial.settings, record.ranks, os.path.relpath(findings.info.script_folder or ".")
        )
    words, axes, settings = findings.info.command, list(findings.info.axes), record.trial.settings
    pinned = ["micro_batch"] if findings.info.auto_micro_batch else []  # auto may differ on one device count alone
    if findings.must_stop_at_target:
        pinned, settings = [*pinned, "stop_at_target"], dataclasses.replace(settings, stop_at_target=True)
    words = tuple(word for word in words if word.partition("=")[0] not in pinned)
    return rerun_command(words, findings.info.job_keys, [*axes, *pinned], settings)


def _winners(findings: Findings, choice: Choice) -> Iterator[str]:
    """Yields a paragraph for each winner, with the recommended one and its warnings first."""
    info = findings.info
    if info.target is not None and not choice.fastest:
        kind = "timed" if any(each.reached for each in findings.ranked) else "finished"
        yield f"No {kind} trial reached the target, {choice.recommended.configuration.training.metric} {info.target:g}."
    if info.auto:
        yield from (*on_plans.recommendation(findings, choice), *_warnings(findings, choice))
        return
    measures = {choice.most_accurate: "score", choice.fastest: "time", choice.cheapest: "cost"}
    winners, also = list(dict.fromkeys(filter(None, (choice.recommended, choice.fastest, choice.cheapest)))), ""
    twice = choice.fastest and choice.cheapest and choice.fastest.configuration is choice.cheapest.configuration
    if twice and not _better_layout(findings, winners[-1].configuration, measures[winners[-1]]):
        also = f" It is also the {'fastest' if winners.pop() is choice.fastest else 'cheapest'}."
    for winner in winners:
        measure = measures[winner]
        text = _by_score(findings, winner) if measure == "score" else _by_time(findings, winner, measure) + also
        names = [findings.row(each).name for each in winner.ties[:2]]
        ties = " and with ".join(names) + (", among others" if len(winner.ties) > 2 else "")
        yield f"{text} On {measure}, it is a tie with {ties}: the gap is within the noise." if ties else text
        if winner is choice.recommended:
            yield from _warnings(findings, choice)
    if choice.fastest and not choice.cheapest:
        yield "The devices differ, so one price cannot tell which is the cheapest."


def _name(findings: Findings, winner: Winner) -> str:
    return findings.row(winner.configuration).name + (" (derived)" if winner.record.sources else "")


def _by_score(findings: Findings, winner: Winner) -> str:
    """Returns the sentences that name the configuration with the best score."""
    best, row = winner.configuration, findings.row(winner.configuration)
    metric = best.training.metric
    title = "Recommended" if winner.outscored_by else "Most accurate" if metric.endswith("_accuracy") else "Best"
    if any(each.records and not each.ranked for each in findings.configurations):
        title += " of those that can be compared"
    text = f"{title}: {_name(findings, winner)}, with {metric} {with_spread(row, metric)}"
    if len(best.training.records) == 1:
        text += " in one trial."
    else:
        text += f", pooled over {figure(row, 'pooled_trials')} trials."
        if (own := score_text(winner.record.scores[metric])) != figure(row, metric):
            text += f" The recommended one scored {own}."
    if winner.outscored_by:
        rival = findings.row(winner.outscored_by)
        text += (
            f" {rival.name} scored {figure(rival, metric)}, but that gap is within the noise, so the timings decide."
        )
    return text


def _by_time(findings: Findings, winner: Winner, measure: str) -> str:
    """Returns the sentences that name the fastest or the cheapest way to the target."""
    best, row, info = winner.configuration, findings.row(winner.configuration), findings.info
    cost = figure(row, "pooled_cost_to_target") or f"{figure(row, 'pooled_device_seconds_to_target')} of device time"
    cost += f" and {energy}" if (energy := figure(row, "pooled_energy_wh_to_target")) else ""
    pooled = [counted(int(row.figures["pooled_timings"]), "timing")] if row.figures["pooled_timings"] > 1 else []
    pooled += [counted(len(best.training.records), "trial")] if len(best.training.records) > 1 else []
    result = f"{_name(findings, winner)}, in {figure(row, 'pooled_time_to_target')}, for {cost}"
    result += f" (pooled over {' and '.join(pooled)})." if pooled else " (one trial, timed once)."
    if best.success_rate < 1:
        result += f" It got there in {share(row, 'reached_trials')} trials."

    by_time = measure == "time"
    title, goal = "Fastest" if by_time else "Cheapest", f"{best.training.metric} {info.target:g}"
    if unlucky := _better_layout(findings, best, measure):
        return (
            f"{title} of those that reached {goal}: {result} That is luck, and no reason to choose its layout: "
            f"{findings.row(unlucky).name} is the same training and is {'faster' if by_time else 'cheaper'}, but "
            "happened to end short of the target. Train that one for longer."
        )
    return f"{title} to {goal}: {result}"


def _better_layout(findings: Findings, best: Configuration, measure: str) -> Configuration | None:
    """Returns the layout of the same training that would have beaten `best`, had its own trials reached the target."""

    def cost(each: Configuration) -> float:
        return each.seconds_per_sample * (each.settings.devices if measure == "cost" else 1)

    missed = (each for each in findings.ranked if each.training is best.training and not each.reached)
    return min((each for each in missed if cost(each) < cost(best)), key=cost, default=None)


def _warnings(findings: Findings, choice: Choice) -> Iterator[str]:
    """Yields a paragraph if the result is no better than chance, and one if the score did not stay at the target."""
    record, target = choice.recommended.record, findings.info.target
    best = choice.recommended.configuration if choice.for_target else choice.most_accurate.configuration
    row, training = findings.row(best), best.training
    guesser, floor = "A model that has learnt nothing", "chance"
    if not training.metric.endswith("_accuracy"):  # the model may start with pretrained weights
        guesser, floor = "Before any training, the model", "no training at all"
    chance = f"{guesser} scores {figure(row, 'chance')}"
    if choice.for_target and target is not None and training.is_chance(target):
        yield f"{chance}, so the target is no better than {floor}. Set a harder one."
    elif not choice.for_target and training.is_chance(training.score):
        yield f"{chance}, so this is no better than {floor}. Check the learning rate, the labels and the loss."
    if findings.must_stop_at_target:
        weights = findings.recommended_weights()
        stored = f"The logged model and {weights[1]} have weights that reach it" if weights else None
        stored = stored or "No stored weights deliver the target, so run the command to get them"
        advice = f"The command therefore stops at the target. {stored}."
        yield (
            f"The score did not hold: the recommended trial reached the target after "
            f"{counted(steps_at_target(record, target)[0], 'step')}, but ended at "
            f"{score_text(record.scores[training.metric])}. "
            f"{'Make the script stop at that step.' if record.script else advice}"
        )


def _no_winner(findings: Findings) -> str:
    if (record := findings.to_take) and (row := findings.row_of(record)):
        return (
            "The job has no metric, so this is a study of speed alone. The fastest configuration that uses its "
            f"devices efficiently is {row.name}, at {figure(row, 'pooled_samples_per_sec')} samples/s."
        )
    synthetic = [point for curve in findings.curves for point in curve if point.settings.data == "synthetic"]
    shown = [row for row in findings.rows if row.point in synthetic]
    if not (top := max(shown, key=lambda row: row.figures["pooled_samples_per_sec"], default=None)) or not top.point:
        diverged = findings.trials and all(each.status == "diverged" for each in findings.trials)
        why = " Every trial diverged, so try a lower lr." if diverged else ""
        return f"No trial finished with a score, so there is nothing to recommend.{why}"
    pooled = f"pooled over {figure(top, 'pooled_timings')} timings" if len(top.point.pooled) > 1 else "timed once"
    return (
        "The data is synthetic, so there is no accuracy to recommend on. The highest throughput is "
        f"{figure(top, 'pooled_samples_per_sec')} samples/s ({pooled}), at devices={top.point.devices} "
        f"{curve_name(top.point.settings, findings.info)}."
    )


def _beyond_the_edges(findings: Findings, winner: Winner) -> str:
    """Returns what to try next, such as `a higher lr`. A close rival elsewhere shows that an edge is no better."""
    unranked = {record.trial.key for each in findings.configurations if not each.ranked for record in each.records}
    judged = (record for record in findings.trials if record.trial.key not in unranked)
    tried = [record.trial.settings for record in judged if record.status in ("finished", "pruned", "diverged")]
    leaders = [winner.configuration, *[*winner.ties, *winner.unsettled][:MAX_TIES]]
    common = set.intersection(*(set(edges(findings.info, each.settings, tried).items()) for each in leaders))
    return ", and ".join(f"a {direction} {axis}" for axis, direction in sorted(common))
