"""The rules for a job's keys. An error gives the value, the rule that it breaks, and the remedy."""

import functools
import re
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, TypeAdapter, ValidationError

from raydp.core.budget import Limits
from raydp.core.errors import SettingError, did_you_mean
from raydp.core.identity import settings_that_affect
from raydp.core.secrets import redacted
from raydp.core.settings import Affects, Settings
from raydp.job.script_rules import checked_command, script_conflict
from raydp.job.search import Search

MAX_TRIALS = 10_000
SECTIONS = ("search", "budget", "within")  # keys with options of their own, which an override sets as `key.option`
# The settings of raydp's own loop that say one thing in different units.
SAME_PURPOSE = {
    "the length of the training": ("epochs", "steps", "samples"),
    "the length of the warm-up": ("warmup_epochs", "warmup_steps", "warmup_ratio"),
    "the time between evaluations": ("evals_per_epoch", "eval_steps"),
}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _environment(value: Any) -> Any:
    """Checks the names of environment variables, and turns numbers among their values into text."""
    if not isinstance(value, dict):
        return value
    for name in value:
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
            raise ValueError(f"has {name!r}, which is not the name of an environment variable")
    return {name: str(item) if isinstance(item, int | float) else item for name, item in value.items()}


def _two_betas(value: Any) -> Any:
    if not (isinstance(value, list | tuple) and len(value) == 2):
        raise ValueError("should be a pair such as [0.9, 0.95], and an axis a list of such pairs")
    return value


def _whole_if_possible(value: float) -> float:
    return int(value) if value.is_integer() else value


def _integer(**limits: Any) -> Any:
    return Annotated[int, Field(**limits), BeforeValidator(_not_boolean)]


def _real(**limits: Any) -> Any:
    return Annotated[float, Field(allow_inf_nan=False, **limits), BeforeValidator(_not_boolean)]


_COUNT = _integer(ge=1, le=2**40)
_BETA: Any = _real(ge=0, lt=1)
_TEXT = Annotated[str, Field(min_length=1)]

# A setting that is not listed here is checked against its type in `Settings`.
_TRIAL_RULES: dict[str, Any] = {
    "args": dict[str, JsonValue],
    "env": Annotated[dict[str, str], BeforeValidator(_environment)],
    "data": _TEXT | None,
    "devices": _integer(ge=1, le=2**16),
    "epochs": Annotated[_real(gt=0, le=10**6), AfterValidator(_whole_if_possible)],
    "seed": _integer(ge=0, lt=2**32),
    "loader_workers": _integer(ge=0, le=256) | None,
    "max_restarts": _integer(ge=0),
    "lr": _real(gt=0),
    "momentum": _real(ge=0, lt=1),
    "weight_decay": _real(ge=0),
    "warmup_epochs": _real(ge=0),
    "warmup_steps": _integer(ge=0, le=2**40) | None,
    "warmup_ratio": _real(ge=0, le=1) | None,
    "min_lr_ratio": _real(ge=0, le=1) | None,
    "betas": Annotated[list[_BETA], BeforeValidator(_two_betas)] | None,
    "eps": _real(gt=0) | None,
    "grad_clip": _real(gt=0) | None,
    "evals_per_epoch": _integer(ge=1, le=10**4),
    "target_accuracy": _real() | None,
    "price_per_device_hour": _real(gt=0, le=10**6) | None,
    "checkpoint_seconds": _real(gt=0),
    "timeout_seconds": _real(ge=1, le=10**6),
    **dict.fromkeys(("train_samples", "test_samples", "cpus_per_device", "devices_per_node"), _COUNT | None),
    **dict.fromkeys(("batch_size", "batch_per_device", "base_batch_size", "max_steps"), _COUNT | None),
    **dict.fromkeys(("steps", "samples", "eval_steps", "micro_batch"), _COUNT | None),
}
_JOB_RULES: dict[str, Any] = {
    "name": Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")],
    "workload": _TEXT,
    "metric": _TEXT | dict[str, Any] | None,
    "higher_is_better": bool | None,
    "sweep": dict[str, Any],
    "max_concurrent": _integer(ge=1, le=1024),
    "storage": _TEXT | None,
    "plan": Literal["full", "factored", "auto"],  # each is a key of `planners.PLANNERS`
    "search": dict[str, Any] | None,
    "objective": Literal["time_to_target", "cost_to_target"] | None,
    **dict.fromkeys(("budget", "within"), dict[str, Any] | None),
}
_SEARCH_RULES: dict[str, Any] = {
    **{f"search.{name}": hint for name, hint in get_type_hints(Search).items()},
    "search.trials": _integer(ge=1, le=MAX_TRIALS) | None,
    "search.minutes": _real(gt=0, le=10**7) | None,
}
_LIMIT_RULES: dict[str, Any] = {
    f"{group}.{unit}": _real(gt=0, le=10**9) | None for group in ("budget", "within") for unit in vars(Limits())
}
_RULES = get_type_hints(Settings) | _TRIAL_RULES | _JOB_RULES | _SEARCH_RULES | _LIMIT_RULES
TRIAL_KEYS = tuple(vars(Settings()))

