"""Lists the reasons to distrust a sweep's recommendation, each as a clause of the answer."""

from collections.abc import Iterator

from raydp.analysis.choice import Choice, Winner
from raydp.analysis.configurations import Configuration
from raydp.analysis.findings import Findings
from raydp.analysis.limits import MIN_EFFICIENCY, find_limit
from raydp.core.messages import counted
from raydp.report.figures import figure, score_text, share

MIN_SEARCH_TRIALS = 10  # a search with fewer is thin evidence
COARSE = 0.4  # evaluations are too far apart if more than this fraction of the time to the target lies between them
WIDE_GAP = 0.02  # the fraction of a score by which the layouts of one training may differ without a remark


def doubts(findings: Findings, choice: Choice) -> Iterator[str]:
    """Yields each reason to distrust the recommendation."""
    chosen, info = choice.recommended.configuration, findings.info
    if sum(bool(each.records) for each in findings.configurations) == 1:
        yield "no other configuration finished"
    elif info.auto:
        if len(chosen.training.by_seed) == 1:
            placeholder = "" if chosen.settings.decides("seed") else " (pass {seed} to the script)"
            yield f"one seed cannot show how runs vary{placeholder}"
    elif len(chosen.trials) == 1:
        placeholder = "" if chosen.settings.decides("seed") else ", and pass {seed} to the script"
        verb = "rerun it with" if info.objective else "add"
        yield f"one seed cannot show how runs vary ({verb} seed=0,1,2{placeholder})"
    searched = sum(not record.sources for record in findings.trials)
    if info.objective and not info.auto and searched < MIN_SEARCH_TRIALS:
        yield f"the search ran only {counted(searched, 'trial')}"
    if chosen.training.diverged:
        yield f"it diverged in {share(findings.row(chosen), 'diverged_trials')} trials"
    if missing := sum(each.status in ("failed", "skipped", "interrupted") for each in findings.trials):
        yield f"{counted(missing, 'trial')} gave no result"
    record = choice.recommended.record
    if record.sources and (record.causes or findings.trained(record).causes):
        yield "it was trained on another device count, so the command will make other random draws"
    if not choice.for_target:
        yield from _score_doubts(findings, chosen)
    if choice.fastest:
        yield from _target_doubts(findings, choice.recommended if choice.for_target else choice.fastest)
    yield from _timing_doubts(findings, choice)


def _score_doubts(findings: Findings, best: Configuration) -> Iterator[str]:
    training = best.training
    top = max(findings.ranked, key=lambda each: each.training.quality)
    if top.training.quality > training.quality and top.training.diverging > training.diverging:
        row = findings.row(top)
        yield f"{row.name} scored better, but diverged in {share(row, 'diverged_trials')} trials"

    by_seed = [sorted(each.scores[training.metric] for each in records) for records in training.by_seed.values()]
    scores = max(by_seed, key=lambda scores: scores[-1] - scores[0])
    if scores[-1] - scores[0] > WIDE_GAP * abs(training.score):
        span = f"from {score_text(scores[0])} to {score_text(scores[-1])}"
        verdicts = [each.equivalence for each in training.records if each.trial.settings.devices > 1]
        if not (verdicts and all(each and not each.unchecked for each in verdicts)):
            yield f"its score ranges {span} between layouts, and no check has shown that they train alike"
        elif any(each and each.causes for each in verdicts):
            yield f"random draws take the same training {span}"
        else:
            yield f"rounding alone takes the same training {span}"


def _target_doubts(findings: Findings, winner: Winner) -> Iterator[str]:
    best, record = winner.configuration, winner.record
    rival = min((each for each in findings.ranked if each.seconds), key=lambda each: each.seconds or 0)
    row = findings.row(rival)
    looks_faster = figure(row, "pooled_time_to_target") != figure(findings.row(best), "pooled_time_to_target")
    if rival.success_rate < best.success_rate and looks_faster:
        yield f"{row.name} is faster, but reached the target in only {share(row, 'reached_trials')} trials"
    if winner.unsettled:
        yield f"the times vary too much to rule out {findings.row(winner.unsettled[0]).name}"
    samples = best.training.samples
    if record.samples_by(record.evaluations[0].step) > COARSE * sum(samples) / len(samples):
        by_epoch = record.epoch_samples and not record.trial.settings.eval_steps
        remedy = "" if record.script else " (raise evals_per_epoch)" if by_epoch else " (set a smaller eval_steps)"
        yield f"evaluations are far apart, so the time to the target is a coarse upper bound{remedy}"


def _timing_doubts(findings: Findings, choice: Choice) -> Iterator[str]:
    curve = findings.curve_of(findings.recommended)
    points = [*curve, *(winner.configuration.point for winner in (choice.fastest, choice.cheapest) if winner)]
    caveats = {caveat for point in points if point for caveat in point.caveats}
    if disturbed := caveats & {"simulated", "contended"}:
        yield f"some of its timings are {' or '.join(sorted(disturbed))}"
    if "socket_fallback" in caveats:
        yield "NCCL fell back to sockets between nodes that have a faster network"
    limit = find_limit(curve)
    interval = limit and limit.point.scaling and limit.point.scaling.interval
    if limit and interval and interval[0] < MIN_EFFICIENCY < interval[1]:
        low, high = (figure(findings.row(limit.point), f"scaling_efficiency_{end}") for end in ("low", "high"))
        yield f"the efficiency may lie anywhere from {low} to {high}"
