"""`plan: auto` replayed on published measurements. The planner is the real one, and only the trials are looked up."""

import csv
import json
import math
import statistics
from pathlib import Path

import numpy as np
import optuna

from benchmarks.measuring import row
from tests.support.simulation import Problem, Simulation

RUNS = 12
NEAR_LOSS = 1.0025
NEAR_TIME = 1.1
SAMPLER_SEEDS = 20


class StepLaw(Problem):
    """A grid of final losses. Every run takes an hour, as all of them see the same tokens."""

    higher_is_better = False

    def __init__(self, path: Path) -> None:
        with path.open() as file:
            rows = list(csv.DictReader(file))
        # The source writes some learning rates with three digits and with four.
        self.cells = {(int(each["batch"]), float(f"{float(each['lr']):.3g}")): each for each in rows}
        self.batches, self.rates = (sorted(set(values)) for values in zip(*self.cells, strict=True))
        self.samples = max(int(each["batch"]) * int(each["steps"]) for each in rows)
        self.best = min(map(self.loss, self.cells))

    def loss(self, cell: tuple[int, float]) -> float:
        return float(self.cells[cell]["smooth_loss"])

    def step_seconds(self, batch, devices):
        return 3600 * batch / self.samples

    def scores(self, settings):
        cell = settings.global_batch, settings.lr
        return [(int(self.cells[cell]["steps"]), self.loss(cell))] if cell in self.cells else None


def planned_loss(grid: StepLaw) -> float:
    """The budget has half a run to spare, for the timing runs."""
    axes = {"batch_size": grid.batches, "lr": grid.rates, "seed": [0]}
    found = Simulation(grid, devices=1, samples=grid.samples, sweep=axes, budget={"device_hours": RUNS + 0.5}).run()
    assert len(found.trials) <= RUNS
    return found.recommended.scores["score"]


def sampled_loss(grid: StepLaw, sampler: optuna.samplers.BaseSampler) -> float:
    """Both axes are ordered. A cell that the grid lacks, or that has been tried, costs no run."""
    study, tried = optuna.create_study(sampler=sampler), set()
    while len(tried) < RUNS:
        trial = study.ask()
        batch = grid.batches[trial.suggest_int("batch", 0, len(grid.batches) - 1)]
        cell = batch, grid.rates[trial.suggest_int("lr", 0, len(grid.rates) - 1)]
        study.tell(trial, grid.loss(cell) if cell in grid.cells else math.inf)
        tried |= {cell} & grid.cells.keys()
    return min(map(grid.loss, tried))


def step_law(published: Path) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    grids = [StepLaw(path) for path in sorted(published.glob("grids/steplaw_*.csv"))]
    samplers = {
        "TPE": lambda seed: optuna.samplers.TPESampler(n_startup_trials=4, seed=seed),  # as `search` sets it
        "random search": optuna.samplers.RandomSampler,
    }
    ratios = {"plan: auto": [[planned_loss(grid) / grid.best for grid in grids]]}
    for name, sampler in samplers.items():
        seeds = range(SAMPLER_SEEDS)
        ratios[name] = [[sampled_loss(grid, sampler(seed)) / grid.best for grid in grids] for seed in seeds]
    for name, each in ratios.items():
        near, gaps = (np.array(each) <= NEAR_LOSS).sum(axis=1).mean(), np.array(each) - 1
        row(name, f"{near:.3g} of {len(grids)}", f"{np.median(gaps):.2%}", f"{gaps.max(axis=1).mean():.2%}")


class Replay(Problem):
    """A workload's learning curves, with the step times of one cluster. Its nodes are filled one after another."""

    def __init__(self, workload: dict, cluster: str) -> None:
        self.target, self.higher_is_better = workload["target"]["value"], workload["target"]["higher_is_better"]
        self.runs = {each["batch"]: each for each in workload["runs"]}
        layouts = sorted(workload["clusters"][cluster]["layouts"], key=lambda each: -each["nodes"])
        self.layouts = {each["devices"]: each for each in layouts}
        self.cells = [(batch, n) for batch in self.runs for n in self.layouts if self.step_seconds(batch, n)]

    def step_seconds(self, batch, devices):
        layout = self.layouts[devices]
        sizes = layout["batch_per_device"]
        parts = math.ceil(batch / devices / max(sizes))
        if (size := math.ceil(batch / devices / parts)) < min(sizes):
            return None
        step, sync = (float(np.interp(size, sizes, layout[name])) for name in ("step_sec", "sync_sec"))
        return step + (parts - 1) * (step - sync)

    def scores(self, settings):
        run = self.runs[settings.global_batch]
        return list(zip(run["steps"], run["metric"], strict=True))

    def seconds(self, batch: int, devices: int, to_the_end: bool = False) -> float:
        run = self.runs[batch]
        return (run["steps"][-1] if to_the_end else run["steps_to_target"]) * self.step_seconds(batch, devices)


def replayed(problem: Replay, objective: str, to_the_end: bool) -> tuple[float, float, bool]:
    """Returns the recommendation against the best, the share of the grid that was spent, and whether it was run."""

    def value(batch: int, devices: int) -> float:
        return problem.seconds(batch, devices) * (devices if objective == "cost_to_target" else 1)

    grid = sum(problem.seconds(batch, devices, to_the_end) * devices for batch, devices in problem.cells)
    axes = {"devices": sorted(problem.layouts), "batch_size": list(problem.runs), "seed": [0]}
    keys = {"lr": 1, "target": problem.target, "objective": objective, "budget": {"device_hours": grid / 10 / 3600}}
    simulation = Simulation(problem, sweep=axes, **keys)
    found = simulation.run()
    if not (found.choice and found.choice.for_target):
        return math.inf, simulation.state.spent.device_seconds / grid, False
    chosen = found.recommended.trial.settings
    best = min(value(*cell) for cell in problem.cells)
    spent = simulation.state.spent.device_seconds / grid
    return value(chosen.global_batch, chosen.devices) / best, spent, not found.recommended.sources


def replay(published: Path) -> None:
    workloads = [json.loads(path.read_text()) for path in sorted(published.glob("replay/*.json"))]
    problems = [Replay(workload, cluster) for workload in workloads for cluster in workload["clusters"]]
    for to_the_end, grid in ((False, "stops at the target"), (True, "trains to the end")):
        for objective in ("time_to_target", "cost_to_target"):
            ratios, spent, confirmed = zip(*(replayed(each, objective, to_the_end) for each in problems), strict=True)
            near = f"{sum(ratio <= NEAR_TIME for ratio in ratios)} of {len(problems)}"
            shares = f"{statistics.median(spent):.1%}, at most {max(spent):.1%}"
            row(grid, objective, near, f"{max(ratios):.2f}×", shares, f"{sum(confirmed)} of {len(problems)}")
