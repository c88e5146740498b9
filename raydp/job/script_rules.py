"""The rules for a job whose workload is the user's own script."""

import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from raydp.core.command import PLACEHOLDERS, joined, placeholders_in, secret_placeholders
from raydp.core.errors import SettingError, did_you_mean
from raydp.core.metric import Metric, direction_of, stored_name
from raydp.core.secrets import secrets_in
from raydp.core.settings import SCRIPT_SETTINGS, Settings

_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_LAUNCHERS = (
    "torchrun",
    "accelerate",
    "deepspeed",
    "mpirun",
    "srun",
    "torch.distributed.run",
    "torch.distributed.launch",
)
_SHELL_WORDS = ("|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1")
_BATCHES = ("batch_size", "batch_per_device")
_OWN_METRICS = ("steps", "samples_per_sec", "sec_per_epoch", "speedup", "scaling_efficiency", "restarts", "target")


def checked_command(value: Any) -> str:
    """Returns a command, given as text or as a list of words, as one line that starts with its file or with `-m`."""
    if isinstance(value, str):
        try:
            value = shlex.split(value.replace("\\\n", " "))
        except ValueError as error:
            raise SettingError("command", f"cannot be split into words: {str(error).lower()}.") from None
        if operator := next((word for word in value if word in _SHELL_WORDS), None):
            raise SettingError("command", f"has {operator}, but no shell runs it. Give only the script and its flags.")
    if not (isinstance(value, list | tuple) and all(isinstance(word, str) and "\0" not in word for word in value)):
        raise SettingError("command", "should be one line of text, such as `train.py --lr {lr}`.")
    words = list(value)
    if words and _PYTHON.fullmatch(words[0]):
        words = words[2:] if words[1:2] == ["-u"] else words[1:]
    first = words[1] if words[:1] == ["-m"] and words[1:] else next(iter(words), "")
    if first in _LAUNCHERS:
        raise SettingError("command", f"raydp takes the place of {first}. Leave it and its flags out.")
    if ".py " in first:
        raise SettingError("command", "is one quoted word. After `--`, write it without the quotes.")
    if re.match(r"\w+=", first):
        raise SettingError("command", f"cannot set a variable. Write env.{first.partition('=')[0]}=... beside it.")
    if not (first.endswith(".py") or (words[:1] == ["-m"] and all(map(str.isidentifier, first.split("."))))):
        raise SettingError("command", f"should start with a .py file or with `-m module`, not with {first!r}.")
    if placeholders_in(first):
        raise SettingError("command", "cannot have a placeholder in the script's own name.")
    for name in placeholders_in(command := joined(words)):
        if name not in PLACEHOLDERS and not name.startswith("args."):
            advice = did_you_mean({"learning_rate": "lr"}.get(name, name), PLACEHOLDERS)
            advice += f" For a value of your own, write {{args.{name}}}."
            raise SettingError(
                "command", f"{{{name}}} is no placeholder. {advice} For the text itself, write {{{{{name}}}}}."
            )
    return command


def checked_metric(value: str | Mapping[str, Any], higher_is_better: bool | None) -> Metric:
    """Returns the metric that a job gives by its name, or as `{pattern: ..., name: ...}`."""
    parts = {"name": value} if isinstance(value, str) else dict(value)
    if not (parts.keys() in ({"name"}, {"name", "pattern"}) and all(isinstance(each, str) for each in parts.values())):
        raise SettingError("metric", r"is a name, or has a pattern and a name: {pattern: 'Acc ([\d.]+)', name: acc}.")
    name, pattern = stored_name(parts["name"]), parts.get("pattern")
    if not 0 < len(name) <= 100 or name in _OWN_METRICS:
        raise SettingError("metric", f"{parts['name'][:100]!r} cannot be its name. Give another, with a pattern.")
    try:
        if pattern is not None and not re.compile(pattern).groups:
            raise SettingError("metric", r"its pattern needs a group around the number, as in 'Acc: ([\d.]+)'.")
    except re.error as error:
        raise SettingError("metric", f"its pattern is no regular expression: {error}.") from None
    if (higher_is_better := direction_of(name) if higher_is_better is None else higher_is_better) is None:
        raise SettingError("metric", f"{name} does not tell which way is better. Set higher_is_better: true or false.")
    return Metric(name=name, pattern=pattern, higher_is_better=higher_is_better)


def key_conflict(command: str, given: Collection[str], judged: bool) -> SettingError | None:
    """Returns the first problem between a command and the keys that its job sets or sweeps, if there is one."""
    used = placeholders_in(command)
    for key in given:
        setting = key.partition(".")[0]
        if (setting in vars(Settings()) or setting == "storage") and setting not in SCRIPT_SETTINGS:
            advice = f"Pass it to the script in the command. To sweep it, use {{args.{key}}} there, and set args.{key}."
            return SettingError(key, f"only raydp's own loop can honour it. {advice}")
        wanted = {"lr_scaling": ("lr",), "base_batch_size": ("lr",), **dict.fromkeys(_BATCHES, _BATCHES)}.get(
            key, (key,)
        )
        if (key.startswith("args.") or wanted[0] in PLACEHOLDERS) and key != "devices" and not set(wanted) & set(used):
            names = " or ".join(f"{{{name}}}" for name in wanted)
            return SettingError(key, f"the command never uses it. Put {names} after the script's flag for it.")
        if not judged and key in ("target_accuracy", "higher_is_better", "search"):
            return SettingError(key, "needs a metric. Name one that the script prints, as in metric='val loss'.")
    for name in used:
        if name in (*_BATCHES, "lr", "epochs", "steps") and not set(_BATCHES if name in _BATCHES else [name]) & set(
            given
        ):
            return SettingError(
                "command", f"has {{{name}}}, but the job sets no {'batch_size' if name in _BATCHES else name}."
            )
    return None


def script_conflict(settings: Settings) -> SettingError | None:
    """Returns the problem if one trial's settings do not suit its command."""
    used = placeholders_in(settings.command or "")
    for name in sorted(
        {name for name in used if name.startswith("args.")} ^ {f"args.{name}" for name in settings.args}
    ):
        if name in used:
            return SettingError("command", f"has {{{name}}}, but the job sets no {name}.")
        return SettingError(name, f"the command never uses it. Put {{{name}}} after the script's flag for it.")
    for name, flag in secret_placeholders(settings.command or "").items():
        value = settings.params().get(name)
        if isinstance(value, str) and secrets_in(value, flag) and not secrets_in(value, name):
            advice = f"Call it args.{flag.replace('-', '_')}, or raydp would store it."
            return SettingError(name, f"is a credential, under a name that does not say so. {advice}")
    if settings.batch_size and settings.batch_size % settings.devices:
        problem = f"{settings.batch_size} does not divide among {settings.devices} devices."
        return SettingError(
            "batch_size", f"{problem} Choose a multiple of every device count, or set batch_per_device."
        )
    if settings.lr_scaling != "none" and not settings.decides("batch_size"):
        return SettingError("lr_scaling", "needs to know the batch size. Set batch_size, and use it in the command.")
    return None
