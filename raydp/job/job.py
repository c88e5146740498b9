"""Checks a job, and expands it into the settings of each trial."""

import copy
import itertools
import json
import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from raydp.core.budget import Limits
from raydp.core.command import joined, shown_command
from raydp.core.errors import InputError, SettingError
from raydp.core.metric import Metric, stored_name
from raydp.core.records import Objective
from raydp.core.secrets import redacted, redacted_apart
from raydp.core.settings import DEFAULT_DATA, Settings
from raydp.job import auto, schema
from raydp.job.document import Document, Key, read_document, write_document
from raydp.job.overrides import overridden, shown_override
from raydp.job.schema import MAX_TRIALS
from raydp.job.script_rules import checked_metric, key_conflict
from raydp.job.search import DEFAULT_TRIALS, Search, is_range


class Job:
    """A workload with the settings to try: `Job(workload="lenet", sweep={"devices": [1, 2]})`.

    It takes the keys of a job file, and raises `InputError` if one is wrong. Relative paths start from the working
    directory. Unlike in a file, `workload` may also be a `Workload`, or a function that returns one.
    """

    def __init__(self, **keys: Any) -> None:
        given = keys.get("workload")
        # This module must not import torch, and so it knows a `Workload` by its members.
        in_memory = given if callable(given) or (hasattr(given, "model") and hasattr(given, "train")) else None
        if in_memory is not None:
            name = getattr(given, "__name__", "")
            name = name if name.isidentifier() else "workload"
            keys = {"name": name} | keys | {"workload": f"<{name}>"}
        self._spec = JobSpec(Document(keys, {(): "Job"}), Path.cwd())
        self._spec.in_memory = in_memory

    @classmethod
    def load(cls, path: str | PathLike[str], *overrides: str) -> "Job":
        """Reads a job file, or a built-in job by name, with overrides such as `"lr=0.1"`."""
        job = cls.__new__(cls)
        job._spec = load_job(path, overrides)
        return job

    def __repr__(self) -> str:
        return f"Job({', '.join(f'{key}={value!r}' for key, value in self._spec.resolved().items())})"


