"""The few sentences that a sweep ends in."""

import statistics
from collections.abc import Iterator, Sequence

from raydp.analysis.choice import Choice, Group, Winner, edges, twins
from raydp.analysis.findings import Findings
from raydp.analysis.limits import MIN_EFFICIENCY, Cause, Limit, find_limit
from raydp.analysis.scaling import ScalingPoint
from raydp.analysis.target import dollars
from raydp.core.identity import CANNOT_AFFECT_SPEED, trial_name
from raydp.core.messages import counted
from raydp.core.records import SweepInfo
from raydp.job.rerun import rerun_command
from raydp.report.table import duration, money, significant

_CAUSES: dict[Cause, str] = {
    "data": "loading data",
    "compute": "compute that does not shrink with each device's share",
    "allreduce": "the allreduce",
    "straggler": "waiting for a straggler",
}
FEW_SEARCHED = 10
MAX_TIES = 20
COARSE = 0.4  # of the time to the target, between two evaluations


def answer(findings: Findings) -> list[str]:
    choice, info = findings.choice, findings.info
    sentences = [] if info.ended else ["This sweep has not ended, so this is of its trials so far."]
    sentences += _winners(choice, info) if choice else [_no_winner(findings)]
    curve = findings.curve_of(findings.recommended)
    if limit := find_limit(curve):
        sentences.append(_scaling(limit, info, several=len(findings.curves) > 1))
        if any("extrapolated" in point.marks for point in curve):
            sentences[-1] += " That rests on timings of less than an epoch."
    elif curve:
        sentences.append("Nothing is known of its scaling, which needs undisturbed timings at two device counts.")
    if choice:
        sentences += _edges(findings, choice.recommended)
        if doubts := list(_doubts(findings, choice)):
            sentences.append(f"The evidence is thin: {'; '.join(doubts)}.")
    if findings.device_seconds:
        sentences.append(f"The sweep's trials took {held(findings.device_seconds, info.price)}.")
    return sentences


def command(findings: Findings) -> str | None:
    info, record = findings.info, findings.recommended
    return rerun_command(info.command, info.job_keys, info.axes, record.trial.settings) if record else None


def held(device_seconds: float, price: float | None) -> str:
    return f"{duration(device_seconds)} of device time" + (
        f" ({money(dollars(device_seconds, price))})" if price else ""
    )


def group_name(group: Group, info: SweepInfo) -> str:
    return trial_name(group.settings.labels(axis for axis in info.axes if axis != "seed"))


def curve_name(point: ScalingPoint, info: SweepInfo) -> str:
    """What tells its scaling curve from the sweep's others."""
    labels = point.settings.labels(axis for axis in info.axes if axis not in CANNOT_AFFECT_SPEED)
    left_out = ("devices", "lr", "batch" if point.settings.batch_per_device else "")
    labels |= {"batch_per_device": str(point.settings.batch_per_device)} if point.settings.batch_per_device else {}
    return trial_name({name: value for name, value in labels.items() if name not in left_out})


def with_spread(values: Sequence[float]) -> str:
    return f"{statistics.fmean(values):.4f}" + (f" ± {statistics.stdev(values):.4f}" if len(values) > 1 else "")


def scores(group: Group) -> list[float]:
    return [record.scores[str(record.deciding_metric)] for record in group.records]


def _winners(choice: Choice, info: SweepInfo) -> list[str]:
    best, fastest, cheapest = choice.most_accurate.group, choice.fastest, choice.cheapest
    metric = str(best.typical.deciding_metric)
    seeds = f" over {len(best.records)} seeds" if len(best.records) > 1 else ""
    title = "Most accurate" if metric.endswith("_accuracy") else "Best"
    said = {
        id(choice.most_accurate): f"{title}: {_named(best, info)}, with {metric} {with_spread(scores(best))}{seeds}."
    }
    if fastest:
        said[id(fastest)] = f"Fastest to {metric} {info.target:g}: {_to_target(fastest.group, info)}."
    if fastest and cheapest:
        same = cheapest.group is fastest.group
        said[id(cheapest)] = "Cheapest: the same." if same else f"Cheapest: {_to_target(cheapest.group, info)}."
        if choice.recommended is cheapest:
            said[id(cheapest)] = f"Cheapest to {metric} {info.target:g}: {_to_target(cheapest.group, info)}."
    sentences = []
    if info.target is not None and not fastest:
        untimed = any(group.samples for group in choice.groups)
        sentences.append(f"No {'timed' if untimed else 'finished'} trial reached the target, {metric} {info.target:g}.")
    for winner in {id(each): each for each in (choice.recommended, fastest, cheapest) if each}.values():
        ties = _ties(winner, info)
        sentences.append(
            said[id(winner)] + (f" {ties}" if ties and not any(ties in each for each in sentences) else "")
        )
    if fastest and not cheapest:
        sentences.append("The devices differ, so one price cannot tell which is the cheapest.")
    return sentences


def _named(group: Group, info: SweepInfo) -> str:
    return group_name(group, info) + " (derived)" * ("derived" in group.typical.caveats)


def _to_target(group: Group, info: SweepInfo) -> str:
    seconds = statistics.fmean(group.seconds)
    seeds = f", with {len(group.samples)} of its {group.seeds} seeds" if group.seeds > 1 else ""
    cost = held(seconds * group.settings.devices, info.price)
    return f"{_named(group, info)}, in {duration(seconds)} and {cost}{seeds}"


