"""Implements `raydp import`, which stores other tools' logs as MLflow runs.

`raydp allreduce` prints its runs with the same functions.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raydp.commands.loading import read_runs
from raydp.core.comparable import IMPORT_EXPERIMENT, ComparableRun, SpeedOf
from raydp.core.formats import to_json
from raydp.core.messages import counted
from raydp.report.plots import curve_files

StoredRun = tuple[str, ComparableRun]  # with its id in MLflow
_KIND_IN_WORDS = {"loss": "lines of text", "jsonl": "JSON", "csv": "CSV"}


def run_import(
    files: Sequence[Path],
    pattern: str | None,
    ranks: int | None,
    batch_size: int | None,
    speed_of: SpeedOf | None,
    name: str,
) -> tuple[str, str | None, list[StoredRun]]:
    """Stores the runs in `files` in the experiment `name`, and returns the store's URI, a link and the runs.

    MLflow's environment variables take the place of the default name alone.
    """
    # All are read first, so that a bad file stores nothing.
    runs = [run for file in files for run in read_runs(file, pattern, ranks, batch_size, speed_of)]
    from raydp.tracking.comparable_runs import link_to_runs, save_run
    from raydp.tracking.experiments import chosen_experiment, named_experiment
    from raydp.tracking.store import Store

    store = Store()
    experiment_id = (chosen_experiment if name == IMPORT_EXPERIMENT else named_experiment)(store, name).experiment_id
    saved = [(save_run(store, experiment_id, run, curve_files(run)), run) for run in runs]
    return store.uri, link_to_runs(store, experiment_id, saved), saved


def run_in_words(run_id: str, run: ComparableRun) -> list[str]:
    """Returns the lines that describe a stored run."""
    source = run.facts.get("trainer") or _KIND_IN_WORDS.get(run.kind, run.kind)
    facts: list[object] = [source, run.operation, run.ranks and counted(run.ranks, "rank")]
    facts += [run.rows and f"{len(run.rows)} rows", *run.caveats]
    return [
        f"{run.name}: {', '.join(map(str, filter(None, facts)))}. Run {run_id}",
        *_losses_in_words(run),
        *(f"  {name}: {value:,.6g}" for name, value in run.metrics.items()),
        *(f"  {note}" for note in run.notes),
        *([f"  FAILED: {run.failure}"] if run.failure else []),
    ]


def _losses_in_words(run: ComparableRun) -> list[str]:
    """Returns a line with the first and the last loss, so that the user can check them against the log."""
    if not run.losses:
        return []
    ends = [f"{run.losses[at]:.6g} at {run.axis} {at:,}" for at in dict.fromkeys((min(run.losses), max(run.losses)))]
    return [f"  train_loss: {counted(len(run.losses), 'value')}, {'from ' * (len(ends) - 1)}{' to '.join(ends)}"]


def run_as_json(run_id: str, run: ComparableRun) -> dict[str, Any]:
    """Returns a stored run as `--json` prints it."""
    stored, keys = to_json(run), ("name", "kind", "ranks", "operation", "metrics", "caveats", "notes", "failure")
    rows = [{"bytes": row["bytes"], **row["out_of_place"], "in_place": row["in_place"]} for row in stored["rows"]]
    return {"run_id": run_id, **{key: stored[key] for key in keys}, "rows": rows}
