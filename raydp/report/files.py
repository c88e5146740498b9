"""Makes a sweep's report: an HTML page that needs no other file, the same in Markdown, and the trials as CSV."""

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2

from raydp.analysis.findings import Findings
from raydp.core.errors import StorageError
from raydp.core.home import home, write_atomically
from raydp.core.messages import counted
from raydp.report.answer import answer, command
from raydp.report.summary import in_reading_order, notes, seed_rows, trial_rows
from raydp.report.table import Rows, columns, markdown_table, markdown_text

PAGE = "report.html"


def report_files(findings: Findings, sweep_id: str, run_id: Callable[[str], str | None]) -> dict[str, bytes]:
    """Returns the contents of the report's files, by name. `run_id` returns the id of the run with a trial's key."""
    from raydp.report.charts import charts  # imports Matplotlib, which would delay the start of a sweep

    order = in_reading_order(findings)
    versions = (f"{name} {number}" for record in findings.records for name, number in record.versions.items())
    content: dict[str, Any] = {
        "info": findings.info,
        "subtitle": f"{counted(len(order), 'trial')} of {findings.info.workload}, in sweep {sweep_id}",
        "answer": answer(findings),
        "markdown_answer": answer_in_markdown(findings),
        "command": command(findings),
        "charts": list(charts(findings)),
        "seeds": seed_rows(findings),
        "trials": trial_rows(findings),
        "chosen": next((index for index, record in enumerate(order) if record is findings.recommended), None),
        "notes": notes(findings),
        "hardware": _hardware_rows(findings),
        "versions": ", ".join(dict.fromkeys(versions)),
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("raydp.report"), autoescape=jinja2.select_autoescape())
    templates.filters |= {"columns": columns, "markdown": markdown_text, "markdown_table": markdown_table}
    files = {name: templates.get_template(name).render(content) + "\n" for name in (PAGE, "report.md")}
    files |= {"trials.csv": _csv(findings, run_id), **{f"{chart.name}.svg": chart.svg for chart in content["charts"]}}
    return {name: text.encode(errors="replace") for name, text in files.items()}


def write_report(sweep_id: str, files: Mapping[str, bytes], folder: Path | None = None) -> Path:
    """Writes the report's files to `folder`, or else under RAYDP_HOME, and returns the path of its page."""
    folder = (folder or home() / "reports" / sweep_id).absolute()
    try:
        for name, content in files.items():
            write_atomically(folder / name, content)
    except OSError as error:
        raise StorageError(f"Cannot write the report to {folder}: {error.strerror}.") from None
    return folder / PAGE


def answer_in_markdown(findings: Findings) -> str:
    """Returns the answer, with the command in a code fence that is longer than any run of backticks in it."""
    paragraphs = list(map(markdown_text, answer(findings)))
    if line := command(findings):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", line))])
        paragraphs += ["To run it again:", f"{fence}\n{line}\n{fence}"]
    return "\n\n".join(paragraphs)


def _hardware_rows(findings: Findings) -> Rows:
    """Returns a row for each kind of replica on each host, with the most of them that one trial had."""
    most: Counter[tuple[str, str, int]] = Counter()
    for record in findings.records:
        most |= Counter((rank.host, rank.device, rank.threads) for rank in record.ranks)
    return [
        {"host": host, "device": device, "most replicas": str(replicas), "threads each": str(threads)}
        for (host, device, threads), replicas in sorted(most.items())
    ]


def _csv(findings: Findings, run_id: Callable[[str], str | None]) -> str:
    """Returns a CSV file with all settings and metrics of each trial."""
    rows = []
    for record in in_reading_order(findings):
        row: dict[str, Any] = {"run_id": run_id(record.trial.key), "status": record.status}
        row |= {"caveats": " ".join(record.caveats), **record.params(), **findings.metrics(record)}
        if (scaling := findings.scaling(record)) and scaling.interval:
            row["scaling_efficiency_low"], row["scaling_efficiency_high"] = scaling.interval
        rows.append({name: _csv_field(value) for name, value in (row | {"reason": record.reason}).items()})
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _csv_field(value: Any) -> str:
    """Returns a value as text. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return json.dumps(value)