def _ties(winner: Winner, info: SweepInfo) -> str:
    if not winner.ties:
        return ""
    names = [group_name(group, info) for group in winner.ties[:2]]
    more = f", and {len(winner.ties) - 2} more" if len(winner.ties) > 2 else ""
    return f"It is a tie with {', with '.join(names)}{more}: the gap is within the noise."


def _no_winner(findings: Findings) -> str:
    synthetic = [point for point in findings.points.values() if point.settings.data == "synthetic"]
    if not synthetic:
        return "No trial finished with a score, so there is nothing to recommend."
    top = max(synthetic, key=lambda point: point.samples_per_sec)
    return (
        "The data is synthetic, so there is no accuracy to recommend on. The highest throughput is "
        f"{significant(top.samples_per_sec)} samples/s, at devices={top.devices} {curve_name(top, findings.info)}."
    )


def _scaling(limit: Limit, info: SweepInfo, several: bool) -> str:
    point = limit.beyond or limit.paying
    scaling = point.scaling
    assert scaling
    subject = f"At {curve_name(point, info)}, scaling" if several else "Scaling"
    figures = f"{scaling.speedup:.2f}× as fast as {scaling.baseline_devices}, an efficiency of {scaling.efficiency:.2f}"
    if limit.beyond:
        text = (
            f"{subject} stops paying beyond {counted(limit.paying.devices, 'device')}: {point.devices} are {figures}."
        )
    else:
        text = f"{subject} still pays at {point.devices} devices, the most that ran: they are {figures}."
    if limit.cause and scaling.efficiency < 0.98:
        text += f" What limits it is {_CAUSES[limit.cause]}, with {limit.share:.0%} of the time lost."
    return text


def _edges(findings: Findings, winner: Winner) -> list[str]:
    tried = [record.trial.settings for record in findings.trials if record.status in ("finished", "pruned", "diverged")]
    found = edges(findings.info, winner.group.settings, tried)
    for tie in winner.ties[:MAX_TIES]:  # one that lies elsewhere shows that the edge is no better
        found = dict(found.items() & edges(findings.info, tie.settings, tried).items())
    advice = ", and ".join(f"a {'higher' if end == 'high' else 'lower'} {axis}" for axis, end in sorted(found.items()))
    space = "search's range" if findings.info.objective else "grid"
    return [f"The choice lies at the edge of the {space}, so try {advice}."] if found else []


def _doubts(findings: Findings, choice: Choice) -> Iterator[str]:
    group, info = choice.recommended.group, findings.info
    record = choice.recommended.record
    if len(choice.groups) == 1:
        yield "no other configuration finished"
    elif group.seeds == 1:
        yield f"one seed cannot show how runs vary ({'rerun it with' if info.objective else 'add'} seed=0,1,2)"
    if info.objective and len(findings.trials) < FEW_SEARCHED:
        yield f"the search ran only {counted(len(findings.trials), 'trial')}"
    if group.diverged:
        yield f"it diverged with {group.diverged} of its {group.seeds} seeds"
    if missing := sum(each.status in ("failed", "skipped", "interrupted") for each in findings.trials):
        yield f"{counted(missing, 'trial')} gave no result"
    yield from _doubts_on_the_target(choice, info) if choice.fastest else _doubts_on_the_score(choice)
    curve = findings.curve_of(record)
    points = [*curve, *(winner.group.point for winner in (choice.fastest, choice.cheapest) if winner)]
    if marks := {mark for point in points if point for mark in point.marks} - {"extrapolated"}:
        yield f"some of its timings are {' or '.join(sorted(marks))}"
    limit = find_limit(curve)
    scaling = (limit.beyond or limit.paying).scaling if limit else None
    if scaling and scaling.interval and scaling.interval[0] < MIN_EFFICIENCY < scaling.interval[1]:
        yield "the efficiency may lie anywhere from {:.2f} to {:.2f}".format(*scaling.interval)


def _doubts_on_the_score(choice: Choice) -> Iterator[str]:
    group = choice.most_accurate.group
    other = min(twins(group, choice.groups), key=lambda twin: statistics.fmean(twin.qualities))
    own, others = (statistics.fmean(scores(each)) for each in (group, other))
    if abs(own - others) > 0.02 * abs(own):
        yield f"rounding alone takes the same training to {others:.4f} on {counted(other.settings.devices, 'device')}"


def _doubts_on_the_target(choice: Choice, info: SweepInfo) -> Iterator[str]:
    assert choice.fastest
    group, record = choice.fastest.group, choice.fastest.record
    if len(group.samples) < group.seeds:
        yield f"the fastest missed the target with {group.seeds - len(group.samples)} of its {group.seeds} seeds"
    rival = min((each for each in choice.groups if each.seconds), key=lambda each: statistics.fmean(each.seconds))
    if len(rival.samples) / rival.seeds < len(group.samples) / group.seeds:
        yield f"{group_name(rival, info)} is faster, but with only {len(rival.samples)} of its {rival.seeds} seeds"
    if record.samples_by(record.evaluations[0].step) > COARSE * statistics.fmean(group.samples):
        yield "evaluations are far apart, so the time to the target is a coarse upper bound (raise evals_per_epoch)"
