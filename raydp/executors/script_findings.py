"""Works out, at the end of an attempt, what a script really did and what it does wrong."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raydp.cluster.script_messages import RankResult
from raydp.core.script_facts import Fault, ScriptFacts
from raydp.core.settings import Settings
from raydp.executors.script_steps import ScriptSteps
from raydp.probe.channel import PARTS

SAME_RATE = 0.01  # the fraction by which two learning rates may differ
_TOLD_BY_THE_PROBE: tuple[Fault, ...] = ("same_order", "left_in_eval_mode", "keeps_gradients", "detects_anomalies")


def script_facts(
    settings: Settings, steps: ScriptSteps, results: Sequence[RankResult], last_values: Sequence[float]
) -> ScriptFacts:
    """Returns the facts of an attempt. `last_values` has the metric's last value on each rank that printed it."""
    facts = results[0].report.facts
    differs = len(last_values) > 1 and not math.isclose(min(last_values), max(last_values), rel_tol=1e-3)
    alone = len(results) > 1 and facts.get("has_process_group") is False
    found: dict[Fault, object] = {
        "not_distributed": alone,
        "same_samples": not alone and steps.same_inputs and all(steps.same_inputs),
        "weights_differ": not alone and steps.same_weights and not any(steps.same_weights[-2:]),
        "syncs_every_pass": len(results) > 1 and steps.syncing_often > len(steps) / 2,
        "lr_unused": settings.decides("lr") and _never_had(settings.effective_lr, steps.rates, facts),
        **{name: facts.get(name) for name in _TOLD_BY_THE_PROBE},
        "metric_differs": not alone and differs and all(map(math.isfinite, last_values)),
    }
    return ScriptFacts(
        batch_size=_most_common(steps.batch_sizes),
        micro_batches=_most_common(steps.micro_batches),
        lr=max(steps.rates, default=None),
        faults=tuple(name for name, applies in found.items() if applies),
        names_seen=() if last_values else results[0].names_seen,
        metric_line=next(filter(None, (each.metric_line for each in results)), None),
        stopped=bool(facts.get("stopped")),
        **(_off_the_clock(steps, results) if len(steps) else {}),
    )


def unmeasured(steps: ScriptSteps, results: Sequence[RankResult]) -> Iterator[str]:
    """Yields a note for each figure that is absent, or that rests on an assumption, with the reason."""
    if reason := next(filter(None, (each.report.facts.get("broken") for each in results)), None):
        yield f"The probe had to turn itself off, so steps and speed are not known: {reason}."
    elif not len(steps):
        yield (
            "No step of a torch.optim optimizer was seen in the script's own process, so steps and speed are not "
            "known. A script that starts its own workers has to use torchrun's variables instead."
        )
    elif not steps.samples_by(len(steps)):
        yield "No DataLoader and no tensor going into a model was seen, so the batch size and the speed are not known."
    elif not steps.has_loader:
        yield (
            "The script has no DataLoader. So a sample is a row of its model's first input, there are no epochs, and "
            "the time to make a batch is not told apart."
        )
    if len(steps) and not steps.rates:
        yield "The optimizer keeps its learning rate on the GPU, where it cannot be read without waiting."
    if len(counts := {each.steps for each in results}) > 1:
        yield f"The ranks took different numbers of steps, so only the first {min(counts):,} are measured."


def shared_files(changed_originals: Sequence[str]) -> Iterator[str]:
    """Yields a note if the script wrote outside its copy. Only its user knows whether that is just a cache."""
    if changed_originals:
        yield (
            f"The script writes to {', '.join(changed_originals[:3])}, which all trials share. If it resumes from a "
            "checkpoint there, they are not independent. Give it {output_dir} for its own files."
        )


def _most_common(counts: Counter[int]) -> int | None:
    return max(counts, key=lambda value: (counts[value], value), default=None) or None


def _never_had(lr: float, used: set[float], facts: Mapping[str, Any]) -> bool:
    """Returns whether no step used `lr`. A schedule that it was given to may stay below it, as in a short warm-up."""
    if not used or any(math.isclose(lr, rate, rel_tol=SAME_RATE) for rate in used):
        return False
    was_given = any(math.isclose(lr, rate, rel_tol=SAME_RATE) for rate in facts.get("declared_rates", ()))
    return not (was_given and len(used) > 1 and max(used) < lr)


def _off_the_clock(steps: ScriptSteps, results: Sequence[RankResult]) -> dict[str, Any]:
    """Returns the seconds of start-up, evaluation and saving, with what the script did after its last step."""
    first = results[0].report
    last = dict(zip(PARTS, first.facts.get("last_seconds", ()), strict=False))
    saving = last.pop("saving", 0.0)
    evaluation = sum(last.values()) if first.facts.get("evaluated_last") else 0.0
    exiting = first.exit.at - first.facts["finished_at"] if first.exit and "finished_at" in first.facts else 0.0
    ending = 0.0 if first.facts.get("stopped") else sum(last.values()) - evaluation + exiting
    return {
        "startup_seconds": first.facts["training_began_at"] - first.facts["launched_at"] + ending,
        "evaluation_seconds": steps.evaluation_seconds + evaluation,
        "saving_seconds": steps.saving_seconds + saving,
    }
