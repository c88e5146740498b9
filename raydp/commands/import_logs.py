"""A run that was imported or measured, in words and as JSON."""

import dataclasses
from typing import Any

from raydp.core.comparable import ComparableRun


def run_in_words(run_id: str, run: ComparableRun) -> list[str]:
    facts: list[object] = [run.kind, run.operation, run.ranks and f"{run.ranks} rank{'s' * (run.ranks > 1)}"]
    facts += [run.rows and f"{len(run.rows)} rows", run.losses and f"{len(run.losses):,} losses", *run.caveats]
    return [
        f"{run.name}: {', '.join(map(str, filter(None, facts)))}. Run {run_id}",
        *(f"  {name}: {value:,.6g}" for name, value in run.metrics.items()),
        *(f"  {note}" for note in run.notes),
        *([f"  FAILED: {run.failure}"] if run.failure else []),
    ]


def run_as_json(run_id: str, run: ComparableRun) -> dict[str, Any]:
    rows = [
        {
            "bytes": row.bytes,
            **dataclasses.asdict(row.out_of_place),
            "in_place": row.in_place and dataclasses.asdict(row.in_place),
        }
        for row in run.rows
    ]
    names = ("name", "kind", "ranks", "operation", "metrics", "caveats", "notes", "failure")
    return {"run_id": run_id, **{name: getattr(run, name) for name in names}, "rows": rows}
