"""A sweep's report: one HTML page that needs no other file, the same in Markdown, and the trials as CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from raydp.analysis.findings import Findings
from raydp.core.errors import StorageError
from raydp.core.home import home, write_atomically
from raydp.core.messages import counted
from raydp.report.answer import answer, command
from raydp.report.charts import charts
from raydp.report.summary import Rows, in_reading_order, notes, seed_rows, trial_rows
from raydp.report.table import columns, markdown_table, markdown_text

PAGE = "report.html"


def report_files(findings: Findings, sweep_id: str, run_id: Callable[[str], str | None]) -> dict[str, bytes]:
    """By name. `run_id` takes a trial's key."""
    import jinja2

    order = in_reading_order(findings)
    versions = {f"{name} {number}": None for record in findings.records for name, number in record.versions.items()}
    content: dict[str, Any] = {
        "info": findings.info,
        "subtitle": f"{counted(len(order), 'trial')} of {findings.info.workload}, in sweep {sweep_id}",
        "answer": answer(findings),
        "command": command(findings),
        "charts": charts(findings),
        "seeds": seed_rows(findings),
        "trials": trial_rows(findings),
        "chosen": next((index for index, record in enumerate(order) if record is findings.recommended), None),
        "notes": notes(findings),
        "hardware": _hardware(findings),
        "versions": ", ".join(versions),
    }
    template = jinja2.Template(resources.files("raydp.report").joinpath(PAGE).read_text("utf-8"), autoescape=True)
    files = {
        PAGE: template.render(content, columns=columns, text_columns=("notes", "host", "device")),
        "report.md": _markdown(findings, content),
        "trials.csv": _csv(findings, run_id),
        **{f"{chart.name}.svg": chart.svg for chart in content["charts"]},
    }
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
    paragraphs = list(map(markdown_text, answer(findings)))
    if words := command(findings):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", words))])
        paragraphs += ["To run it again:", f"{fence}\n{words}\n{fence}"]
    return "\n\n".join(paragraphs)


def _markdown(findings: Findings, content: dict[str, Any]) -> str:
    blocks = [
        f"# {markdown_text(findings.info.name)}",
        markdown_text(content["subtitle"]),
        answer_in_markdown(findings),
    ]
    for chart in content["charts"]:
        blocks += [f"## {chart.title}", markdown_text(chart.caption), f"![{chart.title}]({chart.name}.svg)"]
    for title, name in (("Over seeds", "seeds"), ("Every trial", "trials"), ("Hardware", "hardware")):
        blocks += [f"## {title}", "\n".join(markdown_table(content[name]))] if content[name] else []
        blocks += ["\n".join(f"- {markdown_text(note)}" for note in content["notes"])] if name == "trials" else []
    return "\n\n".join([*blocks, markdown_text(content["versions"])]) + "\n"


def _hardware(findings: Findings) -> Rows:
    most: dict[tuple[str, str, int], int] = {}
    for record in findings.records:
        seats = [(seat.host, seat.device, seat.threads) for seat in record.ranks]
        for seat in set(seats):
            most[seat] = max(most.get(seat, 0), seats.count(seat))
    return [
        {"host": host, "device": device, "most replicas": str(replicas), "threads each": str(threads)}
        for (host, device, threads), replicas in sorted(most.items())
    ]


def _csv(findings: Findings, run_id: Callable[[str], str | None]) -> str:
    rows = []
    for record in in_reading_order(findings):
        scaling = findings.scaling(record)
        ends = scaling.interval if scaling and scaling.interval else ()
        row: dict[str, Any] = {"run_id": run_id(record.trial.key), "status": record.status}
        row |= {"caveats": " ".join(record.caveats), **record.trial.settings.params(), **findings.metrics(record)}
        row |= zip(("scaling_efficiency_low", "scaling_efficiency_high"), ends, strict=False)
        rows.append({name: _cell(value) for name, value in (row | {"reason": record.reason}).items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _cell(value: Any) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, str):  # a spreadsheet would run these as formulas
        return f"'{value}" if value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return json.dumps(value)
