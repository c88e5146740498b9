"""Decides when two trials count as the same. No other module compares settings.

Only `Trial.key` is stored. If a fix has to change a key, `identify` goes on returning the old one for stored trials.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from raydp.core.command import shown_command
from raydp.core.records import Trial
from raydp.core.secrets import HIDDEN, redacted, redacted_apart, redacted_by_first_rule
from raydp.core.settings import Affects, Settings
from raydp.core.spec import Source

T = TypeVar("T")
EarlierTrials = Mapping[str, Settings | None]  # by key, with the settings as they were stored if the trial has ended

_DEFAULTS = vars(Settings())


def settings_that_affect(what: Affects) -> frozenset[str]:
    """Returns the names of the settings that declare any of the flags in `what`."""
    return frozenset(name for name, hint in Settings.__annotations__.items() if hint.__metadata__[0] & what)


# The layout is where a trial runs. It changes the speed, but not the steps that are taken.
LAYOUT = settings_that_affect(Affects.SPEED) - settings_that_affect(Affects.TRAINING)
CANNOT_AFFECT_SPEED = _DEFAULTS.keys() - settings_that_affect(Affects.SPEED | Affects.SPEED_IF_SET)
CANNOT_AFFECT_RESULT = settings_that_affect(Affects.JUDGING | Affects.OPERATION)
_ON_OR_OFF, _DATA = settings_that_affect(Affects.SPEED_IF_SET), sorted(settings_that_affect(Affects.DATA))


def identify(
    settings: Settings,
    axes: Collection[str],
    source: Source,
    timing: bool = False,
    earlier: EarlierTrials | None = None,
) -> Trial:
    """Returns the key and the name of the trial that trains `source` with `settings`, in a sweep over `axes`.

    With `timing`, it is a timing run, whose key is the same for all the trials whose speed it measures. `earlier` has
    the trials of the same module in a sweep that is being resumed, which keep the keys that they were stored under.
    """
    shown = shown_settings(settings, axes)
    labels = {axis: text for axis, text in shown.labels(axes).items() if not (timing and axis in CANNOT_AFFECT_SPEED)}
    keyed, prefix, suffix = (_for_speed(settings), "timing ", "-timing") if timing else (settings, "", "")
    key = _first_trial_key(keyed, axes, source) + suffix
    if not (earlier and key in earlier and _may_have_env(earlier[key], shown.env)):
        key = _trial_key(keyed, axes, source) + suffix
    return Trial(key=key, name=prefix + trial_name(labels)[:240], settings=shown, timing=timing)


def shown_settings(settings: Settings, axes: Collection[str]) -> Settings:
    """Returns `settings` with their secrets hidden. Those on one of the `axes` can still be told apart."""
    return Settings(**_hiding(settings, axes, fixed=redacted, varied=redacted_apart))


def with_shown_values(stored: Trial, current: Trial) -> Trial:
    """Returns the `stored` identity of a trial, with the values that may be hidden as `current` shows them."""
    shown = {name: vars(current.settings)[name] for name in ("args", "env", "data")}
    settings = dataclasses.replace(stored.settings, **shown)
    return stored if settings == stored.settings else dataclasses.replace(stored, name=current.name, settings=settings)


def derived(trial: Trial) -> Trial:
    """Returns the identity of a record that is derived for `trial` without training it.

    Its key differs from the trial's, so that resuming with `plan=full` still trains that trial.
    """
    return dataclasses.replace(trial, key=f"{trial.key}-derived", name=f"{trial.name} (derived)")


def trial_name(labels: Mapping[str, str]) -> str:
    """Returns labels as one line, such as `devices=2 batch=256 lr=0.1`."""
    return " ".join(f"{name}={value}" for name, value in labels.items())


def training_key(settings: Settings, also: Collection[str] = ()) -> str:
    """Returns a key that is equal for trials that take the same steps, on any layout.

    The settings named in `also` have to be equal too.
    """
    return _key(settings, ignoring=(LAYOUT | CANNOT_AFFECT_RESULT).difference(also))


def group_by_training(items: Iterable[tuple[Settings, T]]) -> list[list[T]]:
    """Groups the items whose settings differ in the layout alone, so that one training can stand for them all."""
    groups: dict[str, list[T]] = {}
    for settings, item in items:
        groups.setdefault(training_key(settings, also=CANNOT_AFFECT_RESULT), []).append(item)
    return list(groups.values())


def configuration_key(settings: Settings, axes: Iterable[str]) -> str:
    """Returns a key that is equal for trials that differ in their seed alone."""
    labels = settings.labels(axis for axis in axes if axis != "seed")  # an axis such as max_restarts counts too
    return _key(settings, ignoring=CANNOT_AFFECT_RESULT | {"seed"}) + trial_name(labels)


def speed_key(settings: Settings, ignoring: Iterable[str] = ()) -> str:
    """Returns a key that is equal for trials whose speed can differ only through `devices` and `ignoring`."""
    return _text(vars(_for_speed(settings)) | dict.fromkeys(("devices", *ignoring)))


def data_key(settings: Settings, also: Iterable[str] = ()) -> str:
    """Returns a key that is equal for trials that load the same workload, and agree in the settings `also`."""
    return _text([vars(settings)[name] for name in (*_DATA, *also)])


def _key(settings: Settings, ignoring: Iterable[str]) -> str:
    batch = {"batch_size": settings.global_batch, "batch_per_device": None}
    return _text(vars(settings) | batch | dict.fromkeys(ignoring))


def _text(values: Any) -> str:
    """Returns text that is equal for equal values, in whatever order their members were written."""
    return json.dumps(values, sort_keys=True)


def _for_speed(settings: Settings) -> Settings:
    """Returns `settings` with a neutral value wherever the value cannot affect the speed."""
    neutral: dict[str, Any] = {name: _DEFAULTS[name] for name in CANNOT_AFFECT_SPEED}
    neutral |= {name: float(bool(vars(settings)[name])) for name in _ON_OR_OFF}
    return dataclasses.replace(settings, **neutral)


def _hiding(
    settings: Settings, axes: Collection[str], fixed: Callable[[Any, str], Any], varied: Callable[[Any, str], Any]
) -> dict[str, Any]:
    """Returns the settings by name, after `varied` has hidden the secrets on `axes`, and `fixed` all the others."""
    values = vars(settings) | {"data": (varied if "data" in axes else fixed)(settings.data, "data")}
    values["command"] = settings.command and shown_command(settings.command)
    for group in ("args", "env"):
        values[group] = {
            name: (varied if group in axes or f"{group}.{name}" in axes else fixed)(value, name)
            for name, value in values[group].items()
        }
    return values


def _trial_key(settings: Settings, axes: Collection[str], source: Source) -> str:
    # A fixed secret in `env` is left out, so that a renewed credential changes nothing.
    values = vars(settings) | {"env": _hiding(settings, axes, fixed=redacted, varied=lambda value, _: value)["env"]}
    function = f"{source.module}:{source.function}" if source.shares_digest else source.function
    return _hash(values, axes, function, source.digest)


def _first_trial_key(settings: Settings, axes: Collection[str], source: Source) -> str:
    """Returns the key that the first releases gave a trial. It must never change.

    It differs from today's only for some variables in `env`, and where several modules have one digest.
    """
    values = dict(vars(settings))
    if not any(axis.partition(".")[0] == "env" for axis in axes):
        values["env"] = redacted_by_first_rule(settings.env)
    return _hash(values, axes, source.function, source.digest)


def _may_have_env(stored: Settings | None, env: Mapping[str, str]) -> bool:
    """Returns whether a stored trial may have run with `env`. Its key may leave out a variable that is not secret."""
    pairs = ((value, env.get(name, "")) for name, value in (stored.env if stored else {}).items())
    return all(then == now or HIDDEN in then + now for then, now in pairs)


def _hash(values: Mapping[str, Any], axes: Collection[str], function: str, digest: str) -> str:
    ignored = CANNOT_AFFECT_RESULT.difference(axes, ["target_accuracy"] if values["stop_at_target"] else [])
    # Defaults are left out, so that a setting added by a later release does not change the key.
    changed = {name: value for name, value in values.items() if name not in ignored and value != _DEFAULTS[name]}
    return hashlib.sha256(json.dumps([changed, function, digest], sort_keys=True).encode()).hexdigest()[:16]
