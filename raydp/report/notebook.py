"""Shows a sweep in a notebook: the table of its configurations, its answer and its main plots."""

import base64

import jinja2

from raydp.analysis.findings import Findings
from raydp.report.answer import answer, command
from raydp.report.on_plans import frontier_table
from raydp.report.summary import notes
from raydp.report.sweep_tables import configuration_table
from raydp.report.table import columns

CHARTS = ("frontier", "speedup", "learning")


def notebook_html(findings: Findings) -> str:
    """Returns a fragment of HTML. It has no style sheet, which would change the rest of the notebook."""
    from raydp.report.charts import charts  # imports Matplotlib, which would delay the start of a sweep

    frontier, drawn = frontier_table(findings), list(charts(findings))
    table = frontier if frontier.rows else configuration_table(findings)
    shown = [chart for chart in drawn if chart.name in CHARTS] or drawn[:1]
    templates = jinja2.Environment(loader=jinja2.PackageLoader("raydp.report"), autoescape=True)
    return templates.get_template("notebook.html").render(
        table=table,
        names=columns(table.rows),
        answer=answer(findings),
        command=command(findings),
        notes=notes(findings, table),
        charts=[(chart, base64.b64encode(chart.svg.encode(errors="replace")).decode()) for chart in shown],
    )
