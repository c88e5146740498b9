"""Writes a sweep's figures as CSV files, with all their digits."""

import csv
import io
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

from raydp.analysis.findings import Findings
from raydp.analysis.rows import Row
from raydp.core.records import TrialRecord
from raydp.report.sweep_tables import row_notes

RunIds = Callable[[str], str | None]  # returns the id of the MLflow run that has a trial's key


def csv_files(findings: Findings, run_id: RunIds) -> dict[str, str]:
    """Returns the files of the configurations, of the trials, and of any timing runs, by their names."""
    runs = {"trials.csv": findings.trials} | ({"timings.csv": findings.timings} if findings.timings else {})
    files = {"configurations.csv": _csv(_configuration(findings, row, run_id) for row in findings.rows)}
    for name, records in runs.items():
        files[name] = _csv(_trial(findings, record, run_id) for record in findings.in_reading_order(records))
    return files


def _configuration(findings: Findings, row: Row, run_id: RunIds) -> dict[str, Any]:
    """Returns a configuration's line. Each line ends with the totals of the whole sweep."""
    line: dict[str, Any] = {"name": row.name, "notes": ", ".join(row_notes(findings, row))}
    line |= {**row.params(), **row.figures, "main_limit": row.limit}
    line["run_ids"] = " ".join(filter(None, (run_id(record.trial.key) for record in row.records)))
    return line | {"sweep_device_seconds": findings.device_seconds, "sweep_cost": findings.cost}


def _trial(findings: Findings, record: TrialRecord, run_id: RunIds) -> dict[str, Any]:
    line: dict[str, Any] = {"run_id": run_id(record.trial.key), "status": record.status}
    line |= {"caveats": " ".join(record.caveats), **record.params(), **findings.metrics(record)}
    if (scaling := findings.scaling(record)) and scaling.interval:
        line["scaling_efficiency_low"], line["scaling_efficiency_high"] = scaling.interval
    row = findings.row_of(record)
    return line | {"reason": record.reason, "configuration": row and row.name}


def _csv(lines: Iterable[dict[str, Any]]) -> str:
    rows = [{name: _field(value) for name, value in line.items()} for line in lines]
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _field(value: Any) -> str:
    """Returns a value as text. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return json.dumps(value)
