"""Writes what the answer says about the device count: whether it changes the training, and how well it scales."""

from collections.abc import Iterator

from raydp.analysis.configurations import same_but_for_layout
from raydp.analysis.findings import Findings
from raydp.analysis.limits import Limit, find_limit, is_efficient
from raydp.analysis.scaling import ScalingPoint
from raydp.core.equivalence import CAUSES, Verdict, explanation, remedies
from raydp.core.identity import CANNOT_AFFECT_SPEED, trial_name
from raydp.core.messages import counted
from raydp.core.records import SweepInfo
from raydp.core.settings import Settings
from raydp.report.figures import figure

_PARTS = {
    "data": "loading data",
    "forward": "the forward pass",
    "loss": "computing the loss",
    "backward": "the backward pass",
    "allreduce": "the allreduce",
    "optimizer": "the optimizer's update",
    "other": "the code that runs between steps",
    "straggler": "waiting for a straggler",
}


def curve_name(settings: Settings, info: SweepInfo) -> str:
    """Returns the text that distinguishes the scaling curve of `settings` from the sweep's other curves."""
    labels = settings.labels(axis for axis in info.axes if axis not in CANNOT_AFFECT_SPEED)
    labels = {name: text for name, text in labels.items() if name not in ("devices", "lr")}
    if settings.batch_per_device:  # the global batch changes along the curve
        del labels["batch"]
        labels["batch_per_device"] = str(settings.batch_per_device)
    return trial_name(labels) or "the script's own batch"


def equivalence_paragraphs(findings: Findings) -> Iterator[str]:
    """Yields a paragraph if the device count changes the training, and one if that could not be checked."""
    ran = [each for each in findings.in_reading_order(findings.trials) if each.started]
    several = [each for each in ran if each.trial.settings.devices > 1]
    depends_on_batch = any(each.score_depends_on_batch for each in ran)
    layouts = {(each.trial.settings.devices, each.trial.settings.forward_batch) for each in ran}
    if differing := [each for each in several if each.causes]:
        causes = tuple(cause for cause in CAUSES if any(cause in each.causes for each in differing))
        where = "" if len(differing) == len(several) else " of some configurations"
        if all(each.trains_as_one_device for each in differing):
            opening = f"The device count changes the random draws{where}, as another seed would."
            meaning = "So the scores are pooled over device counts, and only the timings choose among them."
        else:
            opening = f"The device count changes the training{where}."
            meaning = "The scores are real, but on each device count they are those of a different training."
        if any(each.score_depends_on_devices for each in differing):
            meaning = (
                "The held-out loss depends on it too, and so cannot say which count is best. "
                "Only the fewest devices are ranked."
            )
        if depends_on_batch and len(layouts) > len(dict(layouts)):
            meaning = (
                "The held-out loss depends on the device count and on the batch size, and so can judge neither. "
                "Only the fewest devices at the largest batch are ranked."
            )
        why = explanation(Verdict(causes=causes), [each.trial.settings for each in differing])
        yield f"{opening} {meaning} {why}"
    elif depends_on_batch and len({size for _, size in layouts}) > 1:
        (remedy,) = remedies(["batch_loss"], (each.trial.settings for each in ran))
        yield (
            "The held-out loss depends on how many samples the model sees at once, so only the trials with the most "
            f"are ranked. {remedy}"
        )
    if not several and (timed := [each for each in findings.timings if each.causes]):
        why = explanation(Verdict(causes=timed[0].causes), [each.trial.settings for each in timed])
        yield f"On several devices, which were only timed, the steps would not be those of one. {why}"
    if reasons := [each.equivalence.unchecked for each in several if each.equivalence and each.equivalence.unchecked]:
        further = " in any other way" if differing else ""
        yield (
            f"It is not known whether the device count changes the training{further}, so a gap between device counts "
            f"may be luck or an easier loss. The check could not run: {reasons[0].splitlines()[0].rstrip('.')}."
        )


