"""The keys of a job with `plan: auto`, and what that plan fills in where the job is silent."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from raydp.core.budget import AutoInfo, Limits
from raydp.core.command import placeholders_in
from raydp.core.errors import SettingError
from raydp.job import schema

AUTO_KEYS = ("objective", "budget", "within")
AXES = ("devices", "batch_size", "batch_per_device", "lr", "seed")
FIRST_BATCH = 64
SEEDS = 5
EVALUATIONS = 20  # in the length of a trial, so that the time to a target is known to a twentieth of that
START_SECONDS = 10  # about what it takes to start a replica and to load a small workload


def planned(
    keys: Mapping[str, Any], axes: dict[str, list[Any]], ranges: Collection[str]
) -> tuple[AutoInfo | None, dict[str, list[Any]], dict[str, Any]]:
    """Returns the limits of `plan: auto`, the axes with those that it adds, and the settings that it fills in.

    Another plan has no limits, and adds nothing. It raises `SettingError` if the keys do not suit the plan.
    """
    if keys.get("plan") != "auto":
        if key := next((key for key in AUTO_KEYS if keys.get(key)), None):
            elsewhere = " A search has its own, under `search:`." if keys.get("search") and key != "within" else ""
            raise SettingError(key, f"applies to plan: auto alone. Set that, or {key}=null.{elsewhere}")
        return None, axes, {}
    if keys.get("search") is not None:
        raise SettingError("plan", "auto and a search both choose the trials. Keep one of them, as with search=null.")
    if "seed" in ranges:
        raise SettingError("seed", "cannot be a range. List the seeds, as in [0, 1, 2].")
    keys = {**keys, **{axis: values[0] for axis, values in axes.items()}}
    opened, price = _open_axes(keys), keys.get("price_per_device_hour")
    axes = opened | axes | ({} if "seed" in axes else _default_seeds(keys))
    budget, within = (_checked_limits(name, keys.get(name), price) for name in ("budget", "within"))
    if conflict := _find_conflict(keys, axes, budget):
        raise conflict
    return AutoInfo(budget=budget, within=within, open_axes=tuple(opened)), axes, _default_keys(keys)


def _checked_limits(name: str, given: Mapping[str, Any] | None, price: float | None) -> Limits:
    """Returns the limits under the key `name`, which is `budget` or `within`."""
    values = {}
    for unit, value in (given or {}).items():
        if unit not in vars(Limits()):
            advice = "Give minutes of wall time, device_hours summed over the devices, or dollars."
            raise SettingError(f"{name}.{unit}", f"unknown key. {advice}")
        values[unit] = schema.checked(f"{name}.{unit}", value)
    if values.get("dollars") and not price:
        raise SettingError(f"{name}.dollars", "needs a price. Set price_per_device_hour, or give device_hours.")
    return Limits(**values)


def _open_axes(keys: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Returns the axes that the job leaves to the planner, each with the value to start from.

    A script has a batch size or a learning rate to choose only if its command has a placeholder for it.
    """
    given = {key for key, value in keys.items() if value is not None}
    usable = {"devices", *(placeholders_in(keys["command"]) if keys.get("command") else AXES)}
    if "batch_per_device" in given:
        given.add("batch_size")
    if "batch_per_device" in usable:
        usable.add("batch_size")
    with_sgd = not keys.get("command") and keys.get("optimizer", "sgd") == "sgd"
    lr = 1e-3 if not with_sgd else 0.03 if keys.get("momentum") else 0.1
    first = {"devices": 1, "batch_size": FIRST_BATCH, "lr": lr}
    return {axis: [value] for axis, value in first.items() if axis in usable - given}


def _default_seeds(keys: Mapping[str, Any]) -> dict[str, list[int]]:
    """Returns the axis of the seeds for close rivals, unless the job is a script that takes no seed."""
    if keys.get("command") and "seed" not in placeholders_in(keys["command"]):
        return {}
    return {"seed": [(keys.get("seed", 0) + turn) % 2**32 for turn in range(SEEDS)]}


def _default_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that a search for a target needs, and that the job has not set."""
    if keys.get("target_accuracy") is None:
        return {}
    defaults: dict[str, Any] = {"stop_at_target": True}
    if not (keys.get("command") or keys.get("evals_per_epoch") or keys.get("eval_steps")):
        if steps := min(filter(None, (keys.get("steps"), keys.get("max_steps"))), default=None):
            defaults["eval_steps"] = math.ceil(steps / EVALUATIONS)
        else:
            defaults["evals_per_epoch"] = min(math.ceil(EVALUATIONS / keys.get("epochs", 1)), 10**4)
    return {key: value for key, value in defaults.items() if keys.get(key) is None}


def _find_conflict(keys: Mapping[str, Any], axes: Mapping[str, list[Any]], budget: Limits) -> SettingError | None:
    """Returns the first reason why `plan: auto` cannot work with the job's other keys, if there is one."""
    if other := next((axis for axis, values in axes.items() if axis not in AXES and len(values) > 1), None):
        return SettingError(other, "plan: auto varies only devices, batch size, lr and seed. Fix it, or use a search.")
    if keys.get("objective") and keys.get("target_accuracy") is None:
        return SettingError("objective", f"{keys['objective']} needs a target. Set one, or remove the objective.")
    if keys.get("command") and not keys.get("metric"):
        return SettingError("plan", "auto needs a metric. Name one that the script prints, as in metric='val loss'.")
    if keys.get("max_concurrent", 1) > 1:
        return SettingError("max_concurrent", "plan: auto chooses each trial from those before it. Remove it.")
    devices = min(axes.get("devices") or [keys["devices"]])
    amount = budget.amount(keys.get("price_per_device_hour"))
    if (seconds := min(amount.seconds, amount.device_seconds / devices)) < START_SECONDS:
        problem = f"lasts for {seconds:.2g} s, which is too little for one trial, as starting one takes about"
        return SettingError("budget", f"{problem} {START_SECONDS} s. Raise it.")
    return None
