"""Makes a sweep's report: an HTML page that needs no other file, the same in Markdown, and the figures as CSV."""

import datetime
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from raydp.analysis.findings import Findings
from raydp.core.errors import StorageError
from raydp.core.home import home, write_atomically
from raydp.core.messages import counted
from raydp.report.answer import answer, command
from raydp.report.on_plans import frontier_table
from raydp.report.spreadsheets import RunIds, csv_files
from raydp.report.summary import notes
from raydp.report.sweep_tables import SweepTable, configuration_table, trial_table
from raydp.report.table import columns, duration, markdown_table, markdown_text

PAGE = "report.html"
_BEFORE_SPREAD = re.compile(r" (?=[±(])")  # in a cell, a spread or an interval gets its own line


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Says when a sweep ran, and where MLflow shows it."""

    sweep_id: str
    started: float  # in seconds since 1970
    ended: float | None
    link: str | None
    needs_ui: bool  # the link works only while `raydp ui` runs


def report_files(findings: Findings, origin: Origin, run_id: RunIds) -> dict[str, bytes]:
    """Returns the contents of the report's files, by name."""
    from raydp.report.charts import charts  # imports Matplotlib, which would delay the start of a sweep

    versions = {f"{name} {number}" for record in findings.records for name, number in record.versions.items()}
    configurations, choice = configuration_table(findings), findings.choice
    missed_target = bool(choice and findings.info.target is not None and not choice.fastest)
    content: dict[str, Any] = {
        "info": findings.info,
        "origin": origin,
        "subtitle": _subtitle(findings, origin),
        "link_hint": ", after you have started raydp ui" if origin.needs_ui else "",
        "answer": answer(findings),
        "lead": 1 + (not findings.info.ended) + missed_target,  # the paragraphs up to the recommendation
        "markdown_answer": answer_in_markdown(findings),
        "command": command(findings),
        "charts": list(charts(findings)),
        "frontier": frontier_table(findings),
        "configurations": configurations,
        "trials": trial_table(findings),
        "notes": notes(findings, configurations),
        "hardware": _hardware_table(findings),
        "versions": ", ".join(sorted(versions)),
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("raydp.report"), autoescape=jinja2.select_autoescape())
    templates.filters |= {"columns": columns, "markdown": markdown_text, "markdown_table": markdown_table}
    templates.filters["figure_parts"] = _BEFORE_SPREAD.split
    templates.filters["least_width"] = _least_width
    files = {name: templates.get_template(name).render(content) + "\n" for name in (PAGE, "report.md")}
    files |= csv_files(findings, run_id) | {f"{chart.name}.svg": chart.svg for chart in content["charts"]}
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


def _subtitle(findings: Findings, origin: Origin) -> str:
    """Returns the sentences that say what ran, when, for how long and at what price."""
    info, started = findings.info, datetime.datetime.fromtimestamp(origin.started, datetime.UTC)
    length = f", and ended {duration(origin.ended - origin.started)} later" if origin.ended else ""
    price = (
        f"A device costs ${info.price:.{2 if round(info.price, 2) == info.price else 4}f} an hour."
        if info.price
        else "It has no price_per_device_hour."
    )
    return (
        f"{counted(len(findings.trials), 'trial')} of {info.workload}, in sweep {origin.sweep_id}. "
        f"It started on {started:%Y-%m-%d at %H:%M} UTC{length}. {price}"
    )


def _least_width(table: SweepTable) -> int:
    """Returns about how many ems wide a table is, beside its rows' names, if its cells wrap wherever they can."""

    def longest(name: str) -> int:
        cells = (row.get(name, "") for row in table.rows)
        parts = (part for text in cells for part in (_BEFORE_SPREAD.split(text) if "±" in text else text.split()))
        return max(map(len, [*name.split(), *parts]))

    return round(sum(0.7 * longest(name) + 0.8 for name in columns(table.rows) if name not in table.settings))


def _hardware_table(findings: Findings) -> SweepTable:
    """Returns a row for each kind of replica on each host, with the most of them that one trial had."""
    most: Counter[tuple[str, str, int]] = Counter()
    for record in findings.records:
        most |= Counter((rank.host, rank.device, rank.threads) for rank in record.ranks)
    rows = [
        {"host": host, "device": device, "most replicas": str(replicas), "threads each": str(threads)}
        for (host, device, threads), replicas in sorted(most.items())
    ]
    return SweepTable(title="Hardware", settings=["host"], rows=rows, recommended=None)
