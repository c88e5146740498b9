"""From a job to trials that are known to make sense. Nothing here needs Ray or torch."""

import dataclasses
import hashlib
import json
import os
import sys
from dataclasses import dataclass

from raydp.errors import InputError, did_you_mean
from raydp.job.job import JobSpec
from raydp.records import Trial
from raydp.secrets import redacted
from raydp.settings import BUILT_IN_DATA, OPERATIONAL, Settings
from raydp.workloads.source import BUILT_IN, DEFAULT_DATA, Source, find_source


@dataclass(frozen=True)
class Plan:
    job: JobSpec
    source: Source
    grid: list[Settings]  # as the job has them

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
        identity = {name: value for name, value in values.items() if name not in OPERATIONAL - self.job.axes.keys()}
        # Defaults are left out, so that a setting added by a later release does not change the key.
        identity = {name: value for name, value in identity.items() if value != vars(Settings())[name]}
        text = json.dumps([identity, self.source.function, self.source.digest], sort_keys=True)
        return Trial(hashlib.sha256(text.encode()).hexdigest()[:16], self.name(shown), shown)

    def name(self, settings: Settings) -> str:
        return " ".join(f"{name}={value}" for name, value in settings.labels(self.job.axes).items())[:240]


def make_plan(job: JobSpec, address: str | None = None) -> Plan:
    ray = sys.modules.get("ray")
    elsewhere = (address or os.environ.get("RAY_ADDRESS") or "local") != "local" or (ray and ray.is_initialized())
    try:
        source = find_source(job.workload, job.folder)
    except InputError as error:
        raise job.error("workload", str(error)) from None
    grid = [dataclasses.replace(each, data=each.data or DEFAULT_DATA.get(job.workload)) for each in job.grid]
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
    return Plan(job, source, grid)


def too_few_pieces(settings: Settings) -> str | None:
    """Why `micro_batch` would leave a device with nothing to do, if it would."""
    pieces = -(-settings.global_batch // (settings.micro_batch or 1))
    if settings.micro_batch is None or pieces >= settings.devices:
        return None
    return (
        f"{settings.micro_batch} cuts a batch of {settings.global_batch} into {pieces} "
        f"piece{'s' * (pieces > 1)}, fewer than the {settings.devices} devices. Lower it."
    )


def needs_in_words(settings: Settings) -> str:
    """What a trial will ask of a cluster, before there is one to settle `auto`."""
    devices, cores = settings.devices, settings.devices * (settings.cpus_per_device or 1)
    gpus, cpus = f"{devices} GPU{'s' * (devices > 1)}", f"{cores} CPU core{'s' * (cores > 1)}"
    tpus = f"{devices} TPU chip{'s' * (devices > 1)} or {cpus}"
    words = {"auto": f"{gpus} or {cpus}", "cuda": gpus, "cpu": cpus, "xla": tpus}[settings.accelerator]
    nodes = -(-devices // (settings.devices_per_node or devices))
    return words + (f" on {nodes} nodes" if nodes > 1 else "") + (", or fewer shared" if settings.share_devices else "")
