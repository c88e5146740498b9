"""Writes the answer, which is the few sentences at the end of a sweep that say what to use and how well it scales."""

import math
import statistics
from collections.abc import Iterator, Sequence

from raydp.analysis.choice import Choice, Configuration, Winner, edges, same_training
from raydp.analysis.findings import Findings
from raydp.analysis.limits import MIN_EFFICIENCY, Cause, find_limit
from raydp.analysis.scaling import ScalingPoint
from raydp.core.identity import CANNOT_AFFECT_SPEED, trial_name
from raydp.core.messages import counted
from raydp.core.records import SweepInfo
from raydp.job.rerun import rerun_command
from raydp.report.table import device_time, duration, significant

_CAUSES: dict[Cause, str] = {
    "data": "loading data",
    "compute": "compute that does not shrink with the per-device batch",
    "allreduce": "the allreduce",
    "straggler": "waiting for a straggler",
}
MIN_SEARCH_TRIALS = 10  # a search with fewer is thin evidence
MAX_TIES = 20  # that are checked for lying at the same edge
COARSE = 0.4  # evaluations are too far apart if more than this fraction of the time to the target lies between them


def answer(findings: Findings) -> list[str]:
    """Returns the answer's paragraphs: the winners, the scaling, what to try next, the doubts and the cost."""
    choice, info = findings.choice, findings.info
    paragraphs = [] if info.ended else ["This sweep has not ended, so this answer covers only its trials so far."]
    paragraphs += _winners(findings, choice) if choice else [_no_winner(findings)]
    if findings.curves:
        paragraphs.append(_scaling(findings))
    if choice and (advice := _beyond_the_edges(findings, choice.recommended)):
        space = "search space" if info.objective else "grid"
        paragraphs.append(f"The choice lies at the edge of the {space}, so try {advice}.")
    if choice and (doubts := list(_doubts(findings, choice))):
        paragraphs.append(f"The evidence is thin: {'; '.join(doubts)}.")
    if findings.device_seconds:
        paragraphs.append(f"The sweep's trials took {device_time(findings.device_seconds, info.price)}.")
    return paragraphs


def command(findings: Findings) -> str | None:
    """Returns the command line that runs the recommended trial again, if there is one."""
    info, record = findings.info, findings.recommended
    return rerun_command(info.command, info.job_keys, info.axes, record.trial.settings) if record else None


def configuration_name(configuration: Configuration, info: SweepInfo) -> str:
    """Returns the name of the configuration's trials, without the seed."""
    return trial_name(configuration.settings.labels(axis for axis in info.axes if axis != "seed"))


def curve_name(point: ScalingPoint, info: SweepInfo) -> str:
    """Returns the settings that distinguish the point's scaling curve from the sweep's other curves."""
    labels = point.settings.labels(axis for axis in info.axes if axis not in CANNOT_AFFECT_SPEED)
    del labels["devices"], labels["lr"]
    if point.settings.batch_per_device:  # the global batch changes along the curve
        del labels["batch"]
        labels["batch_per_device"] = str(point.settings.batch_per_device)
    return trial_name(labels)


def with_spread(values: Sequence[float]) -> str:
    """Returns the mean of some scores, with their standard deviation if there are several."""
    return f"{statistics.fmean(values):.4f}" + (f" ± {statistics.stdev(values):.4f}" if len(values) > 1 else "")


def _winners(findings: Findings, choice: Choice) -> Iterator[str]:
    """Yields a paragraph for each winner, beginning with the recommended one. No list of ties is given twice."""
    info, seen_ties = findings.info, {""}
    if info.target is not None and not choice.fastest:
        kind = "timed" if any(each.reached for each in findings.configurations) else "finished"
        yield f"No {kind} trial reached the target, {choice.recommended.configuration.metric} {info.target:g}."
    for winner in dict.fromkeys(filter(None, (choice.recommended, choice.fastest, choice.cheapest))):
        names = [configuration_name(each, info) for each in winner.ties[:2]]
        ties = " and with ".join(names) + (f", and {len(winner.ties) - 2} more" if len(winner.ties) > 2 else "")
        sentence = _winner(winner, choice, info)
        yield sentence if ties in seen_ties else f"{sentence} It is a tie with {ties}: the gap is within the noise."
        seen_ties.add(ties)
    if choice.fastest and not choice.cheapest:
        yield "The devices differ, so one price cannot tell which is the cheapest."


def _winner(winner: Winner, choice: Choice, info: SweepInfo) -> str:
    """Returns the sentence that says what a winner is best at, and with which result."""
    best = winner.configuration
    name = configuration_name(best, info) + (" (derived)" if "derived" in best.typical.caveats else "")
    if winner is choice.most_accurate:
        title = "Most accurate" if best.metric.endswith("_accuracy") else "Best"
        seeds = f" over {len(best.records)} seeds" if len(best.records) > 1 else ""
        return f"{title}: {name}, with {best.metric} {with_spread(best.scores)}{seeds}."
    seconds = statistics.fmean(best.seconds)
    seeds = f", with {len(best.reached)} of its {best.seeds} seeds" if best.seeds > 1 else ""
    result = f"{name}, in {duration(seconds)}, using {device_time(seconds * best.settings.devices, info.price)}{seeds}"
    if winner is choice.fastest or winner is choice.recommended:
        return f"{'Fastest' if winner is choice.fastest else 'Cheapest'} to {best.metric} {info.target:g}: {result}."
    return f"Cheapest: {'the same' if choice.fastest and best is choice.fastest.configuration else result}."


