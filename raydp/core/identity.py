"""Decides when two trials count as the same. No other module compares settings.

Only `Trial.key` is stored, so only `identify` and the functions that it calls must never change their result.
"""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from raydp.core.records import Trial
from raydp.core.secrets import redacted
from raydp.core.settings import Affects, Settings
from raydp.core.spec import Source

T = TypeVar("T")

_DEFAULTS = vars(Settings())


def settings_that_affect(what: Affects) -> frozenset[str]:
    """Returns the names of the settings that declare any of the flags in `what`."""
    return frozenset(name for name, hint in Settings.__annotations__.items() if hint.__metadata__[0] & what)


# The layout is where a trial runs. It changes the speed, but not the steps that are taken.
LAYOUT = settings_that_affect(Affects.SPEED) - settings_that_affect(Affects.TRAINING)
CANNOT_AFFECT_SPEED = _DEFAULTS.keys() - settings_that_affect(Affects.SPEED | Affects.SPEED_IF_SET)
CANNOT_AFFECT_RESULT = settings_that_affect(Affects.JUDGING | Affects.OPERATION)
_ON_OR_OFF, _DATA = settings_that_affect(Affects.SPEED_IF_SET), sorted(settings_that_affect(Affects.DATA))


def identify(settings: Settings, axes: Collection[str], source: Source, timing: bool = False) -> Trial:
    """Returns the key and the name of the trial that trains `source` with `settings`, in a sweep over `axes`.

    With `timing`, it is a timing run, whose key is the same for all the trials whose speed it measures.
    """
    shown = Settings(**redacted(vars(settings)))
    labels = shown.labels(axes)
    if not timing:
        return Trial(key=_trial_key(settings, axes, source), name=trial_name(labels)[:240], settings=shown)
    key = f"{_trial_key(_for_speed(settings), axes, source)}-timing"
    name = trial_name({axis: text for axis, text in labels.items() if axis not in CANNOT_AFFECT_SPEED})
    return Trial(key=key, name=f"timing {name[:240]}", settings=shown, timing=True)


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
    return repr(vars(_for_speed(settings)) | dict.fromkeys(("devices", *ignoring)))


def data_key(settings: Settings, also: Iterable[str] = ()) -> str:
    """Returns a key that is equal for trials that load the same workload, and agree in the settings `also`."""
    return repr([vars(settings)[name] for name in (*_DATA, *also)])


def _key(settings: Settings, ignoring: Iterable[str]) -> str:
    batch = {"batch_size": settings.global_batch, "batch_per_device": None}
    return repr(vars(settings) | batch | dict.fromkeys(ignoring))


def _for_speed(settings: Settings) -> Settings:
    """Returns `settings` with a neutral value wherever the value cannot affect the speed."""
    neutral: dict[str, Any] = {name: _DEFAULTS[name] for name in CANNOT_AFFECT_SPEED}
    neutral |= {name: float(bool(vars(settings)[name])) for name in _ON_OR_OFF}
    return dataclasses.replace(settings, **neutral)


def _trial_key(settings: Settings, axes: Collection[str], source: Source) -> str:
    values = dict(vars(settings))
    if not any(axis.partition(".")[0] == "env" for axis in axes):
        values["env"] = redacted(settings.env)  # so that a renewed credential changes nothing
    ignored = CANNOT_AFFECT_RESULT.difference(axes, ["target_accuracy"] if settings.stop_at_target else [])
    # Defaults are left out, so that a setting added by a later release does not change the key.
    changed = {name: value for name, value in values.items() if name not in ignored and value != _DEFAULTS[name]}
    text = json.dumps([changed, source.function, source.digest], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