class JobSpec:
    """A job whose keys have been checked. Unlike the public `Job` that wraps it, it may change between releases."""

    def __init__(
        self, document: Document, folder: Path, file: Path | None = None, reference: str | None = None
    ) -> None:
        self._origins = document.origins
        self.file = file
        self._overrides, self._file_keys = document.overrides, document.as_written or document.content
        self.folder = folder  # where relative paths start
        self.reference = reference  # how the command line names this job
        self.axes: dict[str, list[Any]] = {}
        self.ranges: dict[str, bool] = {}  # axes that hold a range's two ends, and whether it is on a log scale
        self.in_memory: Any = None  # the workload or its function, if `workload` only names it, as `<build>` does
        self._keys: dict[str, Any] = {}
        for key, value in document.content.items():
            with self._located(key):
                if "." in str(key) and (section := str(key).partition(".")[0]) in schema.SECTIONS:
                    raise SettingError(key, f"goes under `{section}:`, without the prefix.")
                if key == "target" and "target_accuracy" in document.content:
                    raise SettingError(key, "is another name for target_accuracy. Keep one of them.")
                self._keys[_stored_key(key)] = schema.checked(_stored_key(key), value)
        for key, values in self._keys.pop("sweep", {}).items():
            with self._located("sweep", key):
                if is_range(values):
                    values, self.ranges[key] = schema.checked_range(key, values)
                self.axes[key] = schema.checked_axis(_stored_key(key), values)
        try:  # `plan: auto` adds axes, and fills in some settings
            self.auto, self.axes, self._filled_in = auto.planned(self._keys, self.axes, self.ranges)
        except SettingError as error:
            raise self.error(error.setting, error.problem) from None
        self._keys |= self._filled_in
        self.auto_micro_batch = self._keys.get("micro_batch") == "auto" and "micro_batch" not in self.axes
        self.command: str | None = self._keys.get("command")
        self.workload = self._workload()
        self.metric_name, self.metric = self._metric()
        first, *rest = shlex.split(self.command) if self.command else [self.workload.partition(":")[0]]
        self.name: str = self._keys.get("name") or (
            rest[0] if first == "-m" and not file else Path(reference or first).stem
        )
        self.max_concurrent: int = self._keys.get("max_concurrent", 1)
        self.storage: str | None = self._keys.get("storage")
        self.target: float | None = self._keys.get("target_accuracy")
        self.price: float | None = self._keys.get("price_per_device_hour")
        lengths = ("epochs", "steps", "samples", "max_steps")
        self.has_length = any((self._keys | self.axes).get(key) for key in lengths)  # or else it is one epoch
        self.search = self._search()
        self.planner: str = "search" if self.search else self._keys.get("plan", "full")
        self.objective: Objective | None = self.search.objective if self.search else None
        if self.auto:
            self.objective = self._keys.get("objective") or ("accuracy" if self.target is None else "time_to_target")
        self.budget = (self.auto.budget if self.auto else Limits()).amount(self.price)
        self.grid = self._grid()

    def _grid(self) -> list[Settings]:
        """Returns the settings of each trial, as far as they are known before any has run.

        For a search, that is the corners of its space, which are checked before any point inside is drawn. For
        `plan: auto`, it is only the smallest trial, with which the workload is checked.
        """
        if self.auto:
            point = {axis: values[0] if axis == "seed" else min(values) for axis, values in self.axes.items()}
            if self.command and "batch_size" in point:  # which may not divide, where the planner's own will
                point["batch_size"] += -point["batch_size"] % point.get("devices", self._keys.get("devices", 1))
            if (settings := self.settings(point)).data == "synthetic":
                raise self.error("plan", "auto goes by scores, which mean nothing on synthetic data. Set data.")
            return [settings]
        if (count := math.prod(map(len, self.axes.values()))) > MAX_TRIALS and not self.search:
            raise self.error("sweep", f"makes {count:,} trials, and the most is {MAX_TRIALS:,}. Shorten an axis.")
        return [self.settings(point) for point in itertools.islice(self._points(), MAX_TRIALS)]

    def with_device_counts(self, counts: list[int]) -> "JobSpec":
        """Returns a copy of the job with that axis of devices, which `plan: auto` takes from the cluster."""
        job = copy.copy(self)
        job.axes = self.axes | {"devices": counts}
        return job

    def _workload(self) -> str:
        """Returns the job's workload, or else its command without secrets, once that suits the job's other keys."""
        if not self.command:
            if "workload" not in self._keys:
                advice = "Name a built-in one, such as lenet, or my_model.py:build. For a script, give its command."
                raise self.error("workload", f"is missing. {advice}")
            return str(self._keys["workload"])
        if "workload" in self._keys:
            raise self.error("command", "takes the place of workload. Keep one of them.")
        given = [key for key, value in (self._keys | self.axes).items() if value is not None]
        if conflict := key_conflict(self.command, given, judged="metric" in given):
            raise self.error(conflict.setting, conflict.problem)
        return shown_command(self.command)

    def _metric(self) -> tuple[str | None, Metric | None]:
        """Returns the name of the metric that the job gives, and for a script, how to find it in the output."""
        given, higher_is_better = self._keys.get("metric"), self._keys.get("higher_is_better")
        if given is None:
            if higher_is_better is not None:
                raise self.error("higher_is_better", "describes the metric, and the job names none. Set metric too.")
            return None, None
        if self.command:
            with self._located("metric"):
                metric = checked_metric(given, higher_is_better)
            return metric.name, metric
        if not (isinstance(given, str) and stored_name(given)):
            raise self.error("metric", "should be the name of one of the workload's metrics, such as loss.")
        return stored_name(given), None

    def _search(self) -> Search | None:
        """Returns the job's search. It is None if there is none, or if overrides have fixed every axis but the seed."""
        if self._keys.get("search") is None:
            if (axis := next(iter(self.ranges), None)) and not self.auto:
                advice = "Add `search: {trials: 20}` or `plan: auto`, or list values as [a, b]."
                raise self.error(axis, f"a range needs a search. {advice}")
            return None
        options = {}
        for name, value in self._keys["search"].items():
            with self._located("search", name):
                options[name] = schema.checked_search_option(name, value)
        if not (options.get("trials") or options.get("minutes")):
            options["trials"] = DEFAULT_TRIALS
        search = Search(**options)
        if (plan := self._keys.get("plan", "full")) != "full":
            raise self.error("plan", f"{plan} fills in a grid, and a search has none. Keep one of them.")
        if search.objective != "accuracy" and self.target is None:
            raise self.error("search.objective", f"{search.objective} needs a target.")
        if all(len(values) == 1 for axis, values in self.axes.items() if axis != "seed" or axis in self.ranges):
            return None
        if len(self.axes.get("seed", ())) > 1:
            raise self.error("seed", "a search would pick the luckiest seed. Fix it, and sweep seeds on the result.")
        return search

    def settings(self, point: Mapping[str, Any]) -> Settings:
        """Returns the settings of the trial at `point`, which has one value for each axis."""
        values = {key: value for key, value in self._keys.items() if key in schema.TRIAL_KEYS}
        if self.auto_micro_batch:  # only the cluster can tell the size
            del values["micro_batch"]
        for key in sorted(point, key=lambda key: "." in key):
            group, dot, member = key.partition(".")
            if group in ("args", "env"):
                values[group] = values.get(group, {}) | ({member: point[key]} if dot else point[key])
            else:
                values[key] = point[key]
        values["data"] = values.get("data") or DEFAULT_DATA.get(self.workload)
        # A script's metric is a part of its `Source`, and enters a trial's key there.
        values |= {"metric": None, "higher_is_better": None} if self.command else {"metric": self.metric_name}
        settings = Settings(**values)
        if conflict := schema.find_conflict(settings):
            raise self.error(conflict.setting, conflict.problem)
        return settings

    def _points(self) -> Iterator[dict[str, Any]]:
        """Yields the points of the grid, in the order in which they run.

        Axes that need new actors or new data change least often. The device count changes with every trial, going up
        and then down, so that a machine whose speed drifts does not favour one count.
        """
        costly = ("accelerator", "env", "cpus_per_device", "args", "data")
        others = sorted((key for key in self.axes if key != "devices"), key=lambda key: key.split(".")[0] not in costly)
        counts = [{"devices": count} for count in self.axes.get("devices", [])] or [{}]
        for turn, values in enumerate(itertools.product(*(self.axes[key] for key in others))):
            for count in reversed(counts) if turn % 2 else counts:
                yield dict(zip(others, values, strict=True)) | count

    def path(self, text: str) -> Path:
        """Returns the path that `text` means in this job."""
        return self.folder / os.path.expanduser(text)

    def resolved(self) -> dict[str, Any]:
        """Returns the keys of a job that runs this one again, with defaults written out and secrets hidden."""
        defaults = {key: value for key, value in vars(Settings()).items() if self.grid[0].decides(key)}
        fixed = {key: value for key, value in defaults.items() if value is not None} | self._shown_keys()
        fixed = {key: value for key, value in fixed.items() if key not in self.axes or key in ("args", "env")}
        left_open = self.auto.open_axes if self.auto else ()
        axes: dict[str, Any] = {axis: values for axis, values in self.shown_axes().items() if axis not in left_open}
        for key, log in self.ranges.items():
            axes[key] = {"low": axes[key][0], "high": axes[key][1], "log": log}
        return dict(
            redacted({"name": self.name, "command" if self.command else "workload": self.workload} | fixed)
            | {"sweep": axes}
        )

    def _shown_keys(self) -> dict[str, Any]:
        return self._keys | ({"command": self.workload} if self.command else {})

    def command_line(self, *flags: str) -> str | None:
        """Returns the `raydp sweep` line that gave this job, with `flags` added, or None if it was made in Python."""
        if not (self.reference or self._overrides):
            return None
        overrides = [word for word in self.shown_overrides() if not word.startswith("command=")]
        line = shlex.join(["raydp", "sweep", *filter(None, [self.reference]), *overrides, *flags])
        return line if len(overrides) == len(self._overrides) else f"{line} -- {self.workload}"

    def shown_axes(self) -> dict[str, list[Any]]:
        """Returns the values of each axis, with secrets hidden but told apart."""
        return {axis: redacted_apart(values, axis) for axis, values in self.axes.items()}

    def without_axes(self) -> tuple[tuple[str, ...], dict[str, Any]]:
        """Returns what `rerun_command` needs to run one trial again, with secrets hidden.

        For a job file, that is its command-line arguments without the axes. For a job made in Python, it is its keys.
        The other item of the pair is empty.
        """
        planning = ("search", "plan", *auto.AUTO_KEYS)
        if self.reference is None:
            return (), redacted({key: value for key, value in self._shown_keys().items() if key not in planning})
        names = (word.partition("=")[0].removeprefix("sweep.") for word in self.shown_overrides())
        replaced = (*self.axes, *self._filled_in)
        fixed = (name not in replaced and name.partition(".")[0] not in planning for name in names)
        undone = ["plan=full"] if self._file_keys.get("plan") == "auto" else []
        undone += [f"{key}=null" for key in auto.AUTO_KEYS if self._file_keys.get(key)]
        filled_in = (f"{key}={json.dumps(value)}" for key, value in self._filled_in.items())
        return (self.reference, *itertools.compress(self.shown_overrides(), fixed), *undone, *filled_in), {}

    def resolved_yaml(self) -> str:
        """Returns `resolved()` as the text of a job file."""
        return write_document(self.resolved())

    def shown_overrides(self) -> list[str]:
        """Returns the overrides from the command line, with secrets hidden."""
        return list(map(shown_override, self._overrides))

    def error(self, setting: str, problem: str) -> InputError:
        """Returns an error that names the file and the line where `setting` was written."""
        setting = "target" if setting == "target_accuracy" and ("target",) in self._origins else setting
        return self._error(("sweep", setting) if setting in self.axes else tuple(setting.split(".", 1)), problem)

    def _error(self, key: Key, problem: str) -> InputError:
        origin = next(self._origins[key[:end]] for end in range(len(key), -1, -1) if key[:end] in self._origins)
        return InputError(f"{origin}: {'.'.join(map(str, key))}: {problem}")

    @contextmanager
    def _located(self, *key: str) -> Iterator[None]:
        """Turns a `SettingError` into an `InputError` that says where `key` was written."""
        try:
            yield
        except SettingError as error:
            raise self._error(key, error.problem) from None


