"""Implements `raydp report`, which writes the answer and the report of a stored sweep."""

import os
import tempfile
from pathlib import Path

from raydp.analysis.findings import Findings
from raydp.core.errors import InputError, StorageError
from raydp.core.home import home
from raydp.core.messages import logger
from raydp.driver.result import Outcome, sweep_outcome, sweep_report
from raydp.report.files import write_report
from raydp.tracking.store import Run, Store


def run_report(reference: str | None, folder: Path | None) -> Outcome:
    """Writes the report of the sweep that `reference` names, or else of the latest, and returns its outcome."""
    store = Store(read_only=True)
    sweep = store.named_sweep(reference)
    findings, run_ids = stored_findings(store, sweep)
    chosen, folder = folder, folder or _folder_outside_home()
    try:
        page = write_report(sweep.info.run_id, sweep_report(findings, sweep, store.uri, run_ids.get), folder)
    except StorageError as error:
        raise (InputError(f"--output: {error}") if chosen else error) from None
    return sweep_outcome(findings, sweep, store.uri, page, run_ids.get)


def _folder_outside_home() -> Path | None:
    """Returns a new temporary folder for the report if the home is read-only or someone else's, and else None."""
    nearest = next(path for path in (home() / "reports", home(), *home().parents) if path.exists())
    if os.access(nearest, os.W_OK) and nearest.stat().st_uid == os.geteuid():
        return None
    logger.info(f"{home()} is read-only or not yours, so the report goes to a temporary folder.")
    return Path(tempfile.mkdtemp(prefix="raydp-report-"))


def stored_findings(store: Store, sweep: Run) -> tuple[Findings, dict[str, str]]:
    """Returns the analysis of a stored sweep's records, and the ids of its runs by their trials' keys."""
    info, trials = store.current_trials(sweep, with_outbox=True)
    records = [each.record for each in trials if each.record]
    if not records:
        raise InputError(f"No trial of sweep {sweep.info.run_id} has ended. `raydp sweep --resume` continues it.")
    run_ids = {each.record.trial.key: each.run_id for each in trials if each.record and each.run_id}
    return Findings(info, records), run_ids