def _no_winner(findings: Findings) -> str:
    synthetic = [point for point in findings.points.values() if point.settings.data == "synthetic"]
    if not synthetic:
        return "No trial finished with a score, so there is nothing to recommend."
    top = max(synthetic, key=lambda point: point.samples_per_sec)
    return (
        "The data is synthetic, so there is no accuracy to recommend on. The highest throughput is "
        f"{significant(top.samples_per_sec)} samples/s, at devices={top.devices} {curve_name(top, findings.info)}."
    )


def _scaling(findings: Findings) -> str:
    """Returns the paragraph on how far the recommended trial scales, and on what limits it."""
    curve = findings.curve_of(findings.recommended)
    if not ((limit := find_limit(curve)) and (scaling := limit.point.scaling)):
        return "Nothing is known of its scaling, which needs undisturbed timings at two device counts."
    text = f"At {curve_name(limit.point, findings.info)}, scaling" if len(findings.curves) > 1 else "Scaling"
    if scaling.efficiency < MIN_EFFICIENCY:
        text += f" is inefficient beyond {counted(limit.efficient_devices, 'device')}: {limit.point.devices} are"
    else:
        text += f" is still efficient at {limit.point.devices} devices, the most that ran: they are"
    text += f" {scaling.speedup:.2f}× as fast as {scaling.baseline_devices}, an efficiency of {scaling.efficiency:.2f}."
    if limit.cause and scaling.efficiency < 0.98:
        text += f" The main limit is {_CAUSES[limit.cause]}, which causes {limit.fraction:.0%} of the lost time."
    if any("extrapolated" in point.caveats for point in curve):
        text += " That rests on timings of less than an epoch."
    return text


def _beyond_the_edges(findings: Findings, winner: Winner) -> str:
    """Returns what to try next, such as `a higher lr`. A tie that lies elsewhere shows that an edge is no better."""
    tried = [record.trial.settings for record in findings.trials if record.status in ("finished", "pruned", "diverged")]
    leaders = [winner.configuration, *winner.ties[:MAX_TIES]]
    common = set.intersection(*(set(edges(findings.info, each.settings, tried).items()) for each in leaders))
    return ", and ".join(f"a {direction} {axis}" for axis, direction in sorted(common))


def _doubts(findings: Findings, choice: Choice) -> Iterator[str]:
    """Yields each reason to distrust the recommendation, as a clause."""
    chosen, info = choice.recommended.configuration, findings.info
    if len(findings.configurations) == 1:
        yield "no other configuration finished"
    elif chosen.seeds == 1:
        yield f"one seed cannot show how runs vary ({'rerun it with' if info.objective else 'add'} seed=0,1,2)"
    if info.objective and len(findings.trials) < MIN_SEARCH_TRIALS:
        yield f"the search ran only {counted(len(findings.trials), 'trial')}"
    if chosen.diverged:
        yield f"it diverged with {chosen.diverged} of its {chosen.seeds} seeds"
    if missing := sum(each.status in ("failed", "skipped", "interrupted") for each in findings.trials):
        yield f"{counted(missing, 'trial')} gave no result"
    yield from _target_doubts(findings, choice.fastest) if choice.fastest else _score_doubts(findings, chosen)
    curve = findings.curve_of(findings.recommended)
    points = [*curve, *(winner.configuration.point for winner in (choice.fastest, choice.cheapest) if winner)]
    if caveats := {caveat for point in points if point for caveat in point.caveats} - {"extrapolated"}:
        yield f"some of its timings are {' or '.join(sorted(caveats))}"
    scaling = limit.point.scaling if (limit := find_limit(curve)) else None
    if scaling and scaling.interval and scaling.interval[0] < MIN_EFFICIENCY < scaling.interval[1]:
        yield "the efficiency may lie anywhere from {:.2f} to {:.2f}".format(*scaling.interval)


def _score_doubts(findings: Findings, best: Configuration) -> Iterator[str]:
    worst = min(same_training(best, findings.configurations), key=lambda each: each.quality)
    if abs(best.quality - worst.quality) > 0.02 * abs(best.quality):
        score, devices = statistics.fmean(worst.scores), counted(worst.settings.devices, "device")
        yield f"rounding alone takes the same training to {score:.4f} on {devices}"


def _target_doubts(findings: Findings, winner: Winner) -> Iterator[str]:
    fastest, record = winner.configuration, winner.record
    if missed := fastest.seeds - len(fastest.reached):
        yield f"the fastest missed the target with {missed} of its {fastest.seeds} seeds"
    timed = [each for each in findings.configurations if each.seconds]
    rival = min(timed, key=lambda each: (round(math.log(statistics.fmean(each.seconds)), 9), -each.success_rate))
    if rival.success_rate < fastest.success_rate:
        name = configuration_name(rival, findings.info)
        yield f"{name} is faster, but with only {len(rival.reached)} of its {rival.seeds} seeds"
    if record.samples_by(record.evaluations[0].step) > COARSE * statistics.fmean(fastest.samples):
        remedy = " (raise evals_per_epoch)" if record.epoch_samples else ""
        yield f"evaluations are far apart, so the time to the target is a coarse upper bound{remedy}"