def _stored_key(key: str) -> str:
    """Returns the name under which a key is kept. Stored trials know `target` as `target_accuracy`."""
    return "target_accuracy" if key == "target" else key


def script_job(reference: str | None, overrides: Sequence[str], words: Sequence[str]) -> JobSpec:
    """Returns the job whose command is the `words` after `--`. Without a job file, it starts where raydp did."""
    overrides = [*overrides, f"command={joined(list(words))}"]
    if reference:
        return load_job(reference, overrides)
    return JobSpec(overridden(Document({}, {(): "command line"}), overrides), Path.cwd())


def load_job(reference: str | PathLike[str], overrides: Sequence[str] = ()) -> JobSpec:
    """Returns the job in the file `reference`, or else the built-in job of that name, with `overrides` applied."""
    path, package = Path(os.path.expanduser(reference)), Path(__file__).parents[1]
    if path.suffix == ".py":
        raise InputError(
            f"{reference} is Python, and not a job file. To sweep a training script, put its command after `--`:\n"
            f"  raydp sweep devices=1,2 lr=1e-3,3e-3 metric='val loss' -- {shlex.quote(str(reference))} --lr {{lr}}\n"
            f"For a function that returns a raydp.Workload, write: raydp sweep lenet workload={reference}:build"
        )
    if not os.path.isfile(path):
        folder = package / "jobs" if (package / "jobs").is_dir() else package.parent / "jobs"  # a wheel, or a checkout
        built_in = {file.stem: file for file in folder.glob("*.yaml")}
        if str(reference) not in built_in:
            raise InputError(f"{reference}: no such job file. The built-in jobs are {', '.join(sorted(built_in))}.")
        path = built_in[str(reference)]
    return JobSpec(overridden(read_document(path), overrides), path.absolute().parent, path.absolute(), str(reference))


def as_spec(job: Job | str | PathLike[str]) -> JobSpec:
    """Returns the `JobSpec` of a `Job`, of a job file, or of a built-in job's name."""
    if not isinstance(job, Job | str | PathLike):
        example = 'raydp.Job(workload="my_model.py:build", lr=0.1)'
        raise InputError(f"A {type(job).__name__} is not a job. Give the path of a job file, or {example}.")
    return job._spec if isinstance(job, Job) else load_job(job)
