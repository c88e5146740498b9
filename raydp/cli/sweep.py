"""`raydp sweep`"""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from raydp.cli.common import Address, AsJson, JobArgument, Overrides, load_plan, show, working

if TYPE_CHECKING:
    from raydp.driver.plan import Plan


def sweep(
    job: JobArgument,
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue this job's latest sweep, or the one whose id follows.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the trials and what each needs.")] = False,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Train every trial of a job, and record accuracy, speed and scaling in MLflow."""
    words = overrides or []
    sweep_id = next((word for word in words if resume and "=" not in word), None)
    with working():
        plan = load_plan(job, [word for word in words if word != sweep_id], address)
    if dry_run:
        _list_trials(plan, as_json)
        return
    with working():
        from raydp.driver.interruption import Interrupted
        from raydp.driver.sweep import run_sweep

        status = 0
        try:
            result, summary = run_sweep(plan, address, sweep_id or resume)
        except Interrupted as interruption:
            if interruption.result is None:
                raise
            (result, summary), status = interruption.result, interruption.exit_status
    show(as_json, dataclasses.asdict(result), ["", *summary.lines()])
    raise typer.Exit(status or int(any(trial.status == "failed" for trial in result.trials)))


def _list_trials(plan: "Plan", as_json: bool) -> None:
    from raydp.driver.plan import needs_in_words, too_few_pieces
    from raydp.report.table import table

    trials = [plan.trial(settings).settings for settings in plan.grid]
    rows = [
        settings.labels(plan.job.axes)
        | {
            "per device": str(-(-settings.global_batch // settings.devices)),
            "effective lr": f"{settings.effective_lr:g}" if settings.lr_scaling != "none" else "",
            "length": f"{settings.epochs} epoch{'s' * (settings.epochs > 1)}"
            + (f", at most {settings.max_steps} steps" if settings.max_steps else ""),
            "needs": needs_in_words(settings),
            "notes": f"skipped: micro_batch {reason}" if (reason := too_few_pieces(settings)) else "",
        }
        for settings in trials
    ]
    document = {
        "trials": [{"params": each.params(), "needs": row["needs"]} for each, row in zip(trials, rows, strict=True)]
    }
    heading = f"{plan.job.name}: {len(trials)} trial{'s' * (len(trials) > 1)} of {plan.job.workload}, in this order"
    show(as_json, document, [heading, *table(rows, left=["length", "needs", "notes"])])
