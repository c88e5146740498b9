"""`plan: auto` against a dense grid, both really trained. The planner has a sixth of the grid's device time."""

from typing import Any

from benchmarks.measuring import HERE, accelerator, row, sweep

JOBS = {"LeNet, SGD": HERE / "jobs/lenet-grid.yaml", "MLP, Adam": HERE / "jobs/mlp-grid.yaml"}
SEED_ORDERS = ("0,1,2", "1,2,0", "2,0,1")  # the planner searches with the first seed, and checks with the others
SHARE = 6
NEAR = 1.15


def name(params: dict[str, Any]) -> str:
    return "devices={devices} batch={batch_size} lr={lr}".format(**params)


def main() -> None:
    """A choice is judged by the grid's own figure for it, so that both sides have the same seeds and timings."""
    for model, job in JOBS.items():
        grid = sweep(job, on=accelerator(2))
        rows = [each for each in grid["configurations"] if "pooled_time_to_target" in each["metrics"]]
        sure = [each for each in rows if each["metrics"]["reached_trials"] == each["metrics"]["counted_trials"]]
        seconds = {name(each["params"]): each["metrics"]["pooled_time_to_target"] for each in sure}
        best, whole = min(seconds, key=seconds.__getitem__), grid["device_seconds"]
        near = sum(each <= NEAR * seconds[best] for each in seconds.values())
        rivals = f"{seconds[best]:.3g} s; {near} of {len(grid['configurations'])} are within {NEAR - 1:.0%}"
        row(model, "the grid", len(grid["trials"]), f"{whole:,.0f} s", best, rivals)
        for seeds in SEED_ORDERS:
            budget = f"budget.device_hours={whole / SHARE / 3600:.6f}"
            planned = sweep(job, "plan=auto", f"seed={seeds}", budget, on=accelerator(2))
            (chosen,) = (name(each["params"]) for each in planned["configurations"] if each["recommended"])
            ratio = f"{seconds[chosen] / seconds[best]:.2f}×" if chosen in seconds else "missed with a seed"
            spent = f"{planned['spent']['device_seconds'] / whole:.1%}"  # with its start-up, unlike the grid's
            row(model, f"seeds {seeds}", len(planned["trials"]), spent, chosen, ratio)
