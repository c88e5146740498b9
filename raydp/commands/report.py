"""Implements `raydp report`, which writes the answer and the report of a stored sweep."""

from pathlib import Path

from raydp.analysis.findings import Findings
from raydp.core.errors import InputError, StorageError
from raydp.driver.result import Outcome, sweep_outcome
from raydp.report.files import report_files, write_report
from raydp.tracking.recovery import recover
from raydp.tracking.store import Run, Store


def run_report(reference: str | None, folder: Path | None) -> Outcome:
    """Writes the report of the sweep that `reference` names, or else of the latest, and returns its outcome."""
    store = Store(must_exist=True)
    recover(store)
    sweep = store.named_sweep(reference)
    findings, run_ids = stored_findings(store, sweep)
    try:
        page = write_report(sweep.info.run_id, report_files(findings, sweep.info.run_id, run_ids.get), folder)
    except StorageError as error:
        raise (InputError(f"--output: {error}") if folder else error) from None
    return sweep_outcome(findings, sweep, store.uri, page, run_ids.get)


def stored_findings(store: Store, sweep: Run) -> tuple[Findings, dict[str, str]]:
    """Returns the analysis of a stored sweep's records, and the ids of its runs by their trials' keys."""
    info, trials = store.current_trials(sweep)
    records = [each.record for each in trials if each.record]
    if not records:
        raise InputError(f"No trial of sweep {sweep.info.run_id} has ended. `raydp sweep --resume` continues it.")
    return Findings(info, records), {each.record.trial.key: each.run_id for each in trials if each.record}
