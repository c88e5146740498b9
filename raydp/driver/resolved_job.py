"""From a job to trials that are known to make sense. Nothing here needs Ray or torch."""

import dataclasses
import hashlib
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raydp.analysis.scaling import CANNOT_AFFECT_SPEED, for_speed
from raydp.core.errors import InputError, did_you_mean
from raydp.core.records import SweepInfo, Trial
from raydp.core.secrets import redacted
from raydp.core.settings import BUILT_IN_DATA, GOALS, OPERATIONAL, Settings
from raydp.job.job import JobSpec
from raydp.workloads.source import BUILT_IN, DEFAULT_DATA, Source, find_source

_DEFAULTS = vars(Settings())


@dataclass(frozen=True)
class ResolvedJob:
    job: JobSpec
    source: Source
    grid: list[Settings]  # as the job has them

    def settings(self, point: Mapping[str, Any]) -> Settings:
        return _with_data(self.job, self.job.settings(point))

    def for_replicas(self, settings: Settings) -> Settings:
        """With the data's path made absolute."""
        data = settings.data
        if data and data not in BUILT_IN_DATA and os.path.exists(self.job.path(data)):
            return dataclasses.replace(settings, data=str(self.job.path(data)))
        return settings

    def trial(self, settings: Settings) -> Trial:
        shown = Settings(**redacted(vars(settings)))
        varied = any(axis.partition(".")[0] == "env" for axis in self.job.axes)
        values = vars(settings) | ({} if varied else {"env": shown.env})  # a renewed credential changes nothing
        idle = (
            (OPERATIONAL | GOALS) - self.job.axes.keys() - ({"target_accuracy"} if settings.stop_at_target else set())
        )
        identity = {name: value for name, value in values.items() if name not in idle}
        # Defaults are left out, so that a setting added by a later release does not change the key.
        identity = {name: value for name, value in identity.items() if value != _DEFAULTS[name]}
        text = json.dumps([identity, self.source.function, self.source.digest], sort_keys=True)
        return Trial(hashlib.sha256(text.encode()).hexdigest()[:16], _name(shown.labels(self.job.axes)), shown)

    def timing(self, settings: Settings) -> Trial:
        """One key serves all trials whose speed it gives."""
        shown = self.trial(settings).settings
        labels = {name: text for name, text in shown.labels(self.job.axes).items() if name not in CANNOT_AFFECT_SPEED}
        return Trial(f"{self.trial(for_speed(settings)).key}-timing", f"timing {_name(labels)}", shown, timing=True)

    def info(self) -> SweepInfo:
        job, first = self.job, self.grid[0]
        command, keys = job.without_axes()
        return SweepInfo(
            job.name,
            job.workload,
            self.source.digest,
            redacted(job.axes),
            job.ranges,
            first.target_accuracy,
            first.price_per_device_hour,
            job.search.objective if job.search else None,
            command,
            keys,
        )


def _name(labels: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in labels.items())[:240]


def _with_data(job: JobSpec, settings: Settings) -> Settings:
    return dataclasses.replace(settings, data=settings.data or DEFAULT_DATA.get(job.workload))


def resolve_job(job: JobSpec, address: str | None = None) -> ResolvedJob:
    ray = sys.modules.get("ray")
    elsewhere = (address or os.environ.get("RAY_ADDRESS") or "local") != "local" or (ray and ray.is_initialized())
    try:
        source = find_source(job.workload, job.folder)
    except InputError as error:
        raise job.error("workload", str(error)) from None
    grid = [_with_data(job, each) for each in job.grid]
    if job.workload in BUILT_IN and (target := grid[0].target_accuracy) is not None and not 0 < target <= 1:
        raise job.error("target_accuracy", f"{target:g} is not between 0 and 1. Write 80% as 0.8.")
    for data, args in {repr((each.data, each.args)): (each.data, each.args) for each in grid}.values():
        if "data" in args and data:
            raise job.error("args.data", "is given as the setting `data`, not under args.")
        if fault := source.argument_fault(args | ({"data": data} if data else {})):
            raise job.error(*fault)
        if (
            job.workload in BUILT_IN
            and not elsewhere
            and data not in BUILT_IN_DATA
            and not os.path.isdir(job.path(str(data)))
        ):
            raise job.error(
                "data", f"{data!r} is neither built in nor a folder. {did_you_mean(str(data), BUILT_IN_DATA)}"
            )
    return ResolvedJob(job, source, grid)


def too_few_micro_batches(settings: Settings) -> str | None:
    """Why `micro_batch` would leave a device with nothing to do, if it would."""
    pieces = -(-settings.global_batch // (settings.micro_batch or 1))
    if settings.micro_batch is None or pieces >= settings.devices:
        return None
    return (
        f"{settings.micro_batch} cuts a batch of {settings.global_batch} into {pieces} "
        f"piece{'s' * (pieces > 1)}, fewer than the {settings.devices} devices. Lower it."
    )