def scaling_paragraph(findings: Findings) -> str:
    """Returns the paragraph on how far the recommended trial scales, on what limits it, and on the remedy."""
    curve = findings.curve_of(findings.to_take)
    if not (limit := find_limit(curve)):
        needs = "undisturbed timings at" if len(curve) > 1 else "timings at"
        where = f" at {curve_name(curve[0].settings, findings.info)}" if len(findings.curves) > 1 else ""
        return f"Nothing is known of its scaling{where}, which needs {needs} two device counts."
    point, row = limit.point, findings.row(limit.point)
    text = f"At {curve_name(point.settings, findings.info)}, scaling" if len(findings.curves) > 1 else "Scaling"
    if point is limit.efficient:
        text += f" is still efficient at {point.devices} devices, the most that were timed: they are"
    else:
        verdict = "gains nothing" if is_efficient(point) else "is inefficient"
        text += f" {verdict} beyond {counted(limit.efficient.devices, 'device')}: {point.devices} are"
    baseline = next(each for each in curve if each.scaling)
    pooled = "pooled timings" if len(point.pooled) + len(baseline.pooled) > 2 else "each timed once"
    text += f" {figure(row, 'speedup')}× as fast as {figure(row, 'baseline_devices')},"
    sentences = [f"{text} an efficiency of {figure(row, 'scaling_efficiency')} ({pooled})."]
    if any("extrapolated" in each.caveats for each in (point, baseline)):
        sentences.append("That rests on timings of less than an epoch.")
    if point.has_own_batch and (batch := point.ran_with.global_batch) != (first := baseline.ran_with.global_batch):
        sentences.append(f"The global batch grows with the devices, from {first} to {batch}.")
    sentences.append(_why_another_count(findings, limit))
    if row.limit:
        fraction = figure(row, "main_limit_fraction")
        sentences.append(f"The main limit is {_PARTS[row.limit]}, which causes {fraction} of the lost time.")
        sentences.append(_remedy(row.limit, point))
    if "socket_fallback" in point.caveats:
        sentences.append("NCCL fell back to sockets between nodes that have a faster network, so mend that first.")
    if point.settings.collective == "shm":
        sentences.append(
            "The replicas exchanged gradients through shared memory on one host, and over a network the efficiency "
            "would differ. `raydp predict` with `--bandwidth` estimates that, and collective=gloo times what DDP uses."
        )
    return " ".join(filter(None, sentences))


def _why_another_count(findings: Findings, limit: Limit) -> str:
    """Returns why the recommendation does not have the device count that its scaling curve speaks for, if so."""
    choice, better = findings.choice, limit.efficient
    if not choice or (point := findings.points.get(choice.recommended.record.trial.key)) is None:
        return ""
    if findings.info.auto:  # its frontier shows what each count costs
        return ""
    chosen = choice.recommended.configuration
    slower = point.samples_per_sec < better.samples_per_sec
    if point.devices == better.devices or (choice.for_target and not (slower and point.devices > better.devices)):
        return ""
    key, count = same_but_for_layout(chosen.settings), counted(better.devices, "device")
    there = [each for each in findings.configurations if each.settings.devices == better.devices]
    twins = [each for each in there if same_but_for_layout(each.settings) == key]
    opening = f"The recommendation keeps {counted(point.devices, 'device')}, because"
    if chosen.settings.batch_per_device:
        return f"{opening} on {count} the global batch differs, and so does the training."
    if not twins:
        return f"{opening} its settings were not trained on {count}. Try devices={better.devices}."
    if not any(each.records for each in twins):
        return f"{opening} its settings gave no score on {count}."
    if any(each.training is chosen.training for each in twins) or not any(each.ranked for each in twins):
        return ""  # another sentence has said why
    return f"{opening} on {count} the result was worse."


def _remedy(part: str, point: ScalingPoint) -> str:
    """Returns what to do about the part of the step that loses the most time at `point`."""
    settings = point.settings
    larger = f"The usual remedy is a larger {'batch_per_device' if settings.batch_per_device else 'batch_size'}"
    larger = larger if settings.decides("batch_size") else "The usual remedy is a larger batch"
    if part == "data" and settings.command:
        return "Give the DataLoader more num_workers, and each rank the cores to run them."
    if part == "other":
        return f"Every rank runs that code once a step, however small its batch. {larger}, and so fewer steps."
    if part == "data":
        return "Keep the data in tensors, or give each replica more loader_workers and the cores to run them."
    if part == "optimizer":
        return f"Every replica updates all the parameters, however small its batch. {larger}, and so fewer updates."
    if part == "allreduce":
        shared_memory = settings.accelerator == "cpu" and settings.collective == "gloo" and not settings.command
        other = ", or fewer nodes" if point.nodes > 1 else ", or collective=shm" if shared_memory else ""
        return f"{larger}, which exchanges gradients less often{other}."
    if part == "straggler" and any("uneven" in each.caveats for each in point.pooled):
        return "Choose a batch size that divides evenly among the devices."
    if part == "straggler":
        return "Look for a slower device, for other work on its node, or for samples of very different sizes."
    if settings.share_devices:
        return "The replicas share a device. Give each its own, without share_devices."
    if point.ran_with.batch_per_device:
        return "The devices slow each other down. Spread them over more nodes with devices_per_node."
    return f"That part does not shrink with the per-device batch. {larger}, which gives each device more work."