_SYNONYMS = {
    "learning_rate": "lr",
    "model": "workload",
    "dataset": "data",
    "batch": "batch_size",
    "script": "command",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_per_device",
    "lr_scheduler_type": "schedule",
    "max_grad_norm": "grad_clip",
    "adam_epsilon": "eps",
    "greater_is_better": "higher_is_better",
    **dict.fromkeys(("adam_beta1", "adam_beta2", "beta1", "beta2"), "betas"),
    **dict.fromkeys(("eval_every", "eval_interval"), "eval_steps"),
    **dict.fromkeys(("gpus", "num_gpus", "num_workers", "workers", "replicas", "world_size"), "devices"),
}
_ACCUMULATION = (
    "To accumulate gradients, set batch_size to the samples of one optimizer step, and micro_batch to those of one "
    "forward pass."
)


@functools.cache
def _adapter(setting: str) -> TypeAdapter[Any]:
    return TypeAdapter(_RULES[setting])


def checked(setting: str, value: Any) -> Any:
    """Returns `value` in the type that `setting` takes, or raises `SettingError`.

    `args.NAME` and `env.NAME` count as settings too.
    """
    group, dot, member = setting.partition(".")
    if dot and member and group in ("args", "env"):
        return checked(group, {member: value})[member]
    if setting not in _RULES:
        problem = "unknown key" if setting.isascii() else f"unknown key {setting!a}"  # shows look-alike characters
        advice = did_you_mean(_SYNONYMS.get(setting, setting), {*TRIAL_KEYS, *_JOB_RULES})
        raise SettingError(setting, f"{problem}. {_ACCUMULATION if 'accum' in setting else advice}")
    if value is None and setting in ("args", "env", "sweep"):
        return {}
    if setting == "micro_batch" and value == "auto":
        return value
    if setting == "command" and value is not None:
        return checked_command(value)
    try:
        return _adapter(setting).validate_python(value)
    except ValidationError as error:
        rule = re.sub(r"^(Input|String|Value error,) |, unable to .*", "", error.errors()[0]["msg"])
        rule = rule.replace("a valid dictionary", "`key: value` lines, indented below it")
        shown = "an empty value" if value is None else repr(redacted(value, setting))[:80]
        advice = ""
        if isinstance(value, list) and setting in TRIAL_KEYS and setting not in ("betas", *_JOB_RULES):
            advice = " To try each of them, put it under `sweep:`."
        elif setting in ("budget", "within"):
            rule, advice = "needs a unit", " Write {device_hours: 2}, {minutes: 30} or {dollars: 50}."
        elif isinstance(value, dict) and "low" in value:
            advice = " Put a range under `sweep:`."
        elif isinstance(value, str) and "," in value:
            advice = " Write decimals with a point, and several values as [a, b] under `sweep:`."
        elif value == "auto" and setting in ("devices", "batch_size", "lr"):
            advice = " To have it chosen, leave it out and set plan: auto."
        elif isinstance(value, str) and setting == "micro_batch":
            advice = " To have the size found, write auto."
        raise SettingError(setting, f"{shown} {rule}.{advice}") from None


def checked_axis(setting: str, values: Any) -> list[Any]:
    """Returns the values of an axis, each in the type that `setting` takes. A single value is an axis of one."""
    if setting in (*_JOB_RULES, *_SEARCH_RULES, *_LIMIT_RULES, *settings_that_affect(Affects.JUDGING), "command"):
        raise SettingError(setting, "holds for the whole sweep, so it cannot be an axis.")
    if isinstance(values, dict) and setting not in ("args", "env"):
        raise SettingError(setting, "an axis is a list, and a range has low and high, as in {low: 1e-3, high: 1}.")
    if isinstance(values, dict):
        member = next(iter(values), "NAME")
        raise SettingError(setting, f"an axis is a list. For one member, write `{setting}.{member}: [a, b]`.")
    results = [checked(setting, value) for value in (values if isinstance(values, list | tuple) else [values])]
    if not results:
        raise SettingError(setting, "an axis needs at least one value.")
    if setting == "micro_batch" and "auto" in results:
        raise SettingError(setting, "auto holds for the whole sweep, so it cannot be on an axis.")
    seen = set()
    for value in results:
        if repr(value) in seen:
            shown = redacted(value, setting)
            raise SettingError(setting, f"{shown!r} is listed twice. To repeat a trial, make `seed` an axis.")
        seen.add(repr(value))
    return results


