"""Decides which of a workload's metrics judges its trials, and which way is better."""

from typing import Any

from raydp.core.errors import InputError, did_you_mean
from raydp.core.metric import HELD_OUT, direction_of, stored_name
from raydp.training.loaded_workload import LoadedWorkload


def judged_by(workload: LoadedWorkload) -> dict[str, Any]:
    """Returns the fields of `TrialStarted` that say what judges. It raises if the job's metric or target is wrong."""
    settings, names = workload.settings, [*workload.metrics(), "perplexity"]
    splits = [split for split in HELD_OUT if split in workload.loaders]
    if not settings.metric:
        ranked = [name for name in ("score", "accuracy", "loss") if name in names]
        _check_target(workload, ranked[0], names)
        metrics = tuple(f"{split}_{name}" for split in HELD_OUT for name in ranked)
        return {"metrics": metrics, "higher_is_better": workload.definition.higher_is_better}
    choices = {f"{split}_{name}": ([split], name) for split in splits for name in names}
    choices |= {name: (splits, name) for name in names}
    if settings.metric not in choices:
        if (split := settings.metric.partition("_")[0]) in HELD_OUT and split not in splits:
            raise InputError(f"metric: the workload has no {split} set. Write the metric's name alone.")
        advice = did_you_mean(settings.metric, set(names))
        raise InputError(f"metric: the workload has no metric {settings.metric}. {advice}")
    splits, name = choices[settings.metric]
    _check_target(workload, name, names)
    metrics = tuple(f"{split}_{name}" for split in splits)
    return {"metrics": metrics, "higher_is_better": _higher_is_better(workload, name), "metric_is_named": True}


def _higher_is_better(workload: LoadedWorkload, name: str) -> bool:
    answers = (
        workload.settings.higher_is_better,
        workload.definition.higher_is_better if name == "score" else direction_of(name),
        getattr(_own_metrics(workload).get(name), "higher_is_better", None),  # a torchmetrics object knows
    )
    if (answer := next((each for each in answers if each is not None), None)) is None:
        raise InputError(f"metric: {name} does not tell which way is better. Set higher_is_better: true or false.")
    return bool(answer)


def _check_target(workload: LoadedWorkload, name: str, names: list[str]) -> None:
    if (target := workload.settings.target_accuracy) is None:
        return
    if name == "loss" and not workload.settings.metric:
        raise InputError(f"target: this workload has no accuracy. Set metric to one of {', '.join(names)}.")
    if name == "accuracy" and name not in _own_metrics(workload) and not 0 < target <= 1:
        raise InputError(f"target: {target:g} is not between 0 and 1. Write 80% as 0.8.")


def _own_metrics(workload: LoadedWorkload) -> dict[str, Any]:
    return {stored_name(str(name)): metric for name, metric in (workload.definition.metrics or {}).items()}
