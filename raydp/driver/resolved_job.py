"""Checks a job against its workload's code. A job file needs neither Ray nor torch for that, so it fails at once."""

import functools
import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from raydp.core.command import secrets_of_command
from raydp.core.errors import InputError, SettingError, did_you_mean
from raydp.core.identity import EarlierTrials, data_key
from raydp.core.messages import counted
from raydp.core.records import SweepInfo
from raydp.core.secrets import HIDDEN, has_placeholder
from raydp.core.settings import BUILT_IN_DATA, Settings
from raydp.core.spec import Script, Source
from raydp.job.job import JobSpec
from raydp.workloads.source import BUILT_IN, argument_error, find_source


@dataclass(frozen=True, kw_only=True)
class ResolvedJob:
    """A job, with a snapshot of its workload's code."""

    spec: JobSpec
    source: Source
    earlier: EarlierTrials = field(default_factory=dict)  # of this workload, in the sweep that is being resumed
    earlier_collectives: frozenset[str] = frozenset()  # that `auto` has meant for those on CPUs, ended or not

    def data_of(self, settings: Settings) -> str | None:
        """Returns the setting `data` as the workload gets it, with a path made absolute."""
        is_path = settings.data and settings.data not in BUILT_IN_DATA and os.path.exists(self.spec.path(settings.data))
        return str(self.spec.path(settings.data or "")) if is_path else settings.data

    def info(self) -> SweepInfo:
        """Returns what is stored about a sweep of this job."""
        spec, (command, job_keys) = self.spec, self.spec.without_axes()
        return SweepInfo(
            name=spec.name,
            workload=spec.workload,
            code_digest=self.source.digest,
            axes=spec.shown_axes(),
            ranges=spec.ranges,
            target=spec.target,
            price=spec.price,
            objective=spec.objective,
            command=command,
            job_keys=job_keys,
            auto_micro_batch=spec.auto_micro_batch,
            script_folder=str(spec.folder) if spec.command else None,
            auto=spec.auto,
        )


def resolve_job(spec: JobSpec, address: str | None = None) -> ResolvedJob:
    """Finds the job's workload, and raises `InputError` if the job's arguments, data or target do not suit it."""
    for name, value in (*spec.axes.items(), *spec.grid[0].params().items()):
        if has_placeholder(value, name) or (name == "command" and HIDDEN in secrets_of_command(str(value))):
            raise spec.error(name, "*** is what raydp prints in place of a hidden value. Give the real value.")
    if spec.command:
        return ResolvedJob(spec=spec, source=_script_source(spec, spec.command))
    try:
        source, argument_problem = _workload_source(spec)
    except InputError as error:
        raise spec.error("workload", str(error)) from None
    built_in, ray = spec.workload in BUILT_IN, sys.modules.get("ray")
    elsewhere = (address or os.environ.get("RAY_ADDRESS") or "local") != "local" or (ray and ray.is_initialized())
    if built_in and spec.metric_name is None and spec.target is not None and not 0 < spec.target <= 1:
        raise spec.error("target_accuracy", f"{spec.target:g} is not between 0 and 1. Write 80% as 0.8.")
    for settings in {data_key(settings): settings for settings in spec.grid}.values():
        data = settings.data or ""
        if "data" in settings.args and data:
            raise spec.error("args.data", "is given as the setting `data`, not under args.")
        if wrong := argument_problem(settings.args | ({"data": data} if data else {})):
            raise spec.error(wrong.setting, wrong.problem)
        if built_in and not elsewhere and data not in BUILT_IN_DATA and not os.path.isdir(spec.path(data)):
            raise spec.error("data", f"{data!r} is neither built in nor a folder. {did_you_mean(data, BUILT_IN_DATA)}")
    return ResolvedJob(spec=spec, source=source)


def _workload_source(spec: JobSpec) -> tuple[Source, Callable[[Mapping[str, object]], SettingError | None]]:
    """Returns a snapshot of the workload, and a function that says what is wrong with arguments for it."""
    if spec.in_memory is None:
        return (source := find_source(spec.workload, spec.folder)), functools.partial(argument_error, source)
    from raydp.workloads.in_memory import call_error, object_source  # imports torch, as the caller has already

    return object_source(spec.in_memory, spec.workload), functools.partial(call_error, spec.in_memory)


def _script_source(spec: JobSpec, command: str) -> Source:
    """Returns a snapshot of the script. The metric takes the function's place in a trial's key, as only it is kept."""
    from raydp.workloads.script_folder import digest_of, snapshot

    try:
        folder = snapshot(command, spec.folder)
    except InputError as error:
        raise spec.error("command", str(error)) from None
    metric = spec.metric and f"{spec.metric.name} {spec.metric.pattern} {spec.metric.higher_is_better}"
    script, digest = Script(folder=folder, metric=spec.metric), digest_of(folder, spec.file)
    return Source(module=spec.workload, function=metric or "", digest=digest, folder=str(spec.folder), script=script)


def too_few_micro_batches(settings: Settings) -> str | None:
    """Returns the problem if `micro_batch` would leave a device with nothing to do."""
    count = math.ceil(settings.global_batch / (settings.micro_batch or 1))
    if settings.micro_batch is None or count >= settings.devices:
        return None
    cut = f"{settings.micro_batch} cuts a batch of {settings.global_batch} into {counted(count, 'part')}"
    return f"{cut}, fewer than the {settings.devices} devices. Lower it."