def checked_range(setting: str, value: dict[str, Any]) -> tuple[list[Any], bool]:
    """Returns the two ends of a range, and whether it is on a log scale."""
    if unknown := value.keys() - {"low", "high", "log"}:
        raise SettingError(setting, f"a range has low, high and log, and no {min(unknown)}.")
    ends: list[Any] = [value.get("low"), value.get("high")]
    if None not in ends:
        ends = [checked(setting, end) for end in ends]
    if not all(type(end) in (int, float) and abs(end) < 1e300 for end in ends):
        raise SettingError(setting, "a range needs two numbers, as in {low: 1e-3, high: 1}. Or list values as [a, b].")
    (low, high), log = ends, value.get("log", setting == "lr")
    if not isinstance(log, bool):
        raise SettingError(setting, f"log is true or false, not {log!r}.")
    if low >= high:
        raise SettingError(setting, f"low ({low:g}) has to be below high ({high:g}).")
    if log and low <= 0:
        raise SettingError(setting, f"a log scale cannot start at {low:g}. Raise low, or set log: false.")
    return ends, log


def checked_search_option(name: str, value: Any) -> Any:
    """Returns `value` in the type that the option `name` of `search:` takes."""
    if name not in (known := vars(Search())):
        raise SettingError(name, f"unknown key. {did_you_mean(name.removeprefix('n_'), known)}")
    return checked(f"search.{name}", value)


def find_conflict(settings: Settings) -> SettingError | None:
    """Returns the first problem with settings that are valid one by one but not together, if there is one."""
    if settings.batch_size and settings.batch_per_device:
        return SettingError("batch_per_device", "cannot be set with batch_size, the global batch. Keep one.")
    if (scaling := settings.lr_scaling) != "none" and not settings.base_batch_size:
        return SettingError("lr_scaling", f"{scaling} needs base_batch_size, the batch that lr was tuned at.")
    if settings.optimizer != "sgd" and (settings.momentum or settings.nesterov):
        setting = "momentum" if settings.momentum else "nesterov"
        return SettingError(setting, f"applies to sgd alone, and optimizer is {settings.optimizer}. Remove it.")
    if settings.nesterov and not settings.momentum:
        return SettingError("nesterov", "needs momentum above 0.")
    if settings.optimizer == "sgd" and (of_adam := settings.changed(("betas", "eps"))):
        return SettingError(of_adam[0], "applies to adam and adamw alone, and optimizer is sgd.")
    if settings.stop_at_target and settings.target_accuracy is None:
        return SettingError("stop_at_target", "needs a target.")
    return (script_conflict if settings.command else _length_conflict)(settings) or accelerator_conflict(settings)


def _length_conflict(settings: Settings) -> SettingError | None:
    """Returns the problem if a span of the training is given in two ways, or the warm-up is longer than all of it."""
    for what, names in SAME_PURPOSE.items():
        if len(given := settings.changed(names)) > 1:
            return SettingError(given[1], f"cannot be set with {given[0]}, as both give {what}. Keep one.")
    if settings.decides("epochs") and settings.warmup_epochs > settings.epochs:
        return SettingError("warmup_epochs", f"{settings.warmup_epochs:g} is more than epochs ({settings.epochs}).")
    if settings.steps and (settings.warmup_steps or 0) > settings.steps:
        return SettingError("warmup_steps", f"{settings.warmup_steps} is more than steps ({settings.steps}).")
    return None


def accelerator_conflict(settings: Settings) -> SettingError | None:
    """Returns the problem if a setting does not work on the accelerator. With `auto`, nothing is known yet."""
    accelerator, collective = settings.accelerator, settings.collective
    needed = {"nccl": "cuda", "xla": "xla", "shm": "cpu"}.get(collective, accelerator)
    if accelerator not in ("auto", needed):
        return SettingError("collective", f"{collective} needs accelerator {needed}, not {accelerator}. Use auto.")
    if settings.command and accelerator == "xla":
        return SettingError("accelerator", "a script can run on cuda or cpu, and not on xla.")
    if settings.command and accelerator == "cuda" and settings.share_devices:
        return SettingError("share_devices", "a script expects a GPU of its own for each rank. Remove it.")
    if accelerator == "xla" and settings.precision in ("fp16", "fp64", "tf32"):
        return SettingError("precision", f"{settings.precision} is not available on xla. Use stock, fp32 or bf16.")
    if accelerator == "cpu" and settings.precision == "tf32":
        return SettingError("precision", "tf32 needs a CUDA GPU. Use stock.")
    if accelerator == "xla" and settings.compile:
        return SettingError("compile", "xla compiles every step by itself. Remove it.")
    return None
