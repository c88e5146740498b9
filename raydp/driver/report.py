"""`raydp report`: a stored sweep's answer and report, and where a sweep's results can be seen."""

from collections.abc import Callable, Mapping
from pathlib import Path

from raydp.analysis.findings import Findings
from raydp.core.errors import InputError, StorageError
from raydp.core.home import home, write_atomically
from raydp.driver.result import SweepResult, sweep_result
from raydp.report.files import PAGE, report_files
from raydp.report.summary import summary
from raydp.tracking.location import run_page, runs_page, ui_address
from raydp.tracking.recovery import recover
from raydp.tracking.store import Run, Store


def run_report(
    reference: str | None, folder: Path | None, tell: Callable[[str], None]
) -> tuple[SweepResult, list[str]]:
    store = Store(must_exist=True)
    recover(store, tell)
    sweep = store.named_sweep(reference)
    findings, run_ids = stored_findings(store, sweep)
    sweep_id = sweep.info.run_id
    try:
        page = str(write_report(sweep_id, report_files(findings, sweep_id, run_ids.get), folder))
    except StorageError as error:
        raise (InputError(f"--output: {error}") if folder else error) from None
    lines = [*summary(findings), "", *where_to_look(store.uri, sweep, page)]
    return sweep_result(findings, sweep_id, store.uri, page, run_ids.get), lines


def stored_findings(store: Store, sweep: Run) -> tuple[Findings, dict[str, str]]:
    """With the runs' ids, by their trials' keys."""
    info, trials = store.current_trials(sweep)
    records = [each.record for each in trials if each.record]
    if not records:
        raise InputError(f"No trial of sweep {sweep.info.run_id} has ended. `raydp sweep --resume` continues it.")
    return Findings(info, records), {each.record.trial.key: each.run_id for each in trials if each.record}


def write_report(sweep_id: str, files: Mapping[str, bytes], folder: Path | None = None) -> Path:
    """Returns the page's path."""
    folder = (folder or home() / "reports" / sweep_id).absolute()
    try:
        for name, content in files.items():
            write_atomically(folder / name, content)
    except OSError as error:
        raise StorageError(f"Cannot write the report to {folder}: {error.strerror}.") from None
    return folder / PAGE


def where_to_look(uri: str, sweep: Run, page: str | None) -> list[str]:
    ids = sweep.info.experiment_id, sweep.info.run_id
    return [
        *([f"Report: {page}"] if page else []),
        f"Results are in {uri}",
        f"{'Open' if uri.startswith('http') else 'Run `raydp ui`, and open'} {ui_address(uri)}{run_page(*ids)}",
        f"The trials side by side: {ui_address(uri)}{runs_page(*ids)}",
    ]
