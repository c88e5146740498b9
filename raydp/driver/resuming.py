"""Finds the sweep that a job may resume, and takes over what earlier drivers did in it."""

import dataclasses
import itertools
from collections.abc import Iterable
from pathlib import Path

from raydp.core.errors import InputError
from raydp.core.identity import derived, with_shown_values
from raydp.core.messages import logger
from raydp.core.plan import SweepState
from raydp.core.records import RESULTS, SweepInfo, TrialRecord
from raydp.core.spec import TrialSpec
from raydp.driver.resolved_job import ResolvedJob
from raydp.tracking.names import safe_name
from raydp.tracking.ownership import owner_of
from raydp.tracking.store import JOB_TAG, Run, Store
from raydp.tracking.sweep_log import SweepLog
from raydp.workloads.source import is_same_module


def requeued_sweep(store: Store, job: ResolvedJob) -> str | None:
    """Returns the id of the sweep that this SLURM job was running before it was requeued, if there is one.

    It takes the earliest, as a batch script that runs a job several times gets to them in the same order again.
    """
    if not (store.me.slurm_job and store.me.slurm_job.restarts):
        return None
    sweeps = store.with_retry(lambda: store.sweeps_of(job.spec.name))
    return next((str(each.info.run_id) for each in reversed(sweeps) if store.me.was_requeued_from(each)), None)


def sweep_to_resume(store: Store, job: ResolvedJob, sweep_id: str | None) -> str:
    """Returns the id of the user's latest sweep of the job, or else `sweep_id` after checking that it is this job's.

    Following an answer's advice makes sweeps of one configuration. It passes over those, if the sweep before them has
    the job's axes.
    """
    sweeps = [store.find_sweep(sweep_id)] if sweep_id else _own_sweeps(store, job.spec.name)
    ours = (sweep for sweep in sweeps if not _objection(store, job, sweep))
    if not (first := next(ours, None)):
        latest, objection = sweeps[0], _objection(store, job, sweeps[0])
        raise InputError(f"--resume: sweep {latest.info.run_id} {objection} To start a new sweep, leave out --resume.")
    for sweep in itertools.chain([first], ours):
        axes = set(info.axes if (info := store.sweep_info(sweep)) else job.spec.axes)
        if axes == set(job.spec.axes):
            return str(sweep.info.run_id)
        if axes - {"seed"}:
            break
    return str(first.info.run_id)


def _own_sweeps(store: Store, name: str) -> list[Run]:
    sweeps = store.with_retry(lambda: store.sweeps_of(name))
    if not sweeps:
        raise InputError(f"There is no sweep of a job named {name} in {store.uri}.")
    if not (own := list(filter(store.me.owns, sweeps))):
        raise InputError(
            f"--resume: {store.me.user} has no sweep of a job named {name} in {store.uri}. The latest one was started "
            f"by {owner_of(sweeps[0])}. If you may edit it, you can take it over: --resume {sweeps[0].info.run_id}"
        )
    return own


def _objection(store: Store, job: ResolvedJob, sweep: Run) -> str | None:
    """Returns why the sweep is another job's, whose answer and report a resume would overwrite."""
    name, info = job.spec.name, store.sweep_info(sweep)
    experiment = store.with_retry(lambda: store.client.get_experiment(sweep.info.experiment_id)).name
    its_name = info.name if info and JOB_TAG in sweep.data.tags else experiment  # which may have been renamed
    if name not in (its_name, info and info.name) and safe_name(name) != sweep.data.tags.get(JOB_TAG):
        return f"belongs to the job {its_name}, and this job is {name}. If you renamed it, add name={its_name}."
    if info and _is_another_file(info, job) and not _has_same_code(info, job):
        return f"belongs to {info.command[0]}, another job with the name {name}. Resume it with that file."
    return None


def _is_another_file(info: SweepInfo, job: ResolvedJob) -> bool:
    """Returns whether the paths of the two job files differ in more than the folder that they start from."""
    if not (info.command and job.spec.reference):
        return False
    stored = [part for part in Path(info.command[0]).with_suffix("").parts if part not in ("..", "~")]
    current = (job.spec.folder / Path(job.spec.reference).stem).resolve().parts
    typed = [part for part in Path(job.spec.reference).with_suffix("").parts if part != ".."]
    return list(current[-len(stored) :]) != stored and stored[-len(typed) :] != typed


def _has_same_code(info: SweepInfo, job: ResolvedJob) -> bool:
    return info.code_digest == job.source.digest and is_same_module(info.workload, job.source, job.spec.folder)


def take_over(job: ResolvedJob, log: SweepLog) -> tuple[ResolvedJob, SweepState]:
    """Returns the job with the sweep's stored trials, and the state in which earlier drivers left the sweep.

    Trials that failed or were interrupted will run again.
    """
    stored = log.store.trials(log.as_opened)
    if stored and all(each.tags.get("code_digest") != job.source.digest for each in stored.values()):
        changed = "A file in the script's folder" if job.spec.command else "The workload"
        logger.warning(f"{changed} has changed since that sweep, so every trial runs anew.")
    workloads = {each.tags.get("workload", "") for each in stored.values()}
    ours = {workload for workload in workloads if is_same_module(workload, job.source, job.spec.folder)}
    earlier = {
        key.removesuffix("-derived"): each.record.trial.settings if each.record else None
        for key, each in stored.items()
        if each.tags.get("workload") in ours
    }
    records = {key: each.record for key, each in stored.items() if each.record and each.record.status in RESULTS}
    state = SweepState(records=records, tags={key: each.tags for key, each in stored.items()})
    on_cpus = (each.params for each in stored.values() if each.params.get("accelerator") == "cpu")
    named = job.spec.axes.get("collective", ())
    collectives = frozenset(params.get("collective", "") for params in on_cpus).difference(named)
    return dataclasses.replace(job, earlier=earlier, earlier_collectives=collectives), state


def update_shown_values(specs: Iterable[TrialSpec | TrialRecord], state: SweepState, log: SweepLog) -> None:
    """Makes stored records show the values that `specs` show now, so that they group with new records.

    A value may have been hidden by an earlier release, or have been fixed before it became one of an axis.
    """
    trials = {
        trial.key: trial for spec in specs if isinstance(spec, TrialSpec) for trial in (spec.trial, derived(spec.trial))
    }
    for key in trials.keys() & state.records.keys():
        record = state.records[key]
        if (trial := with_shown_values(record.trial, trials[key])) != record.trial:
            state.records[key] = dataclasses.replace(record, trial=trial)
            log.on_end(state.records[key])
