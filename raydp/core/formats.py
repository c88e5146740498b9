"""The schemas of the JSON that raydp stores, kept apart from the classes in memory.

Users' files have these keys, so a key never changes. To rename a field, write `stored_key:new_name` in its schema.
A new field needs a default, which is what older files get. A class that disagrees with its schema is refused.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from pydantic import TypeAdapter

from raydp.core import budget, comparable, equivalence, events, records
from raydp.core.errors import InputError
from raydp.core.history import History
from raydp.core.network import Network
from raydp.core.run_update import Update
from raydp.core.script_facts import ScriptFacts
from raydp.core.series import Series
from raydp.core.settings import Settings

T = TypeVar("T")

# trial.json, sweep.json, observed.json, a checkpoint, and an entry of the outbox.
VERSIONS = {records.TrialRecord: 2, records.SweepInfo: 1, comparable.ComparableRun: 1, History: 2, Update: 1}

# The stored keys of each class. A leading minus marks a field that is not stored.
SCHEMAS: dict[type, str] = {
    records.TrialRecord: """trial status reason started seats:ranks steps evaluations speed wall_seconds
        peak_memory_bytes compilations restarts caveats versions sources equivalence chance target_weights_step
        script gpus network""",
    Network: "name adapter",
    events.GpuUsage: "uuid joules watts utilization",
    ScriptFacts: """batch_size micro_batches lr faults names_seen metric_line stopped startup_seconds
        evaluation_seconds saving_seconds""",
    equivalence.Verdict: "causes unchecked",
    records.Trial: "key name settings timing",
    Settings: " ".join(vars(Settings())),  # the job file's keys, which never change either
    events.TrialStarted: """train_samples test_samples steps_per_epoch total_steps parameters gradient_bytes batch_norm
        uneven higher_is_better data_feed channels_last threads notes validation_samples metrics own_settings
        loss_depends_on_batch metric_is_named""",
    events.RankInfo: "host address node_id device threads cores",
    records.Evaluation: "step metrics seconds samples",
    records.Speed: """samples_per_sec sec_per_epoch epoch_seconds repeats warmup_seconds step_ms busiest_rank
        straggler_ms pace:block_rates buckets tokens_per_sec""",
    records.SweepInfo: """name workload code_digest axes ranges target price objective command job_keys keys ended
        script_folder auto_micro_batch auto""",
    budget.AutoInfo: "budget within open_axes spent shortfall",
    budget.Limits: "device_hours minutes dollars",
    budget.Amount: "seconds device_seconds",
    budget.Shortfall: "purpose run needs",
    comparable.ComparableRun: """name kind ranks losses epoch_starts rates rate_unit warm rows operation curves metrics
        facts caveats notes failure axis rate_weights unit_is_assumed""",
    comparable.CollectiveResult: "bytes count type redop out_of_place in_place",
    comparable.CollectiveTiming: "time_us algbw busbw wrong",
    History: """steps progress stretches:timing_windows first_attempt_steps evaluations seats:ranks simulated contended
        differences wall_seconds restarts -versions -started -paused_at -outcome""",
    events.Progress: "first_step losses learning_rates",
    events.StepTimings: "first_step seconds samples steady parts part_names lost_seconds tokens",
    Update: "run name params tags points figures:metrics status links withdrawn time_ms",
}

# What a missing key means, where that is not the field's default.
_FIRST_METRICS = [f"{split}_{kind}" for split in ("validation", "test") for kind in ("score", "accuracy", "loss")]
_WHEN_MISSING: dict[type, dict[str, Any]] = {
    events.TrialStarted: {"metrics": _FIRST_METRICS},
    events.StepTimings: {"part_names": ["data", "forward", "loss", "backward", "allreduce", "optimizer"]},
}

_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class NewerFormatError(InputError):
    """A later release wrote the file, so this one cannot know what it means."""


def encode(value: Any) -> bytes:
    """Returns the file that stores `value`, with its format's version."""
    return json.dumps({"format": VERSIONS[type(value)], **to_json(value)}, indent=1).encode()


def decode(content: bytes, kind: type[T]) -> T:
    """Returns the value of class `kind` that `encode` stored, in this release or an earlier one."""
    document = json.loads(content)
    if document["format"] > VERSIONS[kind]:
        raise NewerFormatError("This run was written by a newer raydp. Upgrade to read it.")
    return from_json(document, kind)


def to_json(value: Any) -> Any:
    """Returns `value` as plain data, under its stored keys."""
    kind: type = type(value)
    if dataclasses.is_dataclass(kind):
        return {key: to_json(getattr(value, field.name)) for key, field in _fields(kind).items()}
    return list(map(to_json, value)) if isinstance(value, tuple | list | Series) else value


def pick(value: Any, keys: str) -> dict[str, Any]:
    """Returns the named fields of `value`, for a command's `--json`. Renaming one is an error, and not a new key."""
    return {key: getattr(value, key) for key in keys.split()}


def from_json(document: Any, kind: type[T]) -> T:
    """Returns the value of class `kind` that `to_json` gave `document` for."""
    value: T = _adapter(kind).validate_python(_with_field_names(document, kind))
    return value


def _with_field_names(document: Any, hint: Any) -> Any:
    """Returns `document` with field names in place of stored keys. `hint` is a class, or a union or sequence of one."""
    kind = next((each for each in (hint, *get_args(hint)) if each in SCHEMAS), None)
    if kind is None or document is None:
        return document
    if isinstance(document, list):
        return [_with_field_names(item, kind) for item in document]
    fields, stored = _fields(kind), _WHEN_MISSING.get(kind, {}) | document
    return {fields[key].name: _with_field_names(stored[key], fields[key].type) for key in stored.keys() & fields.keys()}


@functools.cache
def _fields(kind: type) -> dict[str, dataclasses.Field[Any]]:
    """Returns the stored fields of a class, by their stored keys."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    names = {word.partition(":")[0]: word.rpartition(":")[2].lstrip("-") for word in SCHEMAS[kind].split()}
    if different := fields.keys() ^ set(names.values()):
        raise TypeError(f"{kind.__name__} and its schema in {__name__} disagree on {sorted(different)}.")
    return {key: fields[name] for key, name in names.items() if not key.startswith("-")}
