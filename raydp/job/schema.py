"""What a job may say, and errors that give the place, the value, the rule and the remedy."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, TypeAdapter, ValidationError

from raydp.core.errors import SettingError, did_you_mean
from raydp.core.identity import settings_that_affect
from raydp.core.secrets import redacted
from raydp.core.settings import Affects, Settings

MAX_TRIALS = 10_000


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError("should be a finite number")
    return value


def _variables(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    for name in value:
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
            raise ValueError(f"has {name!r}, which is not the name of an environment variable")
    return {name: str(item) if isinstance(item, int | float) else item for name, item in value.items()}


def _whole(**limits: Any) -> Any:
    return Annotated[int, Field(**limits), BeforeValidator(_not_boolean)]


def _real(**limits: Any) -> Any:
    return Annotated[float, Field(**limits), BeforeValidator(_not_boolean), AfterValidator(_finite)]


_COUNT = _whole(ge=1, le=2**40)
_TEXT = Annotated[str, Field(min_length=1)]

# The rest of a trial's settings need nothing beyond their type in `Settings`.
_TRIAL_RULES: dict[str, Any] = {
    "args": dict[str, JsonValue],
    "env": Annotated[dict[str, str], BeforeValidator(_variables)],
    "data": _TEXT | None,
    "devices": _whole(ge=1, le=2**16),
    "epochs": _whole(ge=1, le=10**6),
    "seed": _whole(ge=0, lt=2**32),
    "loader_workers": _whole(ge=0, le=256) | None,
    "max_restarts": _whole(ge=0),
    "lr": _real(gt=0),
    "momentum": _real(ge=0, lt=1),
    "weight_decay": _real(ge=0),
    "warmup_epochs": _real(ge=0),
    "grad_clip": _real(gt=0) | None,
    "evals_per_epoch": _whole(ge=1, le=10**4),
    "target_accuracy": _real() | None,
    "price_per_device_hour": _real(gt=0, le=10**6) | None,
    "checkpoint_seconds": _real(gt=0),
    "timeout_seconds": _real(ge=1, le=10**6),
    **dict.fromkeys(("train_samples", "test_samples", "cpus_per_device", "devices_per_node"), _COUNT | None),
    **dict.fromkeys(("batch_size", "batch_per_device", "micro_batch", "base_batch_size", "max_steps"), _COUNT | None),
}
_JOB_RULES: dict[str, Any] = {
    "name": Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")],
    "workload": _TEXT,
    "sweep": dict[str, Any],
    "max_concurrent": _whole(ge=1, le=1024),
    "storage": _TEXT | None,
    "plan": Literal["full", "factored"],  # each is a key of `planners.PLANNERS`
    "search": dict[str, Any] | None,
}
_SEARCH_RULES: dict[str, Any] = {
    "search.sampler": Literal["tpe", "random"],
    "search.trials": _whole(ge=1, le=MAX_TRIALS) | None,
    "search.minutes": _real(gt=0, le=10**7) | None,
    "search.objective": Literal["accuracy", "time_to_target", "cost_to_target"],
    "search.prune": bool,
}
TRIAL_KEYS = tuple(field.name for field in fields(Settings))

_OTHER_NAMES = {
    "learning_rate": "lr",
    "model": "workload",
    "dataset": "data",
    "batch": "batch_size",
    "steps": "max_steps",
    **dict.fromkeys(("eval_every", "eval_steps", "eval_interval"), "evals_per_epoch"),
    **dict.fromkeys(("gpus", "num_gpus", "num_workers", "workers", "replicas", "world_size"), "devices"),
}


@functools.cache
def _adapter(setting: str) -> TypeAdapter[Any]:
    return TypeAdapter((get_type_hints(Settings) | _TRIAL_RULES | _JOB_RULES | _SEARCH_RULES)[setting])


def checked(setting: str, value: Any) -> Any:
    """`value` in the type that `setting` takes. `args.NAME` and `env.NAME` are settings too."""
    group, dot, member = setting.partition(".")
    if dot and member and group in ("args", "env"):
        return checked(group, {member: value})[member]
    if setting not in TRIAL_KEYS and setting not in _JOB_RULES and setting not in _SEARCH_RULES:
        advice = did_you_mean(_OTHER_NAMES.get(setting, setting), (*TRIAL_KEYS, *_JOB_RULES))
        raise SettingError(
            setting, f"unknown key {'' if setting.isascii() else ascii(setting)}".strip() + f". {advice}"
        )
    if value is None and setting in ("args", "env", "sweep"):
        return {}
    try:
        return _adapter(setting).validate_python(value)
    except ValidationError as error:
        rule = re.sub(r"^(Input|String|Value error,) |, unable to .*", "", error.errors()[0]["msg"])
        rule = rule.replace("a valid dictionary", "`key: value` lines, indented below it")
        shown = "an empty value" if value is None else repr(redacted(value, setting))[:80]
        advice = ""
        if isinstance(value, list) and setting in TRIAL_KEYS:
            advice = " To try each of them, put it under `sweep:`."
        elif isinstance(value, dict) and "low" in value:
            advice = " Put a range under `sweep:`."
        elif isinstance(value, str) and "," in value:
            advice = " Write decimals with a point, and several values as [a, b] under `sweep:`."
        raise SettingError(setting, f"{shown} {rule}.{advice}") from None


def checked_axis(setting: str, values: Any) -> list[Any]:
    if setting in _JOB_RULES or setting in _SEARCH_RULES or setting in settings_that_affect(Affects.JUDGING):
        raise SettingError(setting, "holds for the whole sweep, so it cannot be an axis.")
    if isinstance(values, dict):
        member = next(iter(values), "NAME")
        raise SettingError(setting, f"an axis is a list. For one member, write `{setting}.{member}: [a, b]`.")
    results = [checked(setting, value) for value in (values if isinstance(values, list | tuple) else [values])]
    if not results:
        raise SettingError(setting, "an axis needs at least one value.")
    seen = set()
    for value in results:
        if (text := repr(value)) in seen:
            raise SettingError(
                setting, f"{redacted(value, setting)!r} is listed twice. To repeat a trial, make `seed` an axis."
            )
        seen.add(text)
    return results


def conflicts(settings: Settings) -> Iterator[SettingError]:
    """The rules that span several settings."""
    if settings.batch_size and settings.batch_per_device:
        yield SettingError("batch_per_device", "cannot be set with batch_size, the global batch. Keep one.")
    if settings.lr_scaling != "none" and not settings.base_batch_size:
        yield SettingError(
            "lr_scaling", f"{settings.lr_scaling} needs base_batch_size, the batch that lr was tuned at."
        )
    if settings.optimizer != "sgd" and (settings.momentum or settings.nesterov):
        setting = "momentum" if settings.momentum else "nesterov"
        yield SettingError(setting, f"applies to sgd alone, and optimizer is {settings.optimizer}. Remove it.")
    if settings.nesterov and not settings.momentum:
        yield SettingError("nesterov", "needs momentum above 0.")
    if settings.warmup_epochs > settings.epochs:
        yield SettingError("warmup_epochs", f"{settings.warmup_epochs:g} is more than epochs ({settings.epochs}).")
    if settings.stop_at_target and settings.target_accuracy is None:
        yield SettingError("stop_at_target", "needs target_accuracy.")
    if problem := accelerator_conflict(settings):
        yield problem


def accelerator_conflict(settings: Settings) -> SettingError | None:
    accelerator = settings.accelerator
    if accelerator == "auto":
        return None
    needed = {"nccl": "cuda", "xla": "xla", "shm": "cpu"}.get(settings.collective, accelerator)
    if needed != accelerator:
        return SettingError(
            "collective", f"{settings.collective} needs accelerator {needed}, not {accelerator}. Use auto."
        )
    if accelerator == "xla" and settings.precision in ("fp16", "fp64", "tf32"):
        return SettingError("precision", f"{settings.precision} is not available on xla. Use fp32 or bf16.")
    if accelerator == "cpu" and settings.precision == "tf32":
        return SettingError("precision", "tf32 needs a CUDA GPU. Use fp32.")
    if accelerator == "xla" and settings.compile:
        return SettingError("compile", "xla compiles every step by itself. Remove it.")
    return None
